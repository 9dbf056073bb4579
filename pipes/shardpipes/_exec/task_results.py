"""Runs a task in another process, and turns what that process sends back into the task's results."""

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
from shardpipes._stages.runtime.program_calls import ProgramKey, Result, run_program
from shardpipes._traffic import Traffic, traffic


class ItemResult(NamedTuple):
    """What a program made of one item, in a form that can be sent to another process."""

    outputs: list[tuple[int, Any]]
    """The uid and the packed value of each output. The value is `None` if it is the input itself."""
    attempts: list[tuple[int, Failure | None]]
    """Each call of a step that may skip items: the step's index, and its failure if it failed."""
    failure: Failure | None
    """The error that ends the stream after these outputs, if there is one."""


class TaskResult(NamedTuple):
    """What a worker sends back for one task: the results, and measurements of the work."""

    item_results: list[ItemResult]
    """There is one result for each item, up to and including the first that failed."""
    seconds: float
    clock: Clock
    traffic: Traffic


def run_items(
    process: str, program: Program, key: ProgramKey, items: Iterable[Item], pack: Callable[[Any], Any]
) -> TaskResult:
    """Run a program on a task's items in a worker, and serialise each output with `pack`.

    `process` is how error messages name the worker.
    """
    started, item_results, clock = time.perf_counter(), [], Clock(program)
    traffic.set(counts := Traffic())

    def results() -> Iterator[tuple[Item, Result]]:
        for item in items:
            yield item, (result := run_program(program, key, item, clock))
            if result[2] is not None:  # the item has failed
                return

    try:
        # Where it is allowed, all items run before any is packed. Packing between slow items takes several
        # times as long, since its code has left the CPU's cache.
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
    """Fill in a task from the result that a worker has sent.

    `hold` turns each packed value into the data of an item of this `form`. If `error` is given, it is raised
    after the task's items.
    """
    task.seconds, task.clock, task.traffic = result.seconds, result.clock, result.traffic
    task.item_results = []
    for item, (sent, attempts, failure) in zip(task.items, result.item_results, strict=False):
        outputs = [item if packed is None else (uid, item[1], form, hold(packed)) for uid, packed in sent]
        tried: list[Any] = [(step, skipped and skipped.rebuild()) for step, skipped in attempts]
        task.item_results.append((outputs, tried, None if failure is None else failure.rebuild()))
    if error is not None:
        task.item_results.append(([], [], error))
    task.items = []  # this lets the spool drop the items' bytes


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
    """Return the origin of the batch member that cannot be pickled, or else `origin` itself."""
    if isinstance(origin, list) and isinstance(value, list) and len(origin) == len(value):
        for member_origin, member in zip(origin, value, strict=True):
            try:
                dump(member)
            except WorkerError:
                return member_origin
    return origin
