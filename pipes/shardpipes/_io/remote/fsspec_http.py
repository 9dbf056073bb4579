"""Reads over HTTP when the options are meant for fsspec's client, such as a proxy or a login.

The requests go through the aiohttp session that fsspec builds from those options, and `HttpSource` reads the
responses. fsspec's own `info` and `cat_file` would hide a response's status, and whether it holds the range.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import wait
from typing import Any

import aiohttp

from shardpipes._io import settings
from shardpipes._io.remote import filesystems
from shardpipes._io.remote.fsspec_errors import translate_error
from shardpipes._io.remote.http import Address, HttpSource, Response
from shardpipes._io.remote.stalls import StallDetector, Stalled


class FsspecHttpSource(HttpSource):
    """An `HttpSource` that sends its requests through fsspec's aiohttp session."""

    @property
    def is_portable(self) -> bool:
        return False  # its options may hold objects of aiohttp

    def address(self) -> Address:
        return self.url, {}

    def expects_redirect(self, url: str) -> bool:
        return False  # aiohttp follows a redirect with the headers of the first request

    def is_redirect(self, response: Response) -> bool:
        return False  # aiohttp has followed the redirects that the options allow

    @contextlib.contextmanager
    def request(self, url: str, headers: Mapping[str, str]) -> Iterator[Response]:
        filesystem = filesystems.client(self.url, self.options)
        self.note_fallback("is read through aiohttp, since its storage_options hold more than headers.")

        def run(job: Coroutine[Any, Any, Any]) -> Any:
            future = asyncio.run_coroutine_threadsafe(job, filesystem.loop)
            if not wait([future], settings.timeout()).done:
                future.cancel()
                raise Stalled(settings.timeout())
            if error := future.exception():
                raise translate_error(error, self.url, self.options)
            return future.result()

        response = run(_send(filesystem, url, headers))
        try:
            yield _BlockingResponse(response, run)
        finally:
            filesystem.loop.call_soon_threadsafe(response.release)


async def _send(filesystem: Any, url: str, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
    session: aiohttp.ClientSession = await filesystem.set_session()
    options = {**filesystem.kwargs, "auto_decompress": False, "raise_for_status": False}
    options["headers"] = {**(options.get("headers") or {}), **headers}
    if "timeout" not in filesystem.client_kwargs:
        # aiohttp's default timeout ends any download after 5 minutes.
        options.setdefault("timeout", aiohttp.ClientTimeout())
    return await session.get(filesystem.encode_url(url), **options)


class _BlockingResponse:
    """Adapts an aiohttp response to the blocking `Response` interface, and detects stalls."""

    def __init__(
        self, response: aiohttp.ClientResponse, run: Callable[[Coroutine[Any, Any, bytes]], bytes]
    ) -> None:
        self.status = response.status
        self.reason = response.reason
        self.headers = response.headers
        self._body = response.content
        self._run = run
        self._detector = StallDetector()

    def read(self, size: int, /) -> bytes:
        pieces: list[bytes] = []
        while size and not self._body.at_eof():
            self._detector.check()
            started = time.monotonic()
            piece = self._run(self._body.read(size))
            self._detector.record(len(piece), time.monotonic() - started)
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)
