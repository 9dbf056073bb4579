"""Reading ranges of local files, from any process."""

from __future__ import annotations

import functools
import os
import weakref
from typing import NamedTuple, Protocol

from shardpipes._errors import ShardError


class Store(Protocol):
    """Where a sample's bytes are. It pickles to a few numbers and names."""

    def read(self, offset: int, size: int) -> bytes: ...


class Descriptor:
    """An open file that closes with its last reference, so a cache can drop it while a thread reads."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd)
        self.stat = os.fstat(self._fd)

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes than asked for only at the end of the file."""
        data = os.pread(self._fd, size, offset)
        while len(data) < size and (more := os.pread(self._fd, size - len(data), offset + len(data))):
            data += more
        return data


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


def unreadable(error: OSError) -> ShardError:
    return ShardError(f"cannot be read: {error.strerror or error}.")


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
