"""Calling the steps of a program on an item. This is the code that a worker spends its time in."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from shardpipes._errors import PipeError, SampleError, Unfetched
from shardpipes._graph.item_stage import Returns
from shardpipes._graph.stage import Drops
from shardpipes._model.columns import join_columns, join_rows, owns_its_arrays
from shardpipes._model.epoch_argument import current_epoch
from shardpipes._model.item import Item, Origin, State, Stream
from shardpipes._model.keyed_random import mix
from shardpipes._plan.program import Program, Step
from shardpipes._stages.runtime.group_calls import load_input, run_on_members
from shardpipes._stages.runtime.meter import Clock
from shardpipes._stages.runtime.step_calls import call_step, may_skip

Attempts: TypeAlias = "list[tuple[int, PipeError | None]]"
"""For each call of a step that may skip: the step's index, and its error if it failed."""

Result: TypeAlias = "tuple[list[Item], Attempts, BaseException | None]"
Results: TypeAlias = "Iterator[tuple[list[Item], Attempts, BaseException | None, State]]"
"""For each input: its outputs, its attempts, the error that follows the outputs, and the state after it."""


class ProgramKey(NamedTuple):
    """All that the results of a program depend on, besides its input."""

    seed: int
    epoch: int


class ChunkSummary(NamedTuple):
    """What has become of the items of a chunk. A position is an item's number within the chunk."""

    finished: int
    """How many items are done with. It is all of them, unless an error has stopped the chunk."""
    kept: list[int]
    """The positions of the items that have given a value."""
    uids: list[int]
    """The uids of those items, which the planner could not read from packed references."""
    drops: list[tuple[int, int, bool]]
    """For each other item: its position, the index of the step that dropped it, and whether that failed."""
    is_stacked: bool
    """Whether the values are `Columns` that have no arrays but stacked ones."""


def run_here(program: Program, key: ProgramKey, source: Stream, clock: Clock) -> Results:
    """Run a program on each item of a stream, in the calling thread."""
    for item, state in source:
        yield *run_program(program, key, item, clock), state


def run_program(program: Program, key: ProgramKey, item: Item, clock: Clock) -> Result:
    """Run a program on one item. An error is returned, to be raised at its place in the stream."""
    outer = current_epoch.set(key.epoch)  # a user's function may itself read a pipe
    try:
        return (_run_on_chunk if program.chunk_size else _run_on_item)(program, key.seed, item, clock)
    finally:
        current_epoch.reset(outer)


def _run_on_item(program: Program, seed: int, item: Item, clock: Clock) -> Result:
    outputs: list[Item] = []
    attempts: Attempts = []
    try:
        started = perf_counter()
        value = load_input(program, seed, item, clock)
        loaded = perf_counter()
        clock.calls[0] += 1
        clock.seconds[0] += loaded - started
        _run_steps(program, 0, seed, item[0], item[1], value, outputs, attempts, clock, loaded)
    except (PipeError, Unfetched) as error:
        return outputs, attempts, error
    return [item] if outputs and program.only_filters else outputs, attempts, None


def _run_on_chunk(program: Program, seed: int, chunk: Item, clock: Clock) -> Result:
    """The two outputs are a `ChunkSummary`, which the planner reads, and the values, which it passes on."""
    uid, origin, _, members = chunk
    outcome = run_on_members(program, seed, members, clock)
    values = join_columns(outcome.parts) if program.stacks_results else None
    is_stacked = values is not None and owns_its_arrays(values)
    drops = [(position, step, error is not None) for position, step, error in outcome.drops]
    drops = drops if Drops.BAD_ITEMS in program.drops else []  # only the error budgets need them
    summary = ChunkSummary(outcome.finished, outcome.kept, outcome.uids, drops, is_stacked)
    outputs: list[Item] = [
        (uid, origin, None, summary),
        (uid, origin, None, values if is_stacked else join_rows(outcome.parts)),
    ]
    return outputs, [(step, error) for _, step, error in outcome.drops if error is not None], outcome.error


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
            if step.stage.on_each:
                if not (value := _call_on_each(index, step, seed + uid, origin, value, attempts)):
                    return
                continue
            result = call_step(step, seed + uid, origin, value)
        except SampleError as error:
            if not may_skip(step, error):
                raise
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


def _call_on_each(
    index: int, step: Step, seed: int, origins: Origin, members: list[Any], attempts: Attempts
) -> list[Any]:
    """Call a step on each member of a list, and return the results for those that it does not skip."""
    results = []
    for number, member in enumerate(members):
        # After an earlier step has skipped a member, only the sample's own key says which one this is.
        origin = origins[number] if len(origins) == len(members) else origins
        try:
            results.append(call_step(step, mix(seed) + number, origin, member))
        except SampleError as error:
            if not may_skip(step, error):
                raise
            attempts.append((index, error))
        else:
            attempts += [(index, None)] * (step.stage.skip is not None)
    return results
