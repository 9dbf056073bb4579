"""Temporary files for bytes on their way to the workers, under one budget for the node."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeAlias

from shardpipes._errors import ShardError
from shardpipes._storage import settings
from shardpipes._storage.disk import tenancy

Tick: TypeAlias = Callable[[], bool]
"""Called during any wait. It may raise to end the wait, and says if work is under way that will free room."""

_spools: dict[str, Spool] = {}
_TICK_SECONDS = 0.005


def wait_for(future: Future[Any], tick: Tick) -> None:
    while not future.done() and not wait([future], _TICK_SECONDS).done:
        tick()


class Segment:
    """A file with a stretch of a shard. It goes with its last reference."""

    def __init__(self, spool: Spool, path: str, start: int, room: int) -> None:
        self.path = path
        self.start = start
        self.room = room
        self.size = 0
        self.error: Exception | None = None
        """What came after its `size` bytes."""
        self.filled: Future[None] = Future()
        self._spool = spool

    def fill(self, chunks: Iterable[bytes | memoryview]) -> None:
        try:
            with open(self.path, "wb", buffering=0) as file:
                for chunk in chunks:
                    rest = memoryview(chunk)
                    while rest:
                        rest = rest[file.write(rest) :]
                    self.size += len(chunk)
        except OSError as error:
            self.error = _unwritable(os.path.dirname(os.path.dirname(self.path)), error)
        except Exception as error:
            self.error = error.with_traceback(None) if isinstance(error, ShardError) else error
        self._spool.count(self.size - self.room)
        self.room = self.size
        self.filled.set_result(None)

    def __del__(self, remove: Callable[[str, int], None] = tenancy.remove_quietly) -> None:
        remove(self.path, self._spool.pid)
        self._spool.count(-self.room)


class Spool:
    """Each process writes how much it holds to a file in its own folder, and sums those of the others."""

    def __init__(self, home: tenancy.Tenancy) -> None:
        self.pid = os.getpid()
        self._home = home
        self._ledger = os.path.join(home.folder, "held")
        self._held = 0
        self._counting = threading.RLock()  # a segment may be collected in the middle of a count
        self._numbers = itertools.count()
        self.budget = 0

    def read_budget(self) -> None:
        self.budget = settings.spool_size() or (shutil.disk_usage(self._home.root).free + self._total()) // 2

    @property
    def step(self) -> int:
        """The size of a segment. Smaller ones go sooner, and larger ones need fewer requests."""
        return min(max(self.budget // 128, 64 << 10), 4 << 20)

    def offer(self, stretches: list[tuple[int, int]], share: float) -> list[Segment] | None:
        """Segments for these `(start, stop)`, if the node then holds no more than `share` of the budget."""
        size = sum(stop - start for start, stop in stretches)
        try:
            with tenancy.locked(self._home.root):
                if self._total() + size > self.budget * share:
                    return None
                self.count(size)
        except OSError as error:
            raise _unwritable(self._home.root, error) from None
        names = (os.path.join(self._home.folder, f"{next(self._numbers)}.part") for _ in stretches)
        return [Segment(self, name, a, b - a) for name, (a, b) in zip(names, stretches, strict=True)]

    def demand(self, stretches: list[tuple[int, int]], tick: Tick) -> list[Segment]:
        """Waits while there is hope of room: from tasks that end, or from other processes."""
        total, since = -1, 0.0
        while (segments := self.offer(stretches, 1)) is None:
            if tick() or total != self._total():
                total, since = self._total(), time.monotonic()
            elif time.monotonic() - since > (0.5 if total <= self._held else settings.timeout()):
                gc.collect()
                clear_abandoned()
                if total == self._total():
                    raise self._too_small(total + sum(stop - start for start, stop in stretches))
            time.sleep(_TICK_SECONDS)
        return segments

    def count(self, change: int) -> None:
        if change and os.getpid() == self.pid:
            with self._counting, contextlib.suppress(OSError):
                self._held += change
                fd = os.open(self._ledger, os.O_WRONLY | os.O_CREAT)
                try:
                    os.write(fd, self._held.to_bytes(8))
                finally:
                    os.close(fd)

    def _total(self) -> int:
        total = self._held
        for folder in tenancy.folders(self._home.root):
            if folder != self._home.folder:
                with contextlib.suppress(OSError), open(os.path.join(folder, "held"), "rb", 0) as ledger:
                    total += int.from_bytes(ledger.read(8))
        return total

    def _too_small(self, needed: int) -> ShardError:
        return ShardError(
            f"this node needs at least {needed:,} bytes of spool for its open shards and shuffle buffers, "
            f"and the budget is {self.budget:,}. Raise SHARDPIPES_SPOOL_SIZE, point SHARDPIPES_SPOOL_DIR at "
            "a larger disk, lower `interleave` or the shuffle buffer, or index the shards. Shards whose "
            "samples have one field each are held whole, unless load_tar(whole_shards=False)."
        )


def current() -> Spool:
    root = settings.spool_folder()
    try:
        home = tenancy.tenancy(root, 0o700)
        if hasattr(os, "getuid") and os.lstat(root).st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
    except OSError as error:
        raise _unwritable(root, error) from None
    spool = _spools.get(home.folder) or _spools.setdefault(home.folder, Spool(home))
    spool.read_budget()
    return spool


def clear_abandoned() -> None:
    """Remove the segments of processes that have died."""
    root = settings.spool_folder()
    if os.path.isdir(root):
        with contextlib.suppress(OSError), tenancy.locked(root):
            tenancy.sweep(root)


def _unwritable(root: str, error: OSError) -> ShardError:
    return ShardError(
        f"the spool in {root!r} cannot be written: {error.strerror or error}. Make room, lower "
        "SHARDPIPES_SPOOL_SIZE to what the disk has, or point SHARDPIPES_SPOOL_DIR at another."
    )
