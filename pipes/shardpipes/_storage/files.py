"""Stores: where a sample's bytes are. Each pickles to a few names and numbers, and reads in any process."""

from __future__ import annotations

import functools
import os
import threading
import weakref
import zlib
from typing import Any, NamedTuple, Protocol, TypeAlias

from shardpipes._errors import ShardError
from shardpipes._storage.tar import BLOCK

Place: TypeAlias = tuple[int, ...]
"""A member's offset and size. From an index, also the CRC-32 of its header."""


class Store(Protocol):
    def read(self, offset: int, size: int) -> bytes: ...


def read_member(store: Store, place: Place) -> bytes:
    if len(place) == 2:
        return store.read(*place)
    offset, size, check = place
    data = store.read(offset - BLOCK, BLOCK + size)
    if zlib.crc32(data[:BLOCK]) != check:
        raise stale_index()
    return data[BLOCK:]


class Descriptor:
    """An open file that closes with its last reference, so a cache can drop it while a thread reads."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self._fd)
        self.stat = os.fstat(self._fd)

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes than asked for only at the end of the file."""
        return _read(self._fd, offset, size)


class LocalFile(NamedTuple):
    """A file as it was when its headers were read."""

    path: str
    size: int
    modified: int

    def read(self, offset: int, size: int) -> bytes:
        try:
            data = _opened(self).read(offset, size)
        except OSError as error:
            raise unreadable(error) from error
        if len(data) < size:
            raise _changed()
        return data


class Span:
    """Stretches of a shard in files of their own, each `(path, start, stop)`, in order.

    A file is opened for each read: a cached descriptor would keep the disk space of a deleted one.
    """

    __slots__ = ("_held", "_parts")

    def __init__(self, parts: tuple[tuple[str, int, int], ...], held: object = None) -> None:
        self._parts = parts
        self._held = held  # keeps the files, in the process that made them

    def __reduce__(self) -> tuple[Any, ...]:
        return Span, (self._parts,)

    def read(self, offset: int, size: int) -> bytes:
        pieces, end = [], offset + size
        try:
            for path, start, stop in self._parts:
                if start <= offset < min(stop, end):
                    fd = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
                    try:
                        pieces.append(_read(fd, offset - start, min(stop, end) - offset))
                    finally:
                        os.close(fd)
                    offset += len(pieces[-1])
        except OSError as error:
            raise ShardError(f"its local copy {error.filename!r} cannot be read: {error.strerror}.") from None
        if offset < end:
            raise _changed()
        return b"".join(pieces)


_seeking = threading.Lock()


def _seek_and_read(fd: int, size: int, offset: int) -> bytes:
    with _seeking:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, size)


_pread = getattr(os, "pread", _seek_and_read)  # Windows has none


def _read(fd: int, offset: int, size: int) -> bytes:
    data = _pread(fd, size, offset)
    while len(data) < size and (more := _pread(fd, size - len(data), offset + len(data))):
        data += more
    return data


def unreadable(error: OSError) -> ShardError:
    return ShardError(f"cannot be read: {error.strerror or error}.")


def stale_index() -> ShardError:
    return ShardError(
        "it does not match its index: one of them has changed or is damaged. Run `shardpipes index` on it, "
        "or pass index=False to list_shards."
    )


def _changed() -> ShardError:
    return ShardError("the file changed while it was being read. Let the job that writes it finish first.")


@functools.lru_cache(maxsize=128)
def _opened(file: LocalFile) -> Descriptor:
    descriptor = Descriptor(file.path)
    if (descriptor.stat.st_size, descriptor.stat.st_mtime_ns) != (file.size, file.modified):
        raise _changed()
    return descriptor


def close_files() -> None:
    _opened.cache_clear()
