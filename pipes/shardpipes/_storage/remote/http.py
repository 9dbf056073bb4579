"""HTTP, through urllib3: each answer shows the object's version, and each wait on the socket has a limit."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3
from urllib3 import exceptions

from shardpipes._errors import ShardError, redact, summary
from shardpipes._storage import settings
from shardpipes._storage.remote.retrying import Denied, Missing, Transient, changed, stalled
from shardpipes._storage.remote.source import Chunks, Source, Stat
from shardpipes._storage.tar import BLOCK
from shardpipes._storage.urls import Options

_REDIRECTS_ONLY = urllib3.Retry(
    None, connect=0, read=0, other=0, redirect=10, respect_retry_after_header=False
)
_CHUNK = 256 << 10
_CONNECTIONS = 64


def understands(options: Options) -> bool:
    """Options other than headers are for fsspec's HTTP client."""
    return set(options or ()) <= {"headers"}


class HttpSource(Source):
    authorities_setting = "REQUESTS_CA_BUNDLE"
    """The environment variable that may name certificate authorities in place of the system's."""

    def address(self) -> tuple[str, Mapping[str, str]]:
        """The URL to ask, and the headers."""
        headers = dict((self.options or {}).get("headers", {}))
        return self.url, _login("basic_auth", self.url) | headers

    def try_stat(self) -> Stat:
        # Not HEAD, which a signed URL refuses. And this shows whether ranges work.
        with self._get(f"bytes=0-{BLOCK - 1}") as response:
            if response.status == 416:
                return Stat(0, None, True, b"")
            head = response.read(BLOCK)
            return Stat(*_identity(response), response.status == 206, head)

    def try_read(self, start: int, stop: int | None) -> Chunks:
        with self._get(None if stop is None else f"bytes={start}-{stop - 1}") as response:
            size, version = _identity(response)
            resized = size != self.stat.size and None not in (size, self.stat.size)
            if response.status == 416 or resized or version != self.stat.version:
                raise changed()
            if stop is not None and not response.headers.get("Content-Range", "").startswith(
                f"bytes {start}-"
            ):
                raise Transient("the server did not send the range that was asked for.")
            while chunk := response.read(_CHUNK):
                yield chunk

    @contextlib.contextmanager
    def _get(self, wanted: str | None) -> Iterator[urllib3.BaseHTTPResponse]:
        url, headers = self.address()
        headers = {**headers, "Accept-Encoding": "identity", **({"Range": wanted} if wanted else {})}
        seconds, response = settings.timeout(), None
        try:
            response = _pool(
                os.getpid(), *urlsplit(url)[:2], os.environ.get(self.authorities_setting)
            ).request(
                "GET",
                url,
                headers=headers,
                timeout=seconds,
                retries=_REDIRECTS_ONLY,
                preload_content=False,
                decode_content=False,
            )
            if response.status not in (200, 206, 416):
                raise self._refusal(response)
            yield response
        except exceptions.HTTPError as error:
            raise self._failure(getattr(error, "reason", None) or error, seconds) from None
        finally:
            if response is not None:
                if not response.closed:  # an answer that was read to its end has freed its connection
                    response.close()
                response.release_conn()

    def _refusal(self, response: urllib3.BaseHTTPResponse) -> Exception:
        # Of the body, only S3's code: the rest may quote the signature.
        code = re.search(rb"<Code>(\w{1,60})</Code>", response.read(4096))
        answer = f"HTTP {response.status} {code[1].decode() if code else repr(response.reason)[1:-1]}"
        if response.status in (404, 410):
            return Missing(f"there is no such object ({answer}).", url=self.url)
        if response.status >= 500 or response.status in (408, 429) or (code and code[1] == b"RequestTimeout"):
            return Transient(f"the server answers {answer}.")
        return Denied(f"the server refuses ({answer}). Check the URL and the credentials.", url=self.url)

    def _failure(self, error: Exception, seconds: float) -> Exception:
        if isinstance(error, exceptions.ReadTimeoutError):
            return stalled(seconds)
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return Denied(
                f"{redact(str(error))}. {self.authorities_setting} names other authorities.", url=self.url
            )
        if isinstance(error, exceptions.LocationValueError):
            return ShardError("it is no valid URL.", url=self.url)
        return Transient(summary(error))


def _identity(response: urllib3.BaseHTTPResponse) -> tuple[int | None, str | None]:
    headers = response.headers
    size = headers.get("Content-Range" if response.status == 206 else "Content-Length", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None, headers.get("ETag") or headers.get("Last-Modified")


def _login(kind: str, url: str) -> dict[str, str]:
    parts = urlsplit(url)
    login: dict[str, Any] = {kind: unquote(f"{parts.username}:{parts.password or ''}")}
    return urllib3.make_headers(**login) if parts.username else {}


@functools.cache
def _pool(pid: int, scheme: str, host: str, authorities: str | None) -> urllib3.PoolManager:
    """By pid: a fork must not use its parent's connections."""
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host.rpartition("@")[2]):
        return urllib3.PoolManager(maxsize=_CONNECTIONS, ca_certs=authorities or None)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    return urllib3.ProxyManager(
        proxy,
        proxy_headers=_login("proxy_basic_auth", proxy),
        maxsize=_CONNECTIONS,
        ca_certs=authorities or None,
    )
