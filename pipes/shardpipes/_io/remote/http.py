"""Reads objects over HTTP with urllib3.

Each response shows the object's version, and each wait on the socket has a time limit.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias
from urllib.parse import urljoin, urlsplit

import urllib3
from urllib3 import exceptions

from shardpipes._errors import ShardError, summary
from shardpipes._io import settings
from shardpipes._io.remote.connections import login_headers, pool_for
from shardpipes._io.remote.http_options import Connection, http_options
from shardpipes._io.remote.rate_limits import requested_wait
from shardpipes._io.remote.retries import Denied, Missing, Transient, changed, is_transient_status
from shardpipes._io.remote.source import HEAD_BYTES, Chunks, Source, Stat
from shardpipes._io.remote.stalls import Stalled
from shardpipes._io.urls import is_http

Address: TypeAlias = tuple[str, Mapping[str, str]]
"""The URL to request, and the headers to send with it."""
Response: TypeAlias = urllib3.BaseHTTPResponse

_NO_RETRIES = urllib3.Retry(None, connect=0, read=0, other=0, respect_retry_after_header=False)
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_PRIVATE_HEADERS = ("authorization", "proxy-authorization", "cookie", "host")
_CHUNK = 256 << 10
_SHORT_BODY = 4096


class HttpSource(Source):
    """An object that is read with GET requests, in ranges if the server supports them."""

    ca_bundle_variable = "REQUESTS_CA_BUNDLE"
    """The environment variable that may name certificate authorities in place of the system's."""
    advice_when_refused = "Check the URL and the credentials."
    _redirect: Address | None = None
    """The address that the last redirect led to. Later requests go straight there while that works."""

    @property
    def is_portable(self) -> bool:
        return isinstance(self._connection.ssl, bool)  # an `SSLContext` cannot be pickled

    @property
    def _connection(self) -> Connection:
        return http_options(self.url, self.options).connection if is_http(self.url) else Connection()

    @property
    def is_identified_by_version(self) -> bool:
        """A header may choose the object, and a web server's version is often no more than a time."""
        return super().is_identified_by_version and not (self.options and is_http(self.url))

    def address(self) -> Address:
        """Return the address at which a request starts, before any redirect."""
        url, headers, _ = http_options(self.url, self.options)
        return url, login_headers("basic_auth", self.url) | headers

    def try_stat(self) -> Stat:
        # This uses GET because a signed URL refuses HEAD. The response also shows whether ranges work.
        with self._get(f"bytes=0-{self.head_bytes - 1}", lambda response: None) as response:
            if response.status == 416:
                return Stat(0, None, True, b"")
            head = response.read(self.head_bytes)
            return Stat(*_size_and_version(response), response.status == 206, head)

    def try_read(self, start: int, stop: int | None) -> Chunks:
        byte_range = None if stop is None else f"bytes={start}-{stop - 1}"
        with self._get(byte_range, self._check_unchanged) as response:
            chunks = iter(lambda: response.read(_CHUNK), b"")
            if stop is None:
                if (self.stat.size or 0) > HEAD_BYTES and not self.stat.ranged:
                    self.note_fallback("is read with one request for each shard, since it serves no ranges.")
                yield from chunks
            elif response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                yield from chunks
            elif response.status == 200 and (self.stat.version or _size_and_version(response)[0]):
                # A server may answer any range with the whole object. Many do when the range is all of it.
                if start:
                    self.note_fallback("has sent a whole shard where a part of it was asked for.")
                yield from _slice_chunks(chunks, start, stop)
            else:
                raise Transient("the server did not send the range that was asked for.")

    def _check_unchanged(self, response: Response) -> None:
        size, version = _size_and_version(response)
        resized = size != self.stat.size and None not in (size, self.stat.size)
        if response.status == 416 or resized or version != self.stat.version:
            raise changed()

    @contextlib.contextmanager
    def _get(self, byte_range: str | None, check: Callable[[Response], None]) -> Iterator[Response]:
        """Request a range, or the whole object, from the remembered redirect or else from `address()`."""
        with contextlib.ExitStack() as stack:
            response = None
            if (target := self._redirect) is not None:
                try:
                    response = stack.enter_context(self._follow(target, byte_range, check))
                except Transient:
                    self._redirect = None  # the next try may be sent to a healthier server
                    raise
                except ShardError:
                    self._redirect = None  # the redirect has probably expired
            if response is None:
                response = stack.enter_context(self._follow(self.address(), byte_range, check))
            yield response

    @contextlib.contextmanager
    def _follow(
        self, address: Address, byte_range: str | None, check: Callable[[Response], None]
    ) -> Iterator[Response]:
        """Send a request and follow its redirects. `check` may raise to reject the final response."""
        served_here = address is self._redirect
        for redirects in range(_MAX_REDIRECTS + 1):
            withheld = bool(byte_range) and not served_here and _expects_redirect(address[0])
            own_headers = {"Range": byte_range} if byte_range and not withheld else {}
            own_headers["Accept-Encoding"] = "identity"
            with self.request(address[0], {**address[1], **own_headers}) as response:
                if not self.is_redirect(response):
                    if response.status not in (200, 206, 416):
                        raise self._status_error(response)
                    if withheld:
                        served_here = True
                        continue
                    check(response)
                    if redirects:
                        self._redirect = address
                    yield response
                    return
                response.read(_SHORT_BODY)  # reading the body frees the connection
            try:
                address = _redirected(address, response.headers["Location"])
            except ValueError:
                raise ShardError("the server redirects it to no valid URL.", url=self.url) from None
        raise Denied(
            f"the server redirects it more than {_MAX_REDIRECTS} times. {self.advice_when_refused}",
            url=self.url,
        )

    def is_redirect(self, response: Response) -> bool:
        return response.status in _REDIRECT_STATUSES and "Location" in response.headers

    @contextlib.contextmanager
    def request(self, url: str, headers: Mapping[str, str]) -> Iterator[Response]:
        """Send one GET. If the connection fails, even in the body, raise `Transient` or `ShardError`."""
        seconds, response = settings.timeout(), None
        try:
            response = pool_for(url, os.environ.get(self.ca_bundle_variable), self._connection).request(
                "GET",
                url,
                headers=headers,
                timeout=seconds,
                retries=_NO_RETRIES,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            yield response
        except exceptions.HTTPError as error:
            raise self._connection_error(getattr(error, "reason", None) or error, seconds) from None
        finally:
            if response is not None:
                if not response.closed:  # a response that was read to its end has freed its connection
                    response.close()
                response.release_conn()

    def _status_error(self, response: Response) -> Exception:
        """Return the exception for a response that has an error status."""
        # Only S3's error code and region are taken from the body, because the rest may quote the signature.
        body = response.read(_SHORT_BODY).decode(errors="replace")
        details = dict(re.findall(r"<(Code|Region)>([\w-]{1,60})</", body))
        answer = f"HTTP {response.status} {details.get('Code') or repr(response.reason)[1:-1]}"
        if response.status in (404, 410):
            return Missing(f"there is no such object ({answer}).", url=self.url)
        if is_transient_status(response.status) or details.get("Code") == "RequestTimeout":
            wait = requested_wait(response.status, response.headers)
            return Transient(f"the server answers {answer}.", wait=wait)
        denied = Denied(f"the server refuses ({answer}). {self.advice_when_refused}", url=self.url)
        denied.code = details.get("Code")
        denied.region = response.headers.get("x-amz-bucket-region") or details.get("Region")
        return denied

    def _connection_error(self, error: Exception, seconds: float) -> Exception:
        """Translate an exception of urllib3 into one of the library's."""
        if isinstance(error, exceptions.ReadTimeoutError):
            return Stalled(seconds)
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return Denied(f"{error}. {self.ca_bundle_variable} names other authorities.", url=self.url)
        if isinstance(error, exceptions.LocationValueError):
            return ShardError("it is no valid URL.", url=self.url)
        return Transient(summary(error))


def _expects_redirect(url: str) -> bool:
    """Whether to ask for this URL without a range at first, because it has the form of the Hub's.

    The Hugging Face Hub may sign its redirect for the range of the request, and limits the rate of such
    requests. A redirect that was asked for with no range serves all of them.
    """
    return "/resolve/" in urlsplit(url).path


def _size_and_version(response: Response) -> tuple[int | None, str | None]:
    headers = response.headers
    size = headers.get("Content-Range" if response.status == 206 else "Content-Length", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None, headers.get("ETag") or headers.get("Last-Modified")


def _redirected(address: Address, location: str) -> Address:
    """Return the address that a redirect leads to. Credentials are not passed on to another server."""
    url, headers = address
    target = urljoin(url, location)
    if _origin(target) != _origin(url):
        headers = {name: value for name, value in headers.items() if name.lower() not in _PRIVATE_HEADERS}
    return target, headers


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _slice_chunks(chunks: Iterator[bytes], start: int, stop: int) -> Iterator[bytes]:
    """Yield the bytes from `start` to `stop` out of the chunks of a whole object."""
    offset = 0
    while offset < stop and (chunk := next(chunks, b"")):
        if piece := chunk[max(start - offset, 0) : stop - offset]:
            yield piece
        offset += len(chunk)
