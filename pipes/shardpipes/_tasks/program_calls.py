"""Running a program on some items. This is the code that a worker spends its time in.

The items go through the steps in groups. A step gives new values, and with each of them its *parent*, which
is the position of the item that it stems from. So a filter, a skip and a `flatmap` only change the parents.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from time import perf_counter
from typing import Any, NamedTuple

import msgspec

from shardpipes._errors import PipeError, Unfetched
from shardpipes._model.blocks import Items
from shardpipes._model.columns import Columns, Values, join_columns, join_rows, owns_its_arrays
from shardpipes._model.epoch_argument import current_epoch
from shardpipes._model.item import Item, load, load_all, locate, view, view_all
from shardpipes._model.keyed_random import MASK, mix
from shardpipes._model.lists import load_for_collating
from shardpipes._model.pure_functions import is_pure
from shardpipes._model.reference_table import uids_of
from shardpipes._plan.program import Program, ProgramKey, Step
from shardpipes._runtime.meter import Clock
from shardpipes._tasks.step_calls import CurrentCall, call_on_all, call_step, failure_of, may_skip
from shardpipes._traffic import traffic

_FIRST_GROUP, _LARGEST_GROUP = 1, 256
_GROUP_SECONDS, _GROUP_BYTES = 0.01, 1 << 20

_group_sizes: weakref.WeakKeyDictionary[Program, int] = weakref.WeakKeyDictionary()


class Skipped(NamedTuple):
    """A call that has failed, and whose value is left out."""

    parent: int
    step: int
    earlier_tries: int
    error: Any


class Outcome(msgspec.Struct):
    """What a program has made of some items."""

    finished: int = 0
    """How many items are done with. An error concerns the next one, which may have given some outputs."""
    parents: list[int] = []
    uids: list[int] = []
    values: list[Any] = []
    """The value of each output, or that of each chunk. A program of filters alone gives none."""
    chunks: list[tuple[int, bool, list[int] | None]] = []
    """For each chunk, its number of outputs, whether they are stacked, and any documents' lengths."""
    tries: dict[int, list[int]] = {}
    """For the index of each step that may skip, the parent of each of its calls."""
    skips: list[Skipped] = []
    error: Any = None


def group_size(program: Program) -> int:
    """Return how many items should go through each step together, as this process has last measured it.

    Quick items go in groups, which saves calls. Slow or large ones go through all steps one at a time, and so
    stay in the CPU's cache. The outcome is the same however they are grouped.
    """
    return max(_group_sizes.get(program, _FIRST_GROUP), program.list_size)


def run_program(
    program: Program,
    key: ProgramKey,
    items: Items,
    clock: Clock,
    pack: Callable[[Any], Any] | None = None,
    begin: Callable[[int], None] | None = None,
) -> Outcome:
    """An error is part of the outcome, to be raised at its place in the stream.

    `pack` is applied to each value before the next is made. `begin` is told the position of each group.
    """
    outcome, outer_epoch = Outcome(), current_epoch.set(key.epoch)  # a user's function may itself read a pipe
    try:
        count = len(items)
        while outcome.finished < count and outcome.error is None:
            stop = min(outcome.finished + (program.chunk_size or count), count)
            groups = _groups(program, key.seed, items, stop, clock, outcome, begin, program.in_groups)
            (_add_chunk if program.chunk_size else _add_each)(program, items, groups, outcome, pack)
    finally:
        current_epoch.reset(outer_epoch)
    return outcome


def _add_each(
    program: Program,
    items: Items,
    groups: Iterable[Values],
    outcome: Outcome,
    pack: Callable[[Any], Any] | None,
) -> None:
    # Where it is allowed, all items run before any is packed. Packing between slow items takes several times
    # as long, since its code has left the CPU's cache.
    for values in list(groups) if program.feeds_a_batch else groups:
        for value in () if program.only_filters else values:
            try:
                outcome.values.append(value if pack is None else pack(value))
            except PipeError as error:
                return _stop_at_output(program, items, len(outcome.values), value, error, outcome, pack)


def _add_chunk(
    program: Program,
    items: Items,
    groups: Iterable[Values],
    outcome: Outcome,
    pack: Callable[[Any], Any] | None,
) -> None:
    groups = list(groups)
    stacked = join_columns(groups) if program.stacks_results else None
    is_stacked = stacked is not None and owns_its_arrays(stacked)
    values = stacked if stacked is not None and is_stacked else join_rows(groups)
    documents = program.joins_documents and program.joins_documents(values)
    try:
        outcome.values.append(documents or values if pack is None else pack(documents or values))
        outcome.chunks.append((len(values), is_stacked, documents.lengths if documents else None))
    except PipeError as error:
        first = len(outcome.parents) - len(values)
        count = _first_that_fails(pack, values) or 0
        if count:
            _add_chunk(program, items, [values[:count]], outcome, pack)
        _stop_at_output(program, items, first + count, None, error, outcome, pack)


def _stop_at_output(
    program: Program, items: Items, number: int, value: Any, error: PipeError, outcome: Outcome, pack: Any
) -> None:
    """End the outcome at an output that cannot be packed. If that is a batch, blame one of its members."""
    outcome.finished = outcome.parents[number]
    del outcome.parents[number:], outcome.uids[number:]
    origin = items[outcome.finished][1]
    is_a_batch = type(origin) is not tuple and isinstance(value, list) and len(origin) == len(value)
    member = _first_that_fails(pack, value) if is_a_batch else None
    outcome.error = locate(error, program.label, origin if member is None else origin[member])


def _first_that_fails(pack: Any, values: Values) -> int | None:
    for at, value in enumerate(values):
        try:
            pack(value)
        except PipeError:
            return at
    return None


def _groups(
    program: Program,
    seed: int,
    items: Items,
    stop: int,
    clock: Clock,
    outcome: Outcome,
    begin: Callable[[int], None] | None = None,
    in_groups: bool = True,
) -> Iterator[Values]:
    """Run the items up to `stop`, and give the values of each group. All else goes into `outcome`."""
    while (start := outcome.finished) < stop and outcome.error is None:
        if begin is not None:
            begin(start)
        if not in_groups:
            yield _Group(program, seed, [items[start]], outcome).run(clock)
            continue
        size, counts = group_size(program), traffic.get()
        started, read_before = perf_counter(), counts.read
        values = _Group(program, seed, items[start : min(start + size, stop)], outcome).run(clock)
        used = max((perf_counter() - started) / _GROUP_SECONDS, (counts.read - read_before) / _GROUP_BYTES)
        room = int(min(size, stop - start) / max(used, 1e-9))
        _group_sizes[program] = max(1, min(room, 2 * size, _LARGEST_GROUP))
        yield values


class _Group:
    """Some neighbouring items on their way through the steps.

    An error that may not be skipped removes its value and all later ones. The earlier ones go on, and if one
    of them fails too, its error takes the place of the first.
    """

    __slots__ = "_first", "_items", "_outcome", "_parents", "_program", "_seed", "_uids"

    def __init__(self, program: Program, seed: int, items: Items, outcome: Outcome) -> None:
        self._program, self._seed, self._items, self._outcome = program, seed, items, outcome
        self._first, self._uids = outcome.finished, uids_of(items)
        outcome.finished += len(self._uids)
        self._parents: Sequence[int] = range(self._first, outcome.finished)

    def run(self, clock: Clock) -> Values:
        started, calls, seconds = perf_counter(), clock.calls, clock.seconds
        calls[0] += len(self._uids)
        values = self._load(clock)
        seconds[0] += (now := perf_counter()) - started
        for index, step in enumerate(self._program.steps):
            if not self._uids:
                return []
            if clock.unseen_fields:
                clock.look_for_fields(index, values)
            calls[index + 1] += len(self._uids)
            tries = self._outcome.tries.setdefault(index, []) if step.stage.skip else []
            call = self._call_on_all if step.stage.on_all and len(self._uids) > 1 else self._call_on_each
            values, started = call(index, step, values, tries), now
            seconds[index + 1] += (now := perf_counter()) - started
        self._outcome.parents += self._parents
        self._outcome.uids += self._uids
        return values

    def _stop_at(self, row: int, error: BaseException) -> None:
        self._outcome.finished, self._outcome.error = self._parents[row], error
        self._parents, self._uids = self._parents[:row], self._uids[:row]

    def _load(self, clock: Clock) -> Values:
        program, items, values = self._program, self._items, []
        if program.each is None and len(self._uids) > 1:
            CurrentCall.call[0], CurrentCall.call[1] = self._seed + self._uids[0] & MASK, 0
            with suppress(PipeError, Unfetched):  # loading them one by one shows which is at fault
                return view_all(items) if program.only_filters else load_all(items)
        for item in items:
            CurrentCall.call[0], CurrentCall.call[1] = self._seed + item[0] & MASK, 0
            try:
                values.append(self._value_of(item, clock))
            except (PipeError, Unfetched) as error:
                self._stop_at(len(values), error)
                break
        return values

    def _value_of(self, item: Item, clock: Clock) -> Any:
        if (program := self._program).each is None or clock.each is None:
            if program.steps and program.steps[0].stage.takes_columns:
                return load_for_collating(item)
            return view(item) if program.only_filters else load(item)
        outcome = Outcome()
        groups = list(_groups(program.each, self._seed, item[3], len(item[3]), clock.each, outcome))
        if outcome.error is not None:
            raise outcome.error
        takes_columns, started = bool(program.steps) and program.steps[0].stage.takes_columns, perf_counter()
        batch = (join_columns(groups) if takes_columns else None) or join_rows(groups)
        clock.seconds[takes_columns] += perf_counter() - started
        return batch

    def _call_on_all(self, index: int, step: Step, values: Values, tries: list[int]) -> Values:
        outcome = self._outcome
        CurrentCall.call[0], CurrentCall.call[1] = self._seed + self._uids[0] & MASK, step.salt
        results, unexplained = call_on_all(step, values)
        if results is not None:
            tries += self._parents
            return results
        faults, first = (len(outcome.skips), outcome.finished), self._parents[0]
        results = self._call_on_each(index, step, values, tries)
        if unexplained is not None and faults == (len(outcome.skips), outcome.finished):
            outcome.finished, outcome.error, self._parents, self._uids = first, unexplained, [], []
            return []
        return results

    def _call_on_each(self, index: int, step: Step, values: Values, tries: list[int]) -> Values:
        stage, seed, uids = step.stage, self._seed, self._uids
        results: list[Any] = []
        failed: set[int] = set()
        is_filter, seeds_globals = stage.only_filters, stage.seeded
        # A pure filter cannot have changed the samples, which may therefore stay in their columns.
        if (
            stage.functions
            and (seeds_globals or is_filter)
            and all(is_pure(fn, values) for fn in stage.functions)
        ):
            seeds_globals = False
        elif is_filter:
            values = list(values)
        for row, value in enumerate(values):
            try:
                if stage.on_each:
                    results.append(self._call_on_members(index, row, value, tries))
                else:
                    results.append(call_step(step, seed + uids[row], value, seeds_globals))
            except (Exception, Unfetched) as error:
                parent = self._parents[row]
                if not isinstance(error, Unfetched):
                    error = failure_of(step, error, self._items[parent - self._first][1], value)
                if stage.on_each or not may_skip(step, error):
                    self._stop_at(row, error)
                    break
                self._outcome.skips.append(Skipped(parent, index, len(tries) + row, error))
                results.append(False)
                failed.add(row)
        tries += () if stage.on_each else self._parents
        if is_filter:
            return self._kept(values, results)
        if stage.on_each:
            return self._kept(results, list(map(bool, results)))
        if stage.fans_out:
            return self._children(results)
        return self._kept(results, [row not in failed for row in range(len(results))]) if failed else results

    def _call_on_members(self, index: int, row: int, members: list[Any], tries: list[int]) -> list[Any]:
        """Call a step on each member of a list, and return the results for those that it does not skip."""
        step, parent, results = self._program.steps[index], self._parents[row], []
        seed, origins = mix(self._seed + self._uids[row]), self._items[parent - self._first][1]
        for number, member in enumerate(members):
            try:
                results.append(call_step(step, seed + number, member, step.stage.seeded))
            except Exception as error:
                # After an earlier step has skipped a member, only the sample's own key says which this is.
                failure = failure_of(
                    step, error, origins[number] if len(origins) == len(members) else origins, member
                )
                if not may_skip(step, failure):
                    raise failure from failure.__cause__
                self._outcome.skips.append(Skipped(parent, index, len(tries), failure))
            tries.append(parent)
        return results

    def _kept(self, values: Values, is_kept: list[bool]) -> Values:
        if len(is_kept) == len(values) and all(is_kept):
            return values
        self._parents, self._uids = (
            list(compress(self._parents, is_kept)),
            list(compress(self._uids, is_kept)),
        )
        return values.where(is_kept) if isinstance(values, Columns) else list(compress(values, is_kept))

    def _children(self, results: list[Any]) -> list[Any]:
        lists = [
            (parent, mix(uid), one or ())
            for parent, uid, one in zip(self._parents, self._uids, results, strict=True)
        ]
        self._parents = [parent for parent, _, children in lists for _ in children]
        self._uids = [first + number for _, first, children in lists for number in range(len(children))]
        return [child for _, _, children in lists for child in children]
