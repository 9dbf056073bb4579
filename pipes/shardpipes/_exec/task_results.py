"""Running a task in another process, and what comes back from there."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from shardpipes._errors import WorkerError
from shardpipes._exec.failures import Failure, capture
from shardpipes._exec.serialisation import dump
from shardpipes._exec.tasks import Task
from shardpipes._model.item import Form, Item, Origin, locate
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
    item_results: list[ItemResult]
    """One for each item, up to the first error."""
    seconds: float
    clock: Clock
    traffic: Traffic


def run_items(
    process: str, program: Program, seed: int, items: Iterable[Item], pack: Callable[[Any], Any]
) -> TaskResult:
    started, item_results, clock = time.perf_counter(), [], Clock(program)
    traffic.set(counts := Traffic())

    def results() -> Iterator[tuple[Item, Result]]:
        for item in items:
            yield item, (result := run_program(program, seed, item, clock))
            if result[2] is not None:  # the item has failed
                return

    try:
        # Packing between slow items takes several times as long, since its code has left the CPU's cache.
        for item, result in list(results()) if program.feeds_a_batch else results():
            item_results.append(_pack_result(process, program, item, result, pack))
            if item_results[-1].failure is not None:
                break
    except Exception as error:
        item_results.append(ItemResult([], [], capture(error, process)))
    return TaskResult(item_results, time.perf_counter() - started, clock, counts)


def finish_task(
    task: Task, result: TaskResult, form: Form | None, hold: Callable[[Any], Any], error: WorkerError | None
) -> None:
    """Finish the task. `hold` turns a packed value into data of this `form`, and `final_error` follows the
    items.
    """
    task.seconds, task.clock, task.traffic = result.seconds, result.clock, result.traffic
    task.item_results = []
    for item, (sent, attempts, failure) in zip(task.items, result.item_results, strict=False):
        outputs = [item if packed is None else (uid, item[1], form, hold(packed)) for uid, packed in sent]
        tried: list[Any] = [(step, skipped and skipped.rebuild()) for step, skipped in attempts]
        task.item_results.append((outputs, tried, None if failure is None else failure.rebuild()))
    if error is not None:
        task.item_results.append(([], [], error))
    task.items = []  # their bytes may leave the spool


def _pack_result(
    process: str, program: Program, item: Item, result: Result, pack: Callable[[Any], Any]
) -> ItemResult:
    outputs, attempts, error = result
    sent = []
    try:
        for uid, _, _, value in outputs:
            sent.append((uid, None if program.only_filters else pack(value)))
    except WorkerError as pack_error:
        error = locate(pack_error, program.label, _unpicklable_member(item[1], value))
    tried = [(step, None if failure is None else capture(failure, process)) for step, failure in attempts]
    return ItemResult(sent, tried, None if error is None else capture(error, process))


def _unpicklable_member(origin: Origin, value: Any) -> Origin:
    """The member of a batch that cannot be pickled."""
    if isinstance(origin, list) and isinstance(value, list) and len(origin) == len(value):
        for member_origin, member in zip(origin, value, strict=True):
            try:
                dump(member)
            except WorkerError:
                return member_origin
    return origin
