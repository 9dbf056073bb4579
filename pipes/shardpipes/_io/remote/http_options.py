"""What the `storage_options` of an HTTP URL say. They have the names of fsspec's HTTP filesystem."""

from __future__ import annotations

from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from shardpipes._errors import ShardError
from shardpipes._io.urls import Options

_KNOWN = "headers", "params", "auth", "cookies", "proxy", "proxy_auth", "ssl", "verify_ssl", "trust_env"
_WITHOUT_EFFECT = "timeout block_size cache_type cache_options simple_links same_scheme skip_instance_cache"


class Connection(NamedTuple):
    """The options that concern connections, and not single requests."""

    proxy: str | None = None
    """It is empty for a direct connection, and `None` if the environment decides."""
    proxy_login: str | None = None
    ssl: Any = True
    """An `SSLContext`, or whether to verify certificates."""


class HttpOptions(NamedTuple):
    url: str
    headers: dict[str, str]
    connection: Connection


def http_options(url: str, options: Options) -> HttpOptions:
    of_client = (options or {}).get("client_kwargs", {})
    given = {**of_client, **(options or {}), "client_kwargs": None}
    if unknown := given.keys() - {*_KNOWN, *_WITHOUT_EFFECT.split(), "client_kwargs"}:
        problem = f"HTTP has no storage option {min(unknown)!r}. Its options are {', '.join(_KNOWN)}."
        raise ShardError(problem, url=url)
    headers = {"Authorization": given["auth"].encode()} if given.get("auth") else {}
    if cookies := dict(given.get("cookies") or {}):
        headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
    if params := given.get("params"):
        url += ("&" if urlsplit(url).query else "?") + (
            params if isinstance(params, str) else urlencode(params, True)
        )
    connection = Connection(
        str(given["proxy"]) if given.get("proxy") else None if given.get("trust_env", True) else "",
        given["proxy_auth"].encode() if given.get("proxy_auth") else None,
        given.get("verify_ssl") is not False and (True if given.get("ssl") is None else given["ssl"]),
    )
    return HttpOptions(
        url, headers | dict(of_client.get("headers") or {}) | dict(given.get("headers") or {}), connection
    )
