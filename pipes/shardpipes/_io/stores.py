"""Stores, which say where a sample's bytes are and read them.

A store pickles to a few names and numbers, and can be read in any process.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import ShardError
from shardpipes._traffic import traffic

_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_SMALL = 32 << 10
"""A sample up to this size is read in one call. Beyond it, the copying costs more than a read per member."""
_CACHED_FILES = 128

ByteRange: TypeAlias = tuple[int, ...]
"""The offset and the size of a field's bytes. An index adds a third number, `checksum_before` that offset."""
Fields: TypeAlias = dict[str, ByteRange]
"""This maps the name of each field of one sample to its place in the shard."""
Read: TypeAlias = Callable[[int, int], bytes]
"""A function `read(offset, size)` that returns `size` bytes from `offset`, or fewer only at the end."""

CHECKED_BYTES = 512
"""A field's checksum covers this many bytes before the field. They show if a shard still fits its index."""


class Store(Protocol):
    """Anything that can return the bytes at given places of one shard."""

    def read_fields(self, places: Iterable[ByteRange]) -> list[bytes]: ...


def checksum_before(read: Read, offset: int) -> int:
    """Return the CRC-32 of the `CHECKED_BYTES` bytes just before an offset."""
    size = min(offset, CHECKED_BYTES)
    return zlib.crc32(read(offset - size, size)[:size]) if size else 0


def first_byte_needed(place: ByteRange) -> int:
    """Return the offset at which a read of a field starts, which is before the field if it has a checksum."""
    return place[0] if len(place) == 2 else max(place[0] - CHECKED_BYTES, 0)


def read_ranges(read: Read, places: Iterable[ByteRange]) -> list[bytes]:
    """Read the bytes at each place, verify its checksum if it has one, and add the bytes to `traffic`."""
    found = []
    for place in places:
        if len(place) > 2 and checksum_before(read, place[0]) != place[2]:
            raise stale_index()
        found.append(read(place[0], place[1]))
        if len(found[-1]) < place[1]:
            raise _changed()
    traffic.get().read += sum(map(len, found))
    return found


class _Descriptor:
    """A file descriptor that closes with its last reference, so a thread can finish its read."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, _READ_ONLY)
        weakref.finalize(self, os.close, self.fd)


class OpenFile:
    """A file that is being read. However many there are, only those opened last hold a descriptor.

    Each of the others opens its path again when it is next read, and raises if the file has changed.
    """

    _holders: ClassVar[deque[weakref.ref[OpenFile]]] = deque()

    def __init__(self, path: str, *, is_cache_entry: bool = False) -> None:
        """A cache entry is never written over, and its time changes whenever another job uses it."""
        self._path, self._may_change = path, not is_cache_entry
        self._descriptor: _Descriptor | None = None
        self.stat = os.fstat((descriptor := _Descriptor(path)).fd)
        self._hold(descriptor)

    def descriptor(self) -> _Descriptor:
        """Return a descriptor of the file. Keep a reference to it for as long as its number is in use."""
        if (descriptor := self._descriptor) is None:
            self._check(descriptor := _Descriptor(self._path))
            self._hold(descriptor)
        return descriptor

    def read(self, offset: int, size: int) -> bytes:
        """Read `size` bytes at `offset`. Fewer are returned only at the end of the file."""
        descriptor = self._descriptor or self.descriptor()
        return _read(descriptor.fd, offset, size)

    def check_unchanged(self) -> None:
        """Raise if the file has been modified since it was opened.

        Call this after reading. When a file is overwritten, its descriptors stay valid but give other bytes.
        """
        self._check(self._descriptor or self.descriptor())

    def _check(self, descriptor: _Descriptor) -> None:
        now = os.fstat(descriptor.fd)
        if self._may_change and (now.st_mtime_ns, now.st_size) != (self.stat.st_mtime_ns, self.stat.st_size):
            raise _changed()

    def _hold(self, descriptor: _Descriptor) -> None:
        self._descriptor = descriptor
        self._holders.append(weakref.ref(self))
        for _ in range(len(self._holders) - _most_descriptors()):
            if (oldest := self._holders.popleft()()) is not None:
                oldest._descriptor = None


def _most_descriptors() -> int:
    """Shards may take a quarter of the descriptors that the process is allowed, and never more than 256."""
    allowed = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1  # that stands for no limit
    return allowed // 4 if 0 < allowed < 1024 else 256


class LocalFile(NamedTuple):
    """The store of a local shard, with its size and modification time from when it was scanned."""

    path: str
    size: int
    modified: int

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalFile, self[:]  # this pickles in half the time of a named tuple's default

    def read_fields(self, places: Iterable[ByteRange]) -> list[bytes]:
        try:
            file = _open_cached(self)
            try:
                wanted = list(places)
                return read_ranges(_reader_of(file, wanted), wanted)
            finally:
                file.check_unchanged()
        except OSError as error:
            raise unreadable(error) from error


def _reader_of(file: OpenFile, places: list[ByteRange]) -> Read:
    """Return a function to read these places with. A small sample is fetched with a single system call."""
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
    """Read many small samples of local files with one read each, and return a list of values for each field.

    `store_keys` has each sample's key in `stores`, and `places` has the shape samples × fields × place. The
    result is `None` if any sample is large, damaged or not in a local file, or if there are too many files.
    """
    starts = np.maximum(places[:, :, 0].min(1) - CHECKED_BYTES, 0)
    firsts = places[:, :, 0] - starts[:, None]
    lasts = firsts + places[:, :, 1]
    if lasts.max() > _SMALL:
        return None
    sizes = lasts.max(1).tolist()
    if (spans := _read_local(stores, store_keys, starts.tolist(), sizes)) is None:
        return None
    for field in range(places.shape[1]) if places.shape[2] > 2 else ():
        headers = _slices(spans, np.maximum(firsts[:, field] - CHECKED_BYTES, 0), firsts[:, field])
        if list(map(zlib.crc32, headers)) != places[:, field, 2].tolist():
            return None
    traffic.get().read += int(places[:, :, 1].sum())
    return [_slices(spans, first, last) for first, last in zip(firsts.T, lasts.T, strict=True)]


def read_each(stores: Sequence[Store], offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
    """Read one range of bytes from each store."""
    distinct = dict(zip(map(id, stores), stores, strict=True))
    if (found := _read_local(distinct, map(id, stores), offsets, sizes)) is not None:
        traffic.get().read += sum(sizes)
        return found
    return [
        store.read_fields([(at, size)])[0] for store, at, size in zip(stores, offsets, sizes, strict=True)
    ]


def _read_local(
    stores: Mapping[Any, Store], keys: Iterable[Any], offsets: Sequence[int], sizes: Sequence[int]
) -> list[bytes] | None:
    """Read a range from the store of each key, or return `None` unless they are a few sound local files."""
    are_too_many = len(stores) > 1 and len(stores) > min(_CACHED_FILES, _most_descriptors())
    if are_too_many or set(map(type, stores.values())) != {LocalFile}:
        return None
    try:
        files = {key: _open_cached(cast(LocalFile, store)) for key, store in stores.items()}
        held = {key: file.descriptor() for key, file in files.items()}
        fds = map({key: descriptor.fd for key, descriptor in held.items()}.__getitem__, keys)
        found = list(map(_pread, fds, sizes, offsets))
        for file in files.values():
            file.check_unchanged()
    except (OSError, ShardError):
        return None  # reading them one by one says which file has failed
    return found if sum(map(len, found)) == sum(sizes) else None


def _slices(spans: list[bytes], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> list[bytes]:
    return [
        span[start:stop] for span, start, stop in zip(spans, starts.tolist(), stops.tolist(), strict=True)
    ]


class LocalCopy:
    """A store whose bytes are in local copies of parts of a shard, such as spool segments or a cache entry.

    Each part is `(path, start, stop)`, with offsets in the shard, and the parts are in order. The files are
    opened anew for each sample, because a cached descriptor would keep the disk space of a deleted file.
    """

    __slots__ = ("_held", "_parts")

    def __init__(self, parts: tuple[tuple[str, int, int], ...], held: object = None) -> None:
        self._parts = parts
        self._held = held  # this keeps the files alive in the process that made them

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalCopy, (self._parts,)

    @property
    def segments(self) -> list[Any]:
        """The spool segments that this store keeps alive. The list is empty for a cache entry."""
        return self._held if isinstance(self._held, list) else []

    def read_fields(self, places: Iterable[ByteRange]) -> list[bytes]:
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
            return read_ranges(read, places)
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


_pread = getattr(os, "pread", _seek_and_read)  # Windows has no pread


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


@functools.lru_cache(maxsize=_CACHED_FILES)
def _open_cached(file: LocalFile) -> OpenFile:
    """Open a local shard, and raise if it has changed since its headers were read."""
    opened = OpenFile(file.path)
    if (opened.stat.st_size, opened.stat.st_mtime_ns) != (file.size, file.modified):
        raise _changed()
    return opened


def close_files() -> None:
    """Drop the cached descriptors of local shards. Each one closes once no thread is reading from it."""
    _open_cached.cache_clear()
