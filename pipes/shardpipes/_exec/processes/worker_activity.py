"""Records what each worker is doing in shared memory, where it can still be read after the worker dies."""

from __future__ import annotations

import mmap

from shardpipes._exec.calls import Call
from shardpipes._tasks.step_calls import CurrentCall

_WORDS = 8  # each worker has a cache line to itself


class WorkerActivity:
    """The fields of a `Call` for each worker. It must be made before the processes are forked."""

    def __init__(self, workers: int) -> None:
        self._words = memoryview(mmap.mmap(-1, workers * _WORDS * 8)).cast("Q")

    def begin(self, worker: int, position: int) -> None:
        """Record that the worker begins the group of items at this position of its task."""
        CurrentCall.call = own = self._words[worker * _WORDS : (worker + 1) * _WORDS]
        own[0], own[1], own[2], own[3] = 0, 0, position, own[3] + 1  # in the order of `Call`'s fields

    def call(self, worker: int) -> Call:
        """Return the call that the worker began most recently."""
        return Call(*self._words[worker * _WORDS : worker * _WORDS + 4])
