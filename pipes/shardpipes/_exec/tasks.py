"""Cutting a stream into tasks and putting their results back in order, for any kind of worker."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from shardpipes._errors import PipeError
from shardpipes._io.disk import spool
from shardpipes._model.item import Item, State, Stream, locate
from shardpipes._plan.program import Program
from shardpipes._stages.runtime.meter import Clock, Meter
from shardpipes._stages.runtime.program_calls import Result, Results
from shardpipes._traffic import Traffic

_TASK_SECONDS = 0.05
"""How much work makes a task worth its cost."""
_FILL_SECONDS = 0.01
_TASK_BYTES = 4 << 20
_TASK_ITEMS = 1024
_TOP_UP_SECONDS = 0.002


@dataclass(eq=False)
class Task:
    program: Program
    seed: int
    items: list[Item] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    cancelled: bool = False
    item_results: list[Result] | None = None
    """Once it is done, one for each item up to the first error."""
    seconds: float = 0
    size: int = 0
    clock: Clock | None = None
    traffic: Traffic | None = None
    """Of a worker in another process."""

    def fail(self, error: PipeError) -> None:
        self.item_results = [([], [], locate(error, self.program.label, self.items[0][1]))]


class Executor(Protocol):
    def submit(self, task: Task) -> None: ...

    def step(self) -> None:
        """Wait until something has happened, such as a task being done."""

    def tick(self) -> bool:
        """Handle what has happened, without waiting. False if no task is under way."""


@dataclass
class _Sizing:
    """How many items a task of one program should have, and how many tasks may be under way."""

    items: int
    max_pending: int


class OrderedPool:
    """Sizes follow measurements. That is safe, because neither items nor states depend on them."""

    def __init__(self, executor: Executor, workers: int, tasks_per_worker: int, budget: int) -> None:
        self._executor = executor
        self._workers = workers
        self._max_tasks = workers * tasks_per_worker
        self._budget = budget
        self._sizings: dict[Program, _Sizing] = {}

    def results(self, program: Program, seed: int, source: Stream, meter: Meter) -> Results:
        meter.workers, meter.idle[program] = self._workers, meter.idle.get(program, 0)
        sizing = self._sizings.setdefault(program, _Sizing(1, min(2 * self._workers, self._max_tasks)))
        pending: deque[Task] = deque()
        has_more, error = True, None
        try:
            while True:
                deadline = time.perf_counter() + _TOP_UP_SECONDS
                while has_more and len(pending) < sizing.max_pending:
                    # A filter's results are references, which keep their segments until they are given.
                    if program.only_filters and pending and spool.is_crowded():
                        break
                    task = Task(program, seed)
                    try:
                        has_more = _fill(task, source, sizing.items)
                    except PipeError as upstream:
                        has_more, error = False, upstream
                    if task.states:
                        self._submit(task)
                        pending.append(task)
                    # A slow source must not hold back what is ready.
                    if pending and pending[0].item_results is not None and time.perf_counter() > deadline:
                        break
                if not pending:
                    break
                started = time.perf_counter()
                while pending[0].item_results is None:
                    self._executor.step()
                meter.idle[program] += time.perf_counter() - started
                task = pending.popleft()
                meter.clock(program).add(task.clock or Clock(program))
                meter.traffic.add(task.traffic or Traffic())
                self._adjust(sizing, task)
                for result, state in zip(task.item_results or (), task.states, strict=False):
                    yield *result, state
        finally:
            for task in pending:
                task.cancelled = True
        if error is not None:
            raise error

    def tick(self) -> bool:
        return self._executor.tick()

    def _submit(self, task: Task) -> None:
        try:
            self._executor.submit(task)
        except PipeError as error:
            task.fail(error)

    def _adjust(self, sizing: _Sizing, task: Task) -> None:
        growth = min(_TASK_SECONDS / max(task.seconds, 1e-6), _TASK_BYTES / max(task.size, 1), 4)
        sizing.items = max(1, min(int(len(task.states) * growth), _TASK_ITEMS))
        size = max(task.size, 1) * sizing.items // len(task.states)
        sizing.max_pending = max(self._workers, min(self._budget // max(size, 1), self._max_tasks))


def _fill(task: Task, source: Stream, count: int) -> bool:
    """Fill the task. False if the source has ended."""
    deadline = time.perf_counter() + _FILL_SECONDS
    for item, state in source:
        task.items.append(item)
        task.states.append(state)
        if len(task.items) >= count or time.perf_counter() > deadline:
            return True
    return False
