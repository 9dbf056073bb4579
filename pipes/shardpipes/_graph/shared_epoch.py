"""The epoch of a bare pipe, kept where the workers of torch's loaders can see it change."""

from __future__ import annotations

import ctypes
import mmap
import os
import time
import weakref
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

_Mirror = ctypes.c_uint64 * 2
"""An epoch, and the time at which it was set."""

_cells: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()


class SharedEpoch:
    """An epoch number that child processes follow. It takes shared memory only once a child is started."""

    def __init__(
        self, epoch: int, arena: Arena | None = None, place: tuple[int, int] | None = None, set_at: int = 1
    ) -> None:
        self._epoch, self._set_at = epoch, set_at
        self._owner = os.getpid() if arena is None else None
        self._arena = arena
        self._mirrors: dict[str, Any] = {} if arena is None else {"spawn": _Mirror.from_buffer(arena.buffer)}
        self._place = place
        _cells.add(self)

    @property
    def epoch(self) -> int:
        return self._latest()[0]

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch, self._set_at = epoch, time.monotonic_ns()
        for mirror in self._own_mirrors().values():
            mirror[:] = self._epoch, self._set_at

    @property
    def set_at(self) -> int:
        """When the epoch was set last, by `time.monotonic_ns`."""
        return self._latest()[1]

    def _latest(self) -> Sequence[int]:
        mirrors = (
            self._mirrors.values() if self._owner != os.getpid() and get_worker_info() is not None else ()
        )
        return next(iter(mirrors), (self._epoch, self._set_at))

    @property
    def place(self) -> tuple[int, int]:
        """The rank and the world size. A spawned worker sees no process group, so it has its parent's."""
        own = process_group()
        return self._place if self._place and own == (0, 1) else own

    def detached(self) -> SharedEpoch:
        """A copy with the same epoch and rank, whose epoch is its own from now on."""
        return SharedEpoch(self.epoch, place=self._place)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return SharedEpoch, (self.epoch,)
        if "spawn" not in self._own_mirrors():
            self._arena = Arena(ctypes.sizeof(_Mirror))
            self._mirrors["spawn"] = _Mirror.from_buffer(self._arena.buffer)
            self._mirrors["spawn"][:] = self._epoch, self._set_at
        return SharedEpoch, (self._epoch, self._arena, process_group(), self._set_at)

    def _own_mirrors(self) -> dict[str, Any]:
        """The shared copies of the epoch. A child that sets an epoch or starts workers gets its own."""
        if self._owner != os.getpid():
            self._owner, self._mirrors = os.getpid(), {}
        return self._mirrors


def process_group() -> tuple[int, int]:
    """This process's rank and world size."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _before_fork() -> None:
    if get_worker_info() is None and (cells := [c for c in list(_cells) if "fork" not in c._own_mirrors()]):
        memory = mmap.mmap(-1, 16 * len(cells))
        for number, cell in enumerate(cells):
            cell._mirrors["fork"] = _Mirror.from_buffer(memory, 16 * number)
            cell._mirrors["fork"][:] = cell._epoch, cell._set_at


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
