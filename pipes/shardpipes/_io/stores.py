"""Stores, which say where a sample's bytes are and read them.

A store pickles to a few names and numbers, and can be read in any process.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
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
Numbers: TypeAlias = NDArray[np.int64]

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
        self.path, self._may_change = path, not is_cache_entry
        self._descriptor: _Descriptor | None = None
        self.stat = os.fstat((descriptor := _Descriptor(path)).fd)
        self._hold(descriptor)

    def descriptor(self) -> _Descriptor:
        """Return a descriptor of the file. Keep a reference to it for as long as its number is in use."""
        if (descriptor := self._descriptor) is None:
            self._check(descriptor := _Descriptor(self.path))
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


def read_small(stores: Sequence[Store], which: Numbers, places: Numbers) -> list[list[bytes]] | None:
    """Read many small samples of local files with one read each, and return a list of values for each field.

    `which` has each sample's place in `stores`, and `places` has the shape samples × fields × place. The
    result is `None` if any sample is large, damaged or not in a local file, or if there are too many files.
    """
    offsets, sizes, *checksums = np.ascontiguousarray(places.T)
    starts = np.maximum(offsets.min(0) - CHECKED_BYTES * len(checksums), 0)
    firsts = offsets - starts
    lengths = (lasts := firsts + sizes).max(0)
    if lengths.max() > _SMALL or (spans := _read_local(stores, which, starts, lengths)) is None:
        return None
    for first, expected in zip(firsts, checksums[0].tolist(), strict=True) if checksums else ():
        if (
            list(map(zlib.crc32, _slices(spans, np.maximum(first - CHECKED_BYTES, 0), first, lengths)))
            != expected
        ):
            return None
    traffic.get().read += int(sizes.sum())
    return [list(_slices(spans, first, last, lengths)) for first, last in zip(firsts, lasts, strict=True)]


def read_each(stores: Sequence[Store], which: Numbers, offsets: Numbers, sizes: Numbers) -> list[bytes]:
    """Read some ranges of bytes, each from the store at its place in `which`."""
    if (found := _read_local(stores, which, offsets, sizes)) is not None:
        traffic.get().read += int(sizes.sum())
        return found
    owners, places = which.tolist(), defaultdict[int, list[ByteRange]](list)
    for owner, place in zip(owners, zip(offsets.tolist(), sizes.tolist(), strict=True), strict=True):
        places[owner].append(place)
    by_owner = {owner: iter(stores[owner].read_fields(own)) for owner, own in places.items()}
    return list(map(next, map(by_owner.__getitem__, owners)))


def _read_local(
    stores: Sequence[Store], which: Numbers, offsets: Numbers, sizes: Numbers
) -> list[bytes] | None:
    """Do the same, or return `None` unless the stores are a few sound local files."""
    are_too_many = len(stores) > 1 and len(set(stores)) > min(_CACHED_FILES, _most_descriptors())
    if are_too_many or set(map(type, stores)) != {LocalFile}:
        return None
    try:
        files = [_open_cached(cast(LocalFile, store)) for store in stores]
        held = [file.descriptor() for file in files]
        fds = np.array([descriptor.fd for descriptor in held])[which]
        found = list(map(_pread, fds.tolist(), sizes.tolist(), offsets.tolist()))
        for file in set(files):
            file.check_unchanged()
    except (OSError, ShardError):
        return None  # reading them one by one says which file has failed
    return found if sum(map(len, found)) == sizes.sum() else None


def _slices(spans: list[bytes], starts: Numbers, stops: Numbers, lengths: Numbers) -> Iterable[bytes]:
    """Samples that are alike need only one slice between them, which takes less than half the time."""
    if starts.min() == starts.max() and (is_last := (stops == lengths).all()) | (stops.min() == stops.max()):
        return map(itemgetter(slice(int(starts[0]), None if is_last else int(stops[0]))), spans)
    return [
        span[start:stop] for span, start, stop in zip(spans, starts.tolist(), stops.tolist(), strict=True)
    ]


class LocalCopy:
    """A store whose bytes are in local copies of parts of a shard, such as spool segments or a cache entry.

    Each part is `(path, start, stop)`, with offsets in the shard, and the parts are in order. The files are
    opened anew for each call, because a cached descriptor would keep the disk space of a deleted file.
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
                if start <= offset and end <= stop:
                    return _read(fd, offset - start, size)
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
