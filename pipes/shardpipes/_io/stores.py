"""Stores: where a sample's bytes are. Each pickles to a few names and numbers, and reads in any process."""

from __future__ import annotations

import functools
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import ShardError
from shardpipes._traffic import traffic

_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_SMALL = 32 << 10  # beyond this, copying out of one read costs more than a read for each member
_MAX_OPEN = 128

Place: TypeAlias = tuple[int, ...]
"""The offset and the size of a field's bytes. An index adds the result of `checksum_before` that offset."""
Fields: TypeAlias = dict[str, Place]
"""Where each field of one sample is in its shard."""
Read: TypeAlias = Callable[[int, int], bytes]
"""`read(offset, size)` gives at least `size` bytes from that offset, or all that there are."""

CHECKED_BYTES = 512
"""How many bytes ahead of a field its checksum covers. They show whether a shard still fits its index."""


class Store(Protocol):
    def members(self, places: Iterable[Place]) -> list[bytes]: ...


def checksum_before(read: Read, offset: int) -> int:
    """The CRC-32 of the bytes just ahead of an offset."""
    size = min(offset, CHECKED_BYTES)
    return zlib.crc32(read(offset - size, size)[:size]) if size else 0


def first_byte_needed(place: Place) -> int:
    """Where a read of this field starts: at its own bytes, or ahead of them if it has a checksum."""
    return place[0] if len(place) == 2 else max(place[0] - CHECKED_BYTES, 0)


def read_members(read: Read, places: Iterable[Place]) -> list[bytes]:
    found = []
    for place in places:
        if len(place) > 2 and checksum_before(read, place[0]) != place[2]:
            raise stale_index()
        found.append(read(place[0], place[1]))
        if len(found[-1]) < place[1]:
            raise _changed()
    traffic.get().read += sum(map(len, found))
    return found


class Descriptor:
    """An open file that closes with its last reference, so a cache can drop it while a thread reads."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, _READ_ONLY)
        weakref.finalize(self, os.close, self.fd)
        self.stat = os.fstat(self.fd)

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes than asked for only at the end of the file."""
        return _read(self.fd, offset, size)

    def check_unchanged(self) -> None:
        """Call this after reading. A file that is written over keeps its descriptors, with other bytes."""
        now = os.fstat(self.fd)
        if now.st_mtime_ns != self.stat.st_mtime_ns or now.st_size != self.stat.st_size:
            raise _changed()


class LocalFile(NamedTuple):
    """A file as it was when its headers were read."""

    path: str
    size: int
    modified: int

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalFile, self[:]  # in half the time that a named tuple takes

    def members(self, places: Iterable[Place]) -> list[bytes]:
        try:
            file = _open_cached(self)
            try:
                wanted = list(places)
                return read_members(_reader_of(file, wanted), wanted)
            finally:
                file.check_unchanged()
        except OSError as error:
            raise unreadable(error) from error


def _reader_of(file: Descriptor, places: list[Place]) -> Read:
    """A small sample's headers and members come with one call to the system."""
    if not places:
        return file.read
    start, (last, last_size, *_) = first_byte_needed(min(places)), max(places)
    if last + last_size - start > _SMALL:
        return file.read
    data = file.read(start, last + last_size - start)
    return lambda offset, size: data[offset - start : offset - start + size]


def read_small(
    stores: Mapping[Any, Store], store_keys: Sequence[Any], places: NDArray[np.int64]
) -> list[list[bytes]] | None:
    """For each field, its bytes in each of many small samples of local files, from one read a sample.

    `store_keys` has each sample's key in `stores`, and `places` is samples × fields × place. The result is
    `None` for any other samples, and for damaged ones.
    """
    starts = np.maximum(places[:, :, 0].min(1) - CHECKED_BYTES, 0)
    firsts = places[:, :, 0] - starts[:, None]
    lasts = firsts + places[:, :, 1]
    if lasts.max() > _SMALL or len(stores) > _MAX_OPEN or set(map(type, stores.values())) != {LocalFile}:
        return None
    sizes = lasts.max(1).tolist()
    try:
        files = {name: _open_cached(cast(LocalFile, store)) for name, store in stores.items()}
        fds = map({name: file.fd for name, file in files.items()}.__getitem__, store_keys)
        spans = list(map(_pread, fds, sizes, starts.tolist()))
        for file in files.values():
            file.check_unchanged()
    except (OSError, ShardError):
        return None
    if list(map(len, spans)) != sizes:
        return None
    for field in range(places.shape[1]) if places.shape[2] > 2 else ():
        headers = _slices(spans, np.maximum(firsts[:, field] - CHECKED_BYTES, 0), firsts[:, field])
        if list(map(zlib.crc32, headers)) != places[:, field, 2].tolist():
            return None
    traffic.get().read += int(places[:, :, 1].sum())
    return [_slices(spans, first, last) for first, last in zip(firsts.T, lasts.T, strict=True)]


def _slices(spans: list[bytes], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> list[bytes]:
    return [
        span[start:stop] for span, start, stop in zip(spans, starts.tolist(), stops.tolist(), strict=True)
    ]


class Span:
    """Stretches of a shard in files of their own, each `(path, start, stop)`, in order.

    A file is opened for each sample: a cached descriptor would keep the disk space of a deleted one.
    """

    __slots__ = ("_held", "_parts")

    def __init__(self, parts: tuple[tuple[str, int, int], ...], held: object = None) -> None:
        self._parts = parts
        self._held = held  # keeps the files, in the process that made them

    def __reduce__(self) -> tuple[Any, ...]:
        return Span, (self._parts,)

    @property
    def segments(self) -> list[Any]:
        """The spool segments that it keeps. A cache entry is none."""
        return self._held if isinstance(self._held, list) else []

    def members(self, places: Iterable[Place]) -> list[bytes]:
        files: list[tuple[int, int, int]] = []

        def read(offset: int, size: int) -> bytes:
            data, end = b"", offset + size
            for fd, start, stop in files:
                if start <= (at := offset + len(data)) < min(stop, end):
                    data += _read(fd, at - start, min(stop, end) - at)
            return data

        try:
            for path, start, stop in self._parts:
                files.append((os.open(path, _READ_ONLY), start, stop))
            return read_members(read, places)
        except OSError as error:
            raise ShardError(f"its local copy {error.filename!r} cannot be read: {error.strerror}.") from None
        finally:
            for fd, _, _ in files:
                os.close(fd)


_seek_lock = threading.Lock()


def _seek_and_read(fd: int, size: int, offset: int) -> bytes:
    with _seek_lock:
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
        "it does not match its index. If it was not changed on purpose, it is damaged: copy it again. If it "
        "was, run `shardpipes index` on it, or pass index=False to list_shards."
    )


def _changed() -> ShardError:
    return ShardError("the file changed while it was being read. Let the job that writes it finish first.")


@functools.lru_cache(maxsize=_MAX_OPEN)
def _open_cached(file: LocalFile) -> Descriptor:
    descriptor = Descriptor(file.path)
    if (descriptor.stat.st_size, descriptor.stat.st_mtime_ns) != (file.size, file.modified):
        raise _changed()
    return descriptor


def close_files() -> None:
    _open_cached.cache_clear()
