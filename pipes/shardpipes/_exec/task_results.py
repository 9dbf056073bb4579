"""Runs a task in another process, and finishes the task with what that process sends back."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shardpipes._errors import WorkerError
from shardpipes._exec.failures import capture
from shardpipes._model.blocks import Items
from shardpipes._model.item import Form
from shardpipes._plan.program import Program, ProgramKey
from shardpipes._runtime.meter import Clock
from shardpipes._tasks.program_calls import Outcome, run_program
from shardpipes._tasks.tasks import Task
from shardpipes._traffic import Traffic, traffic


class TaskResult(NamedTuple):
    """What a worker sends back for one task: the outcome, and measurements of the work."""

    outcome: Outcome
    """Its values are packed, and each of its errors is a `Failure`."""
    seconds: float
    clock: Clock
    traffic: Traffic


def run_items(
    process: str,
    program: Program,
    key: ProgramKey,
    items: Callable[[], Items],
    pack: Callable[[Any], Any],
    begin: Callable[[int], None],
) -> TaskResult:
    """Unpack a task's items in a worker, and run a program on them. Error messages name it as `process`."""
    started, clock = time.perf_counter(), Clock(program)
    traffic.set(counts := Traffic())
    try:
        outcome = run_program(program, key, items(), clock, pack, begin)
    except Exception as error:
        outcome = Outcome(error=error)
    outcome.skips = [one._replace(error=capture(one.error, process)) for one in outcome.skips]
    outcome.error = None if outcome.error is None else capture(outcome.error, process)
    return TaskResult(outcome, time.perf_counter() - started, clock, counts)


def finish_task(
    task: Task, result: TaskResult, form: Form | None, hold: Callable[[Any], Any], error: WorkerError | None
) -> None:
    """Finish a task with the result that a worker has sent.

    `hold` turns each packed value into the data of an item of this `form`. If `error` is given, it is raised
    after the task's items.
    """
    outcome, task.seconds, task.clock, task.traffic = result
    outcome.values = list(map(hold, outcome.values))
    outcome.skips = [one._replace(error=one.error.rebuild()) for one in outcome.skips]
    outcome.error = error if outcome.error is None else outcome.error.rebuild()
    task.finish(outcome, form)
