"""The bytes of one file of rows, whether it is local, cached, in a store or the output of a command."""

from __future__ import annotations

import threading
import zlib
from collections import deque
from itertools import count
from typing import Any

from shardpipes._formats.routes import ReadOptions, check_as_listed
from shardpipes._formats.shard_format import file_name
from shardpipes._io.compression import compression, decompressed
from shardpipes._io.disk import spool
from shardpipes._io.disk.cache import Cache, Pin
from shardpipes._io.remote.routes import source_of
from shardpipes._io.remote.source import HEAD_BYTES, Chunks, Source
from shardpipes._io.spooled_download import StreamedDownload
from shardpipes._io.stores import LocalCopy, LocalFile, OpenFile, Read, Store, unreadable
from shardpipes._io.urls import Shard, protocol

CHUNK_BYTES = 512 << 10
LARGEST_REQUEST = 4 << 20
"""Remote files are read in requests that grow to this size, so no connection waits for the reader."""
_DIGESTED_BYTES = 4096
_OF_TOKENS = ".bin", ".npy", ".idx"
"""Such a file is never taken for a compressed one, whatever bytes its first tokens have."""


class ShardFile:
    """An open file. Opening a remote one makes a request or two."""

    def __init__(self, shard: Shard, options: ReadOptions, cancel: threading.Event) -> None:
        self.shard = shard
        self.known: dict[str, Any] = {}
        """What a format has found out about the file. Those who read its sections share this."""
        self.wanted_end: int | None = None
        """The offset from which no more is likely to be read."""
        self.cancel = cancel
        self.size: int | None = None
        """The size of the file, if it can be read from any offset and needs no unpacking."""
        self.store: Store | None = None
        """The store from which workers can read such a file themselves, if it is on a local disk."""
        self._file: OpenFile | None = None
        self._cache: Cache | None = None
        """The cache that is to be filled with the file, if there is one and it lacks the file."""
        if protocol(shard.url):
            self.source: Source = source_of(shard, cancel)
            self.source.head_bytes = _DIGESTED_BYTES
            check_as_listed(shard, *self.source.stat[:2])
            self._cache = Cache(options.cache_dir, options.cache_size) if options.cache_dir else None
            self._open_remote()
        else:
            stat = self._open_local(shard.path, None).stat
            check_as_listed(shard, stat.st_size, str(stat.st_mtime_ns))

    @property
    def is_local(self) -> bool:
        return self._file is not None

    @property
    def fills_cache(self) -> bool:
        """Whether reading `chunks` to their end would put the file into the cache."""
        return self._cache is not None

    def digest_of_start(self) -> int | None:
        """A file whose lines have been shuffled keeps its size and its count, but not its first bytes."""
        if self._file is not None:
            return zlib.crc32(self._read(0, _DIGESTED_BYTES))
        size, _, ranged, head = self.source.stat
        if not ranged or not size:
            return None if head is None else zlib.crc32(head[:_DIGESTED_BYTES])
        return zlib.crc32(self.source.read(0, min(_DIGESTED_BYTES, size)))

    def chunks(self, start: int = 0) -> Chunks:
        """Yield the unpacked bytes. Only a file that has a `size` can start elsewhere than at 0."""
        if self._file is not None:
            offsets = range(start, self._file.stat.st_size, CHUNK_BYTES)
            stored: Chunks = (self._read(offset, CHUNK_BYTES) for offset in offsets)
        else:
            stored = self._remote_chunks(start) if self._cache is None else self._caching(self._cache)
        return stored if self.size is not None else decompressed(stored)

    def random_access(self) -> tuple[Read, int]:
        """Return a function that reads at any offset, and the size. That may take a whole download first."""
        if self._cache is not None:
            deque(self._caching(self._cache), maxlen=0)
            self._use_cached_copy()
            self._cache = None
            if self._file is None:  # there was no room for it
                self._open_remote()
        if self.size is not None:
            return self._read, self.size
        download = StreamedDownload(spool.current(), threading.Event(), self.chunks())
        download.all_is_needed = True
        last = next(at for at in count(0, CHUNK_BYTES) if not download.read(at + CHUNK_BYTES, 1))
        if download.failure is not None:
            raise download.failure
        return download.read, last + len(download.read(last, CHUNK_BYTES))

    def _open_local(self, path: str, pin: Pin | None) -> OpenFile:
        try:
            self._file = file = OpenFile(path, is_cache_entry=pin is not None)
        except OSError as error:
            raise unreadable(error) from error
        self._pin = pin
        if not self._is_compressed():
            self.size = size = file.stat.st_size
            self.store = (
                LocalCopy(((path, 0, size),), pin) if pin else LocalFile(path, size, file.stat.st_mtime_ns)
            )
        return file

    def _open_remote(self) -> None:
        self._use_cached_copy()
        size, _, ranged, _ = self.source.stat
        is_read_by_ranges = self._file is None and self._cache is None and ranged and size
        if size == 0 or (is_read_by_ranges and not self._is_compressed()):
            self.size = size

    def _is_compressed(self) -> bool:
        is_of_tokens = file_name(self.shard.url).lower().endswith(_OF_TOKENS)
        return not is_of_tokens and bool(compression(self._read(0, HEAD_BYTES)))

    def _use_cached_copy(self) -> None:
        if self._cache is not None and (pin := self._cache.find(self.source)) is not None:
            self._cache = None
            self._open_local(pin.path, pin)

    def _read(self, offset: int, size: int) -> bytes:
        if self._file is None:
            return self.source.read(offset, offset + size)
        try:
            data = self._file.read(offset, size)
            self._file.check_unchanged()
        except OSError as error:
            raise unreadable(error) from error
        return data

    def _remote_chunks(self, start: int) -> Chunks:
        size, _, ranged, _ = self.source.stat
        if not ranged or size is None:
            yield from self.source.chunks()
            return
        request = CHUNK_BYTES
        while start < size:
            request = min(request, max((self.wanted_end or size) - start, CHUNK_BYTES // 8))
            yield self.source.read(start, start + request)
            start, request = start + request, min(2 * request, LARGEST_REQUEST)

    def _caching(self, cache: Cache) -> Chunks:
        draft = cache.begin(self.source)
        try:
            yield from draft.copy(self._remote_chunks(0), 0)
            draft.commit()
        finally:
            draft.discard()
