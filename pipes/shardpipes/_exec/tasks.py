"""Cuts a stream into tasks and puts their results back in order, for any kind of worker."""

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
from shardpipes._stages.runtime.program_calls import ProgramKey, Result, Results
from shardpipes._traffic import Traffic

_TASK_SECONDS = 0.05
"""A task should hold about this much work, which makes the cost of sending it worthwhile."""
_FILL_SECONDS = 0.01
"""After this long a task is submitted with the items that it has, even if it could take more."""
_TASK_BYTES = 4 << 20
_TASK_ITEMS = 1024
_TASK_CHUNK_ITEMS = 2048
"""The most items in all the chunks of a task, since the planner keeps a state for each of them."""
_TOP_UP_SECONDS = 0.002
"""After this long spent submitting new tasks, a finished task is yielded before any more are."""


@dataclass(eq=False)
class Task:
    """Consecutive items of a stream, on which one worker runs one program."""

    program: Program
    key: ProgramKey
    items: list[Item] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    """For each item, the state of the stream after it."""
    cancelled: bool = False
    item_results: list[Result] | None = None
    """This is `None` until the task is done, and then has a result for each item up to the first error."""
    seconds: float = 0
    size: int = 0
    """The number of bytes that the executor has counted for the task, by which prefetching is limited."""
    clock: Clock | None = None
    traffic: Traffic | None = None
    """The worker's traffic, if the worker is in another process."""

    def fail(self, error: PipeError) -> None:
        """Finish the task with an error that is blamed on its first item."""
        self.item_results = [([], [], locate(error, self.program.label, self.items[0][1]))]


class Executor(Protocol):
    """Something that runs tasks, in any order, and sets the `item_results` of each when it is done."""

    def submit(self, task: Task) -> None: ...

    def step(self) -> None:
        """Wait until something has happened, such as a task being done."""

    def tick(self) -> bool:
        """Handle what has happened, without waiting. Return whether any task is still under way."""


@dataclass
class _Sizing:
    """How many items a task of one program should have, and how many tasks may be under way."""

    items: int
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

    def results(self, program: Program, key: ProgramKey, source: Stream, meter: Meter) -> Results:
        meter.workers, meter.idle[program] = self._workers, meter.idle.get(program, 0)
        sizing = self._sizings.setdefault(program, _Sizing(1, min(2 * self._workers, self._max_tasks)))
        pending: deque[Task] = deque()
        has_more, error = True, None
        try:
            while True:
                deadline = time.perf_counter() + _TOP_UP_SECONDS
                while has_more and len(pending) < sizing.max_pending:
                    # A filter's results are references, which hold spool space until they are yielded.
                    if program.only_filters and pending and spool.is_crowded():
                        break
                    task = Task(program, key)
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
        """Size the next tasks from the time and the bytes that this finished task took."""
        chunk_size = task.program.chunk_size
        most_items = _TASK_CHUNK_ITEMS // chunk_size if chunk_size else _TASK_ITEMS
        growth = min(_TASK_SECONDS / max(task.seconds, 1e-6), _TASK_BYTES / max(task.size, 1), 4)
        sizing.items = max(1, min(int(len(task.states) * growth), most_items))
        size = max(task.size, 1) * sizing.items // len(task.states)
        sizing.max_pending = max(self._workers, min(self._budget // max(size, 1), self._max_tasks))


def _fill(task: Task, source: Stream, count: int) -> bool:
    """Move up to `count` items from the source into the task. Return false if the source has ended."""
    deadline = time.perf_counter() + _FILL_SECONDS
    for item, state in source:
        task.items.append(item)
        task.states.append(state)
        if len(task.items) >= count or time.perf_counter() > deadline:
            return True
    return False
