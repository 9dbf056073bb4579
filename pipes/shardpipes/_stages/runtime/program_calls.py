"""Calling the steps of a program on an item. This is the code that a worker spends its time in."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from shardpipes._errors import PipeError, SampleError, ShardError, Unfetched, summary
from shardpipes._graph.item_stage import BatchItemError, Returns
from shardpipes._model.global_generators import seed_globals
from shardpipes._model.item import Item, Origin, State, Stream, load, load_all, locate, view
from shardpipes._model.keyed_random import MASK, mix
from shardpipes._plan.program import Program, Step
from shardpipes._stages.runtime.meter import Clock

_GROUP_SECONDS = 0.01
_FIRST_GROUP, _LARGEST_GROUP = 1, 256
_group_sizes: weakref.WeakKeyDictionary[Program, int] = weakref.WeakKeyDictionary()
"""How many items of a batch go through each step together, as this process has last measured it."""


class CurrentCall:
    """What this process is working on, so that a planner can name the sample if its worker dies."""

    call = memoryview(bytearray(16)).cast("Q")
    """The item's seed, and its step's salt or 0 while it loads. Workers keep it in shared memory."""


class FastPathError(PipeError):
    """A stage's `on_all` has raised where its `fn` does not."""


Attempts: TypeAlias = "list[tuple[int, PipeError | None]]"
"""For each call of a step that may skip: the step's index, and its error if it failed."""

Result: TypeAlias = "tuple[list[Item], Attempts, BaseException | None]"
Results: TypeAlias = "Iterator[tuple[list[Item], Attempts, BaseException | None, State]]"
"""For each input: its outputs, its attempts, the error that follows the outputs, and the state after it."""


def run_here(program: Program, seed: int, source: Stream, clock: Clock) -> Results:
    """Run a program on each item of a stream, in the calling thread."""
    for item, state in source:
        yield *run_program(program, seed, item, clock), state


def run_program(program: Program, seed: int, item: Item, clock: Clock) -> Result:
    """Run a program on one item. An error is returned, to be raised at its place in the stream."""
    outputs: list[Item] = []
    attempts: Attempts = []
    try:
        started = perf_counter()
        value = _load_input(program, seed, item, clock)
        loaded = perf_counter()
        clock.calls[0] += 1
        clock.seconds[0] += loaded - started
        _run_steps(program, 0, seed, item[0], item[1], value, outputs, attempts, clock, loaded)
    except (PipeError, Unfetched) as error:
        return outputs, attempts, error
    return [item] if outputs and program.only_filters else outputs, attempts, None


def _load_input(program: Program, seed: int, item: Item, clock: Clock) -> Any:
    if program.each is not None and clock.each is not None:
        return _run_on_members(program.each, seed, item[3], clock.each)
    return view(item) if program.only_filters else load(item)


def _run_on_members(program: Program, seed: int, items: list[Item], clock: Clock) -> list[Any]:
    """Run a program that drops nothing on all the members of a batch.

    Quick items go through each step in groups, which saves calls. Slow ones go through all steps one at a
    time, and so stay in the CPU's cache.
    """
    values: list[Any] = []
    size = _group_sizes.get(program, _FIRST_GROUP)
    while group := items[len(values) : len(values) + size]:
        started = perf_counter()
        try:
            values += _run_on_group(program, seed, group, clock)
        except PipeError:
            # Run the items again one by one, so that which error comes does not depend on timing.
            for item in group if len(group) > 1 else ():
                _run_on_group(program, seed, [item], clock)
            raise
        room = int(len(group) * _GROUP_SECONDS / max(perf_counter() - started, 1e-9))
        _group_sizes[program] = size = max(1, min(room, 2 * size, _LARGEST_GROUP))
    return values


def _run_on_group(program: Program, seed: int, items: list[Item], clock: Clock) -> list[Any]:
    started = perf_counter()
    CurrentCall.call[0], CurrentCall.call[1] = seed + items[0][0] & MASK, 0
    if program.each is None:
        values = load_all(items)
    else:
        values = [_load_input(program, seed, item, clock) for item in items]
    for index, step in enumerate((None, *program.steps)):
        if step is not None:
            if clock.unseen_fields:
                clock.look_for_fields(index - 1, values)
            values = _call_on_all(step, seed, items, values)
        now = perf_counter()
        clock.calls[index] += len(items)
        clock.seconds[index] += now - started
        started = now
    return values


def _run_steps(
    program: Program,
    start: int,
    seed: int,
    uid: int,
    origin: Origin,
    value: Any,
    outputs: list[Item],
    attempts: Attempts,
    clock: Clock,
    since: float,
) -> None:
    """Take one value through the steps from `start` on, and add what comes of it to `outputs`."""
    for index in range(start, len(program.steps)):
        step = program.steps[index]
        if clock.unseen_fields:
            clock.look_for_fields(index, [value])
        try:
            result = _call(step, seed + uid, origin, value)
        except SampleError as error:
            if step.stage.skip is None or isinstance(error.__cause__, MemoryError | ImportError):
                raise  # the machine's faults are no reason to drop a sample
            attempts.append((index, error))
            return
        finally:
            now = perf_counter()
            clock.calls[index + 1] += 1
            clock.seconds[index + 1] += now - since
            since = now
        if step.stage.skip is not None:
            attempts.append((index, None))
        if step.stage.returns is Returns.ITEM:
            value = result
        elif step.stage.returns is Returns.ITEMS:
            for child_uid, child in enumerate(result, mix(uid)):
                _run_steps(
                    program,
                    index + 1,
                    seed,
                    child_uid,
                    origin,
                    child,
                    outputs,
                    attempts,
                    clock,
                    perf_counter(),
                )
            return
        elif not result:
            return
    outputs.append((uid, origin, None, value))


def _call(step: Step, seed: int, origin: Origin, value: Any) -> Any:
    """Call a step's function with its random generators seeded. An error names the stage and the sample."""
    stage = step.stage
    CurrentCall.call[0], CurrentCall.call[1] = seed & MASK, step.salt
    try:
        if stage.seeded:
            seed_globals(mix(seed + step.salt))
        if stage.takes_rng:
            result = stage.fn(value, rng=np.random.default_rng(mix(seed + step.salt)))
        elif stage.takes_seed:
            result = stage.fn(value, mix(seed + step.salt))
        else:
            result = stage.fn(value)
        if stage.returns is Returns.ITEM:
            return result
        return bool(result) if stage.returns is Returns.VERDICT else list(result)
    except BatchItemError as error:
        known = isinstance(origin, list) and len(origin) == len(value)
        blamed = origin[error.index] if known else origin
        raise locate(SampleError(error.args[0], field=error.field), step.label, blamed) from None
    except (SampleError, ShardError) as error:
        locate(error, step.label, origin, value)
        raise
    except Exception as error:
        raise locate(SampleError(summary(error)), step.label, origin, value) from error


def _call_on_all(step: Step, seed: int, items: list[Item], values: list[Any]) -> list[Any]:
    """Call a step on many values, through its fast path if it has one that can handle them."""
    fast_path_error = None
    if step.stage.on_all is not None and len(values) > 1:
        try:
            if (results := step.stage.on_all(values)) is not None:
                return results
        except (MemoryError, RecursionError):
            pass  # one value at a time may fit
        except Exception as error:
            fast_path_error = error
    # If a value is bad, this raises the error that names it.
    results = [_call(step, seed + item[0], item[1], value) for item, value in zip(items, values, strict=True)]
    if fast_path_error is not None:
        raise FastPathError(
            f"its fast path failed on items that are in order ({summary(fast_path_error)}). That is a "
            'bug in shardpipes: please report it. With on_error="skip" the stage takes its plain path.',
            stage=step.label,
        ) from fast_path_error
    return results
