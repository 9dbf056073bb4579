"""What each worker is doing, in memory that outlives it."""

from __future__ import annotations

import mmap

from shardpipes._exec.calls import Call
from shardpipes._stages.runtime.program_calls import CurrentCall

_WORDS = 8  # a cache line each


class WorkerActivity:
    """Made before the processes are forked."""

    def __init__(self, workers: int) -> None:
        self._words = memoryview(mmap.mmap(-1, workers * _WORDS * 8)).cast("Q")

    def begin(self, worker: int, position: int) -> None:
        CurrentCall.call = own = self._words[worker * _WORDS : (worker + 1) * _WORDS]
        own[0], own[1], own[2], own[3] = 0, 0, position, own[3] + 1

    def call(self, worker: int) -> Call:
        return Call(*self._words[worker * _WORDS : worker * _WORDS + 4])
