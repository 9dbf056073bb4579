"""Running a task in another process, and what comes back from there."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from shardpipes._errors import WorkerError
from shardpipes._exec.failures import Failure, capture
from shardpipes._exec.serialisation import dump
from shardpipes._exec.tasks import Task
from shardpipes._model.item import Deferred, Item, Origin, locate
from shardpipes._plan.program import Program
from shardpipes._stages.runtime.meter import Clock
from shardpipes._stages.runtime.program_calls import Result, run_program
from shardpipes._traffic import Traffic, traffic


class ItemResult(NamedTuple):
    outputs: list[tuple[int, Any]]
    """Each one's uid and packed value, which is `None` for the input itself."""
    attempts: list[tuple[int, Failure | None]]
    failure: Failure | None


class TaskResult(NamedTuple):
    outcomes: list[ItemResult]
    """One for each item, up to the first error."""
    seconds: float
    clock: Clock
    traffic: Traffic


def work(
    name: str, program: Program, key: int, items: Iterable[Item], pack: Callable[[Any], Any]
) -> TaskResult:
    started, outcomes, clock = time.perf_counter(), [], Clock(program)
    traffic.set(counts := Traffic())
    try:
        results = _results(program, key, items, clock)
        # Packing between slow items takes several times as long, since its code has left the CPU's cache.
        for item, result in list(results) if program.feeds_a_batch else results:
            outcomes.append(_outcome(name, program, item, result, pack))
            if outcomes[-1].failure is not None:
                break
    except Exception as error:
        outcomes.append(ItemResult([], [], capture(error, name)))
    return TaskResult(outcomes, time.perf_counter() - started, clock, counts)


def settle(
    task: Task,
    answer: TaskResult,
    form: type[Deferred] | None,
    hold: Callable[[Any], Any],
    last: WorkerError | None,
) -> None:
    """Finish the task. `hold` turns a packed value into data of this `form`, and `last` follows the items."""
    task.seconds, task.clock, task.traffic, task.outcomes = answer.seconds, answer.clock, answer.traffic, []
    for item, (sent, attempts, failure) in zip(task.items, answer.outcomes, strict=False):
        outputs = [item if packed is None else (uid, item[1], form, hold(packed)) for uid, packed in sent]
        tried: list[Any] = [(step, skipped and skipped.rebuild()) for step, skipped in attempts]
        task.outcomes.append((outputs, tried, None if failure is None else failure.rebuild()))
    if last is not None:
        task.outcomes.append(([], [], last))
    task.items = []  # their bytes may leave the spool


def _results(
    program: Program, key: int, items: Iterable[Item], clock: Clock
) -> Iterator[tuple[Item, Result]]:
    for item in items:
        yield item, (result := run_program(program, key, item, clock))
        if result[2] is not None:
            return


def _outcome(
    name: str, program: Program, item: Item, result: Result, pack: Callable[[Any], Any]
) -> ItemResult:
    outputs, attempts, error = result
    sent = []
    try:
        for uid, _, _, value in outputs:
            sent.append((uid, None if program.only_filters else pack(value)))
    except WorkerError as refusal:
        error = locate(refusal, program.label, _culprit(item[1], value))
    tried = [(step, None if failure is None else capture(failure, name)) for step, failure in attempts]
    return ItemResult(sent, tried, None if error is None else capture(error, name))


def _culprit(origin: Origin, value: Any) -> Origin:
    """The member of a batch that cannot be pickled."""
    if isinstance(origin, list) and isinstance(value, list) and len(origin) == len(value):
        for place, member in zip(origin, value, strict=True):
            try:
                dump(member)
            except WorkerError:
                return place
    return origin
