"""The arena: shared memory in one nameless file that all of a service's processes map.

Because the file has no name, it cannot outlive those processes however they end, and the size of /dev/shm
does not limit it. Blocks are reused, because fresh shared pages cost more to fault in than to fill.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Block: TypeAlias = tuple[int, int]
"""The offset and the size of a part of the file."""

_FIRST_SIZE = 256 << 20  # address space only: a page takes memory once it is written
_MAX_IDLE_BYTES = 256 << 20
_PAGE = mmap.PAGESIZE


def create_file() -> int:
    """Create the arena's file, and return its descriptor."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("shardpipes")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, _FIRST_SIZE)
    return fd


class Arena:
    """One process's access to the shared file. Each process reuses only the blocks that it allocated."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._map = mmap.mmap(fd, 0)
        # `_idle` and `_freed` list the offsets of reusable blocks by capacity. Only idle blocks hold memory.
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._idle_bytes = 0
        self._freed: defaultdict[int, list[int]] = defaultdict(list)
        # `_allocated` maps an array's address to its offset and the array. `_exported` is keyed by offset.
        self._allocated: dict[int, tuple[int, weakref.ref[NDArray[np.uint8]]]] = {}
        self._exported: dict[int, NDArray[np.uint8]] = {}

    def view(self, block: Block) -> NDArray[np.uint8]:
        offset, size = block
        return np.frombuffer(self._mapped(offset + size), np.uint8, size, offset)

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Return an array in a block, which is reused once the array is gone and any export is released."""
        # Sizes are rounded up by at most a quarter or a page, so that a block fits later requests too.
        granularity = max(_PAGE, 1 << max(size.bit_length() - 3, 0))
        capacity = _round_up(size, granularity)
        if self._idle[capacity]:
            offset = self._idle[capacity].pop()
            self._idle_bytes -= capacity
        else:
            offset = self._freed[capacity].pop() if self._freed[capacity] else self._claim(capacity)
        array = self.view((offset, size))
        address = _address(array)
        self._allocated[address] = offset, weakref.ref(array, lambda _: self._recycle(address, capacity))
        return array

    def export(self, buffer: memoryview) -> Block:
        """Return a block that holds these bytes, and keep it from being reused until `release` is called.

        A buffer that came from `allocate` is not copied, unless it is already exported.
        """
        source = np.frombuffer(buffer, np.uint8)
        offset, reference = self._allocated.get(_address(source), (0, lambda: None))
        array = reference()
        if array is None or offset in self._exported:
            array = self.allocate(len(source))
            array[:] = source
            offset = self._allocated[_address(array)][0]
        self._exported[offset] = array
        return offset, len(source)

    def release(self, offsets: Iterable[int]) -> None:
        for offset in offsets:
            del self._exported[offset]

    def abandon(self, blocks: Iterable[Block]) -> None:
        """Free the memory of blocks whose process has died, and so can never reuse them."""
        for offset, size in blocks:
            self._free_pages(offset, _round_up(size, _PAGE))

    def close(self, keep: Iterable[Block]) -> None:
        """Free all memory except the blocks in `keep`, whose views keep the file itself alive."""
        start, end = 0, os.fstat(self._fd).st_size
        for offset, size in [*sorted(keep), (end, 0)]:
            self._free_pages(start, offset - start)
            start = max(start, _round_up(offset + size, _PAGE))
        os.close(self._fd)
        del self._map

    def _mapped(self, end: int) -> mmap.mmap:
        """Return a mapping that reaches at least to `end`. Any process may have made the file longer."""
        if end > len(self._map):
            self._map = mmap.mmap(self._fd, 0)  # the old mapping lasts as long as its views
        return self._map

    def _claim(self, capacity: int) -> int:
        """Take unused space in the file, whose first page records how much all processes have taken."""
        os.lockf(self._fd, os.F_LOCK, 0)
        try:
            offset = int.from_bytes(self._map[:8]) or _PAGE
            self._map[:8] = (offset + capacity).to_bytes(8)
            if offset + capacity > os.fstat(self._fd).st_size:
                os.ftruncate(self._fd, _round_up(2 * (offset + capacity), _PAGE))
        finally:
            os.lockf(self._fd, os.F_ULOCK, 0)
        return offset

    def _recycle(self, address: int, capacity: int) -> None:
        """Keep a block for reuse. If too much memory is idle already, keep only its place in the file."""
        offset, _ = self._allocated.pop(address)
        if self._idle_bytes < _MAX_IDLE_BYTES:
            self._idle[capacity].append(offset)
            self._idle_bytes += capacity
        else:
            self._free_pages(offset, capacity)
            self._freed[capacity].append(offset)

    def _free_pages(self, offset: int, size: int) -> None:
        """Return these pages to the operating system, where it allows that."""
        if size > 0 and hasattr(mmap, "MADV_REMOVE"):
            with contextlib.suppress(OSError):
                self._mapped(offset + size).madvise(mmap.MADV_REMOVE, offset, size)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _address(array: NDArray[np.uint8]) -> int:
    return int(array.__array_interface__["data"][0])
