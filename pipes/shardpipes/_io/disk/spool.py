"""The spool: temporary files for bytes on their way to the workers, under one size budget for the node."""

from __future__ import annotations

import contextlib
import gc
import itertools
import mmap
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeAlias

from shardpipes._errors import ShardError
from shardpipes._io import settings
from shardpipes._io.disk import ownership
from shardpipes._io.disk.spool_files import Written, unwritable, write_file
from shardpipes._traffic import traffic

Tick: TypeAlias = Callable[[], bool]
"""A callback that is called repeatedly during any wait.

It may raise to end the wait. It returns whether work is under way that will free room in the spool.
"""

_spools: dict[str, Spool] = {}
_TICK_SECONDS = 0.005
_MAX_SPARES = 128
_SPARE_SHARE = 1 / 32
_CROWDED_SHARE = 0.6
SEGMENTS_PER_REQUEST = 8
"""One request fills up to this many segments.

A request costs both ends about as much CPU time as transferring two megabytes does.
"""


def wait_for(future: Future[Any], tick: Tick) -> None:
    """Wait for a future while calling `tick`, and add the time to `traffic`."""
    if not future.done():
        started = time.perf_counter()
        while not wait([future], _TICK_SECONDS).done:
            tick()
        traffic.get().waited += time.perf_counter() - started


class Segment:
    """A spool file that holds one byte range of a shard. The file is released with the last reference.

    `start` is the range's offset in the shard, `capacity` is the number of bytes reserved for it, and `size`
    is the number written. The future `filled` is done when writing has ended, with or without an
    error.
    """

    def __init__(self, spool: Spool, path: str, start: int, capacity: int) -> None:
        self.path = path
        self.start = start
        self.capacity = capacity
        self.size = 0
        self.error: Exception | None = None
        """The error that ended the writing after `size` bytes, if there was one."""
        self.filled: Future[None] = Future()
        self.spool = spool

    def fill(self, chunks: Iterable[bytes | memoryview]) -> None:
        self.finish(write_file(self.path, self.capacity, chunks))

    def finish(self, written: Written) -> None:
        """Record how the writing of the file has ended, and give back any unused capacity."""
        self.size, self.error = written
        self.spool.add_held(self.size - self.capacity)
        self.capacity = self.size
        self.filled.set_result(None)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:  # globals go at exit
        if not is_finalizing():  # at exit, the whole folder has already been removed
            self.spool.release(self.path, self.capacity)


class Spool:
    """One process's part of the node's spool.

    Each process writes the number of bytes that it holds to a file in its own folder. It finds the node's
    total by adding the numbers in the files of the other processes.
    """

    def __init__(self, home: ownership.OwnedFolder) -> None:
        self.pid = os.getpid()
        self._home = home
        with open(os.path.join(home.folder, "held"), "w+b", 0) as ledger:
            ledger.write(bytes(8))
            self._ledger = mmap.mmap(ledger.fileno(), 8)
        self._held = 0
        self._lock = threading.RLock()  # reentrant, as a segment may be collected during an update
        self._file_numbers = itertools.count()
        self._spares: list[tuple[str, int]] = []
        """The path and size of each released file that is kept for reuse. These files count as held.

        Overwriting a file takes half the CPU time of making a new one.
        """
        self.budget = 0

    def update_budget(self) -> None:
        """Set the budget from the environment, or else to half of the disk space available to the spool."""
        self.budget = settings.spool_size() or (shutil.disk_usage(self._home.root).free + self._total()) // 2

    @property
    def segment_size(self) -> int:
        """The size of a full segment. Smaller segments are freed sooner, and larger ones need fewer files."""
        return min(max(self.budget // 128, 64 << 10), 4 << 20)

    def try_allocate(self, ranges: list[tuple[int, int]], share: float) -> list[Segment] | None:
        """Return an empty segment for each `(start, stop)` range, or `None` if there is no room.

        There is room if the node would then hold no more than `share` of the budget.
        """
        with self._lock:
            reused = {
                start: self._spares.pop()[0]
                for start, stop in ranges
                if self._spares and self._spares[-1][1] == stop - start
            }
            size = sum(stop - start for start, stop in ranges if start not in reused)
            claimed = self._claim(size, share) or (self._drop_spares() and self._claim(size, share))
            if not claimed:
                self._spares += [(reused[start], stop - start) for start, stop in ranges if start in reused]
                self._drop_spares()
                return None
        return [
            Segment(self, reused.get(start) or self._new_path(), start, stop - start)
            for start, stop in ranges
        ]

    def release(self, path: str, size: int) -> None:
        """Keep the file of a segment that is no longer used as a spare, or else delete it."""
        if os.getpid() != self.pid:
            return
        with self._lock:
            max_spares = min(_MAX_SPARES, self.budget * _SPARE_SHARE / self.segment_size)
            if size == self.segment_size and len(self._spares) < max_spares:
                self._spares.append((path, size))
            else:
                ownership.remove_quietly(path, self.pid)
                self.add_held(-size)
            if self._held == sum([size for _, size in self._spares]):  # nothing is being read any more
                self._drop_spares()

    def allocate(self, ranges: list[tuple[int, int]], tick: Tick) -> list[Segment]:
        """Return an empty segment for each range, waiting for room if necessary.

        The wait lasts while running tasks or other processes may still free room. After that, this raises.
        """
        total, since = -1, 0.0
        while (segments := self.try_allocate(ranges, 1)) is None:
            if tick() or total != self._total():
                total, since = self._total(), time.monotonic()
            elif time.monotonic() - since > (0.5 if total <= self._held else settings.timeout()):
                gc.collect()
                clear_abandoned()
                if total == self._total():
                    raise self._too_small(total + sum(stop - start for start, stop in ranges))
            time.sleep(_TICK_SECONDS)
        return segments

    def is_crowded(self) -> bool:
        return self._held > 0 and self._total() > self.budget * _CROWDED_SHARE

    def add_held(self, change: int) -> None:
        """Change the number of bytes that this process holds, and publish it to the other processes."""
        if change and os.getpid() == self.pid:
            with self._lock:
                self._held += change
                self._ledger[:] = self._held.to_bytes(8)

    def _claim(self, size: int, share: float) -> bool:
        """Count `size` more bytes as held if they fit in `share` of the budget, and say if they do."""
        if self._total() + size > self.budget * share:
            return False
        # Claim and then check again: of two processes that race, at least one sees the other's claim.
        self.add_held(size)
        if self._total() <= self.budget * share:
            return True
        self.add_held(-size)
        return False

    def _drop_spares(self) -> bool:
        """Delete the spare files, and return whether there were any."""
        spares, self._spares = self._spares, []
        for path, size in spares:
            ownership.remove_quietly(path, self.pid)
            self.add_held(-size)
        return bool(spares)

    def _new_path(self) -> str:
        return os.path.join(self._home.folder, f"{next(self._file_numbers)}.part")

    def _total(self) -> int:
        """Return the number of bytes that all the processes of this node hold."""
        total = self._held
        for folder in ownership.folders_of_this_host(self._home.root):
            if folder != self._home.folder:
                with contextlib.suppress(OSError), open(os.path.join(folder, "held"), "rb", 0) as ledger:
                    total += int.from_bytes(ledger.read(8))
        return total

    def _too_small(self, needed: int) -> ShardError:
        return ShardError(
            f"this node needs at least {needed:,} bytes of spool for its open shards and shuffle buffers, "
            f"and the budget is {self.budget:,}. Raise SHARDPIPES_SPOOL_SIZE, point SHARDPIPES_SPOOL_DIR at "
            "a larger disk, lower `interleave` or the shuffle buffer, or index the shards. A tar in which "
            "the members of a sample are apart is held whole."
        )


def current() -> Spool:
    """Return this process's spool with an up-to-date budget, creating the spool on first use."""
    root = settings.spool_folder()
    try:
        home = ownership.own_folder(root)
        if ownership.belongs_to_another_user(root):
            raise PermissionError("it belongs to another user")
        with ownership.locked(root):
            spool = _spools[home.folder] = _spools.get(home.folder) or Spool(home)
    except OSError as error:
        raise unwritable(root, error) from None
    spool.update_budget()
    return spool


def is_crowded() -> bool:
    """Whether this process uses a spool that holds more than read-ahead alone would put there."""
    return any(spool.pid == os.getpid() and spool.is_crowded() for spool in list(_spools.values()))


def clear_abandoned() -> None:
    """Remove the segments of processes that have died."""
    root = settings.spool_folder()
    if os.path.isdir(root):
        with contextlib.suppress(OSError), ownership.locked(root):
            ownership.remove_abandoned(root)
