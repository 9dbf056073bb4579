"""Any store that fsspec knows."""

from __future__ import annotations

from typing import Any

from shardpipes._storage.remote import filesystems
from shardpipes._storage.remote.retrying import Missing, changed
from shardpipes._storage.remote.source import Chunks, Source, Stat

_LARGEST_REQUEST = 4 << 20


class FsspecSource(Source):
    def try_stat(self) -> Stat:
        info = filesystems.attempt(self.url, self.options, lambda filesystem, path: filesystem.info(path))
        if info.get("type") == "directory":
            raise Missing("it is a folder.", url=self.url)
        return Stat(info.get("size"), filesystems.version_of(info), ranged=info.get("size") is not None)

    def try_read(self, start: int, stop: int | None) -> Chunks:
        if stop is None:
            yield self._fetch(None, None)
        for at in range(start, stop or 0, _LARGEST_REQUEST):
            end = min(at + _LARGEST_REQUEST, stop or 0)
            data = self._fetch(at, end)
            # fsspec has no conditional read. If it is the same object afterwards, it was during the read.
            if len(data) > end - at or FsspecSource.try_stat(self)[:2] != self.stat[:2]:
                raise changed()
            if data:
                yield data
            if len(data) < end - at:
                return

    def _fetch(self, start: int | None, stop: int | None) -> bytes:
        chained = "::" in self.url

        def get(filesystem: Any, path: str) -> bytes:
            if filesystem.async_impl and not chained:
                return filesystem.cat_file(path, start=start, end=stop)  # type: ignore[no-any-return]
            with filesystem.open(path, "rb", **({} if chained else {"cache_type": "none"})) as file:
                file.seek(start or 0)
                return file.read(-1 if stop is None else stop - (start or 0))  # type: ignore[no-any-return]

        # A caching chain downloads the whole object when it is first opened.
        return filesystems.attempt(
            self.url, self.options, get, timeouts=20 if chained or not stop else 1, fresh=False
        )
