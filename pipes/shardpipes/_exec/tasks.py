"""Sizes the tasks and puts their results back in order, for any kind of worker."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from shardpipes._errors import PipeError
from shardpipes._io.disk import spool
from shardpipes._plan.program import Program
from shardpipes._runtime.meter import Clock, Meter
from shardpipes._tasks.tasks import Feed, Task
from shardpipes._traffic import Traffic

T = TypeVar("T")

_TASK_SECONDS = 0.05
"""A task should hold about this much work, which makes the cost of sending it worthwhile."""
_FILL_SECONDS = 0.01
"""After this long a task is submitted with the items that it has, even if it could take more."""
_TASK_BYTES = 4 << 20
_TASK_ITEMS = 1024
_TOP_UP_SECONDS = 0.002
"""After this long spent submitting new tasks, a finished task is yielded before any more are."""


class Executor(Protocol):
    """Something that runs tasks, in any order, and calls the `finish` of each when it is done."""

    def submit(self, task: Task) -> None: ...

    def step(self) -> None:
        """Wait until something has happened, such as a task being done."""

    def tick(self) -> bool:
        """Handle what has happened, without waiting. Return whether any task is still under way."""

    def offer(self, job: Callable[[], T]) -> Future[T | None] | None:
        """Do what `Pool.offer` says. Threads would gain nothing by it, and other machines lack the files."""
        return None


@dataclass
class _Sizing:
    """How many items a task of one program should have, and how many tasks may be under way."""

    units: int
    """It counts chunks for a program that gives those, and otherwise items."""
    max_pending: int


class OrderedPool:
    """Runs programs on an executor, and yields their results in the order of their input.

    The size of a task and the number of tasks under way follow measurements of earlier tasks. That is safe,
    because neither items nor states depend on them. `budget` is about how many bytes the pending tasks of one
    program may hold.
    """

    def __init__(self, executor: Executor, workers: int, tasks_per_worker: int, budget: int) -> None:
        self._executor = executor
        self._workers = workers
        self._max_tasks = workers * tasks_per_worker
        self._budget = budget
        self._sizings: dict[Program, _Sizing] = {}

    def results(self, feed: Feed, meter: Meter) -> Iterator[Task]:
        program, unit = feed.program, feed.program.chunk_size or 1
        meter.workers, meter.idle[program] = self._workers, meter.idle.get(program, 0)
        sizing = self._sizings.setdefault(program, _Sizing(1, min(2 * self._workers, self._max_tasks)))
        pending: deque[Task] = deque()
        try:
            while True:
                deadline = time.perf_counter() + _TOP_UP_SECONDS
                while not feed.has_ended and len(pending) < sizing.max_pending:
                    # A filter's results are references, which hold spool space until they are yielded.
                    if program.only_filters and pending and spool.is_crowded():
                        break
                    pending.append(feed.next_task(sizing.units * unit, _FILL_SECONDS))
                    self._submit(pending[-1])
                    # A slow source must not hold back what is ready.
                    if pending[0].outcome is not None and time.perf_counter() > deadline:
                        break
                if not pending:
                    return
                started = time.perf_counter()
                while (outcome := pending[0].outcome) is None:
                    self._executor.step()
                meter.idle[program] += time.perf_counter() - started
                task = pending.popleft()
                meter.clock(program).add(task.clock or Clock(program))
                meter.traffic.add(task.traffic or Traffic())
                if outcome.finished:
                    self._adjust(sizing, task, math.ceil(outcome.finished / unit))
                yield task
        finally:
            for task in pending:
                task.cancelled = True

    def tick(self) -> bool:
        return self._executor.tick()

    def offer(self, job: Callable[[], T]) -> Future[T | None] | None:
        return self._executor.offer(job)

    def _submit(self, task: Task) -> None:
        try:
            if task.outcome is None:
                self._executor.submit(task)
        except PipeError as error:
            task.fail(error)

    def _adjust(self, sizing: _Sizing, task: Task, units: int) -> None:
        """Size the next tasks from the time and the bytes that this finished task took."""
        growth = min(_TASK_SECONDS / max(task.seconds, 1e-6), _TASK_BYTES / max(task.size, 1), 4)
        sizing.units = max(1, min(int(units * growth), _TASK_ITEMS))
        size = max(task.size, 1) * sizing.units // units
        sizing.max_pending = max(self._workers, min(self._budget // max(size, 1), self._max_tasks))
