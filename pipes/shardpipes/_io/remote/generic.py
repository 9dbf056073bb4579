"""Reads objects from any store that fsspec supports."""

from __future__ import annotations

import time
from typing import Any

from shardpipes._io import settings
from shardpipes._io.remote import filesystems
from shardpipes._io.remote.hosts import StoreKey, store_key
from shardpipes._io.remote.retries import MIN_PROGRESS, Missing, changed
from shardpipes._io.remote.source import Chunks, Source, Stat
from shardpipes._io.remote.stalls import Stalled

_MAX_REQUEST = 4 << 20

_request_sizes: dict[StoreKey, int] = {}
"""The current size of a request to each store.

fsspec returns no bytes until a request is complete, so a slow link looks like a stall. Requests therefore
shrink after a stall, down to the least progress that any download must make, and grow while they are quick.
"""


class FsspecSource(Source):
    """An object that is read through an fsspec filesystem, with a check of its version after each range."""

    def try_stat(self) -> Stat:
        info = filesystems.attempt(self.url, self.options, lambda filesystem, path: filesystem.info(path))
        if info.get("type") == "directory":
            raise Missing("it is a folder.", url=self.url)
        return Stat(info.get("size"), filesystems.version_of(info), ranged=info.get("size") is not None)

    def try_read(self, start: int, stop: int | None) -> Chunks:
        if stop is None:
            yield self._fetch(None, None)
            return
        store = store_key(self.url, self.options)
        end = start
        while (at := end) < stop:
            size = _request_sizes.get(store, _MAX_REQUEST)
            end, started = min(at + size, stop), time.monotonic()
            try:
                data = self._fetch(at, end)
            except Stalled:
                _request_sizes[store] = max((end - at) // 32, MIN_PROGRESS)
                raise
            if end - at == size and time.monotonic() - started < settings.timeout() / 8:
                _request_sizes[store] = min(4 * size, _MAX_REQUEST)
            # fsspec has no conditional read. An object that is unchanged now was unchanged during the read.
            if len(data) > end - at or FsspecSource.try_stat(self)[:2] != self.stat[:2]:
                raise changed()
            if data:
                yield data
            if len(data) < end - at:
                return

    def _fetch(self, start: int | None, stop: int | None) -> bytes:
        from fsspec.asyn import sync

        chained = "::" in self.url
        timeouts = 20 if chained or not stop else 1  # a caching chain downloads the whole object first

        def get(filesystem: Any, path: str) -> bytes:
            if filesystem.async_impl and not chained:
                # This deadline ends a request that we have given up on, which would go on loading the link.
                limits = {"start": start, "end": stop, "timeout": settings.timeout() * timeouts + 1}
                return sync(filesystem.loop, filesystem._cat_file, path, **limits)  # type: ignore[no-any-return]
            with filesystem.open(path, "rb", **({} if chained else {"cache_type": "none"})) as file:
                file.seek(start or 0)
                return file.read(-1 if stop is None else stop - (start or 0))  # type: ignore[no-any-return]

        return filesystems.attempt(self.url, self.options, get, timeouts=timeouts, fresh=False)
