"""Sets up urllib3's connections to use the right proxy and to detect responses that arrive too slowly."""

from __future__ import annotations

import functools
import http.client
import io
import os
import time
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3
from urllib3 import connection

from shardpipes._io.remote.http_options import Connection
from shardpipes._io.remote.proxies import proxy_for
from shardpipes._io.remote.stalls import StallDetector

_CONNECTIONS = 64


def pool_for(url: str, ca_bundle: str | None, wanted: Connection) -> urllib3.PoolManager:
    """Return this process's connection pool for the host of a URL."""
    parts = urlsplit(url)
    return _pool(os.getpid(), parts.scheme, parts.netloc.rpartition("@")[2], ca_bundle, wanted)


def login_headers(kind: str, url: str) -> dict[str, str]:
    """Return the header for the `user:password@` in a URL, if any. `kind` is a keyword of `make_headers`."""
    parts = urlsplit(url)
    login: dict[str, Any] = {kind: unquote(f"{parts.username}:{parts.password or ''}")}
    return urllib3.make_headers(**login) if parts.username else {}


@functools.lru_cache(maxsize=16)  # the pool of a host that is no longer used closes its connections
def _pool(pid: int, scheme: str, host: str, ca_bundle: str | None, wanted: Connection) -> urllib3.PoolManager:
    """Create a pool. `pid` is in the cache key because a fork must not use its parent's connections."""
    options: dict[str, Any] = {"maxsize": _CONNECTIONS, "ca_certs": ca_bundle or None}
    if wanted.ssl is not True:
        options |= (
            {"ssl_context": wanted.ssl, "cert_reqs": wanted.ssl.verify_mode}
            if wanted.ssl
            else {"cert_reqs": "CERT_NONE"}
        )
    if proxy := proxy_for(scheme, host) if wanted.proxy is None else wanted.proxy:
        headers = login_headers("proxy_basic_auth", proxy)
        headers |= {"proxy-authorization": wanted.proxy_login} if wanted.proxy_login else {}
        manager: urllib3.PoolManager = urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
    else:
        manager = urllib3.PoolManager(**options)
    manager.pool_classes_by_scheme = {"http": HTTPConnectionPool, "https": HTTPSConnectionPool}
    return manager


class _WatchedSocketFile(io.RawIOBase):
    """A socket's file that reports each read to a `StallDetector`.

    A socket's own timeout starts anew with every byte, so it never ends a response that trickles. This class
    sits below the HTTP parser, so it sees the headers as well as the body.
    """

    def __init__(self, file: Any) -> None:
        self._file = file
        self._detector = StallDetector()

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._file.fileno())

    def readinto(self, buffer: Any) -> int | None:
        self._detector.check()
        started = time.monotonic()
        size: int | None = self._file.readinto(buffer)
        self._detector.record(size or 0, time.monotonic() - started)
        return size

    def close(self) -> None:
        super().close()
        self._file.close()


class _WatchedResponse(http.client.HTTPResponse):
    """A response that is read through a `_WatchedSocketFile`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fp = io.BufferedReader(_WatchedSocketFile(self.fp.detach()))


# These subclasses only install `_WatchedResponse`. They keep urllib3's names, which appear in its errors.


class HTTPConnection(connection.HTTPConnection):
    response_class = _WatchedResponse


class HTTPSConnection(connection.HTTPSConnection):
    response_class = _WatchedResponse


class HTTPConnectionPool(urllib3.HTTPConnectionPool):
    ConnectionCls = HTTPConnection


class HTTPSConnectionPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = HTTPSConnection
