"""Counting the passes of one of torch's loaders, so that each gives a bare pipe's next epoch.

torch tells a dataset nothing of a new pass. But its iterator is on the call stack when it iterates the pipe,
or forks or pickles it for a worker. From then on, two of that iterator's methods report here. As with
`DataLoader2`, a look at the first batch does not count, so one rank may take one without the others.
"""

from __future__ import annotations

import ctypes
import os
import time
import weakref
from multiprocessing.heap import Arena
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes._errors import StateError
from shardpipes._graph.shared_epoch import SharedEpoch
from shardpipes._loader.trainers.callers import callers, is_split_by_a_caller
from shardpipes._loader.trainers.lightning_resume import lightning_progress

_passes_by_sampler: weakref.WeakKeyDictionary[Any, Passes] = weakref.WeakKeyDictionary()
"""An iterator does not refer to its loader, but it does to the loader's sampler."""
_passes_of_this_worker: Passes | None = None


class _Shared(ctypes.Structure):
    """The times are those of `time.monotonic_ns`, which all processes share."""

    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("start", "used", "last_used_start", "loaded_epoch", "loaded_at")
    )


class Passes:
    """The passes of one loader."""

    def __init__(self) -> None:
        self.is_split_by_a_caller = False
        self._shared: Any = _Shared()
        self._arena: Arena | None = None
        self._used_starts: list[int] = []
        self._iterator: Any = lambda: None
        self._is_used = False

    def epoch(self, of_pipe: SharedEpoch) -> int:
        """Return the epoch of this pass, which counts on from the one that was set or loaded last."""
        shared = self._shared
        self._used_starts += [shared.last_used_start] * (shared.used - len(self._used_starts))
        since, first = max((of_pipe.set_at, of_pipe.epoch), (shared.loaded_at, shared.loaded_epoch))
        return int(first) + sum(start >= since for start in self._used_starts)

    def note_loaded(self, epoch: int) -> None:
        self._shared.loaded_epoch, self._shared.loaded_at = epoch, self._shared.start

    def follow(self, iterator: Any) -> None:
        """Begin a pass, unless this is the iterator of the present one."""
        if self._iterator() is iterator:
            return
        if iterator._num_workers and self._arena is None:
            self._share(Arena(ctypes.sizeof(_Shared)))
        self._begin()
        self.is_split_by_a_caller = is_split_by_a_caller()
        if (progress := lightning_progress(iterator)) is not None:
            self.note_loaded(progress.epoch)
        own = self._iterator = weakref.ref(iterator)  # a cycle would keep the workers alive
        kind = type(iterator)

        def next_data() -> Any:
            if progress and progress.refusal:  # Lightning would hide an error that `iter` raises
                raise StateError(progress.refusal)
            self._is_used |= own()._num_yielded > 0  # type: ignore[union-attr]
            return kind._next_data(own())

        def reset(*arguments: Any, **options: Any) -> None:  # persistent workers keep one iterator
            self._begin()
            kind._reset(own(), *arguments, **options)

        iterator._next_data, iterator._reset = next_data, reset

    def _share(self, arena: Arena) -> None:
        self._arena, self._shared = arena, _Shared.from_buffer(arena.buffer)

    def _begin(self) -> None:
        shared = self._shared
        # StatefulDataLoader goes straight on from a loaded state whose pass had ended.
        if self._is_used or getattr(self._iterator(), "_finished", False):
            self._used_starts += [shared.last_used_start] * (shared.used - len(self._used_starts))
            shared.used, shared.last_used_start = shared.used + 1, shared.start
        shared.start, self._is_used = time.monotonic_ns(), False

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled only on its way to a worker."""
        return _arrive_in_worker, (self._arena, self._used_starts, self.is_split_by_a_caller)


def _arrive_in_worker(arena: Arena, used_starts: list[int], is_split: bool) -> Passes:
    global _passes_of_this_worker
    passes = _passes_of_this_worker = Passes()
    passes._share(arena)
    passes._used_starts, passes.is_split_by_a_caller = used_starts, is_split
    return passes


def calling_passes() -> Passes | None:
    """Return the passes of the torch loader that is calling, or whose worker this is."""
    if get_worker_info() is not None:
        return _passes_of_this_worker
    for name, frame in callers():
        if name.endswith(("DataLoaderIter.__init__", "DataLoaderIter.__next__")):
            iterator = frame.f_locals["self"]
            if not isinstance(getattr(iterator, "_dataset", None), IterableDataset):
                return None
            passes = _passes_by_sampler.setdefault(iterator._index_sampler, Passes())
            passes.follow(iterator)
            return passes
    return None


def _before_fork() -> None:
    global _passes_of_this_worker
    _passes_of_this_worker = calling_passes()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
