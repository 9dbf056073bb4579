"""Running a program on many items, a group at a time, so that small samples go through it as columns."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from time import perf_counter
from typing import Any, TypeAlias

from shardpipes._errors import PipeError
from shardpipes._graph.item_stage import Returns
from shardpipes._model.columns import Values, join_columns, join_rows
from shardpipes._model.item import Item, load, load_all, view
from shardpipes._model.keyed_random import MASK
from shardpipes._plan.program import Program
from shardpipes._stages.runtime.meter import Clock
from shardpipes._stages.runtime.step_calls import CurrentCall, call_on_all, call_step, may_skip
from shardpipes._traffic import traffic

_FIRST_GROUP, _LARGEST_GROUP = 1, 256
_GROUP_SECONDS, _GROUP_BYTES = 0.01, 512 << 10


_group_sizes: weakref.WeakKeyDictionary[Program, int] = weakref.WeakKeyDictionary()
"""How many items of a batch go through each step together, as this process has last measured it."""


Drop: TypeAlias = tuple[int, int, PipeError | None]
"""An item's position, the index of the step that has dropped it, and that step's error if it failed."""


@dataclass
class Outcome:
    """What a program has made of a list of items, which are named by their positions in that list."""

    finished: int = 0
    """How many items are done with. If there is an error, it concerns the next one."""
    kept: list[int] = field(default_factory=list)
    uids: list[int] = field(default_factory=list)
    parts: list[Values] = field(default_factory=list)
    """The values of the kept items, with a part for each group."""
    drops: list[Drop] = field(default_factory=list)
    error: PipeError | None = None


def load_input(program: Program, seed: int, item: Item, clock: Clock) -> Any:
    """The value that a program's first step gets for this item."""
    if program.each is None or clock.each is None:
        return view(item) if program.only_filters else load(item)
    outcome = run_on_members(program.each, seed, item[3], clock.each)
    if outcome.error is not None:
        raise outcome.error
    takes_columns = program.steps and program.steps[0].stage.takes_columns
    started = perf_counter()
    batch = (join_columns(outcome.parts) if takes_columns else None) or join_rows(outcome.parts)
    clock.seconds[bool(takes_columns)] += perf_counter() - started
    return batch


def run_on_members(program: Program, seed: int, items: Sequence[Item], clock: Clock) -> Outcome:
    """Run a program that gives at most one value for each item.

    Quick items go through each step in groups, which saves calls. Slow or large ones go through all steps one
    at a time, and so stay in the CPU's cache. The outcome is the same however they are grouped.
    """
    outcome, size, counts = Outcome(), _group_sizes.get(program, _FIRST_GROUP), traffic.get()
    while outcome.finished < len(items) and outcome.error is None:
        group = list(items[outcome.finished : outcome.finished + max(size, program.list_size)])
        started, read_before = perf_counter(), counts.read
        _Group(program, seed, group, outcome.finished).run(clock, outcome)
        used = max((perf_counter() - started) / _GROUP_SECONDS, (counts.read - read_before) / _GROUP_BYTES)
        room = int(len(group) / max(used, 1e-9))
        _group_sizes[program] = size = max(1, min(room, 2 * size, _LARGEST_GROUP))
    return outcome


class _Group:
    """Some neighbouring items on their way through the steps. Those that a step drops leave the group.

    An error that may not be skipped removes its item and all later ones. The earlier ones go on, and if one
    of them fails too, its error takes the place of the first.
    """

    def __init__(self, program: Program, seed: int, items: list[Item], first_position: int) -> None:
        self._program = program
        self._seed = seed
        self._items = items
        self._positions: Sequence[int] = range(first_position, first_position + len(items))
        self._end = first_position + len(items)
        self._drops: list[Drop] = []
        self._error: PipeError | None = None

    def run(self, clock: Clock, outcome: Outcome) -> None:
        started, count = perf_counter(), len(self._items)
        values = self._load(clock)
        for index in range(len(self._program.steps) + 1):
            if index:
                if clock.unseen_fields:
                    clock.look_for_fields(index - 1, values)
                values, count = self._call(index - 1, values), len(values)
            now = perf_counter()
            clock.calls[index] += count
            clock.seconds[index] += now - started
            started = now
        outcome.kept += self._positions[: len(values)]
        outcome.uids += map(itemgetter(0), self._items[: len(values)])
        outcome.parts.append(values)
        outcome.drops += sorted(drop for drop in self._drops if drop[0] < self._end)
        outcome.finished, outcome.error = self._end, self._error

    def _load(self, clock: Clock) -> Values:
        CurrentCall.call[0], CurrentCall.call[1] = self._seed + self._items[0][0] & MASK, 0
        if self._program.each is None:
            with contextlib.suppress(PipeError):  # loading them one by one shows which is at fault
                return load_all(self._items)
        values = []
        for position, item in zip(self._positions, self._items, strict=True):
            try:
                values.append(load_input(self._program, self._seed, item, clock))
            except PipeError as error:
                self._end, self._error = position, error
                break
        return values

    def _call(self, index: int, values: Values) -> Values:
        step = self._program.steps[index]
        if len(values):
            CurrentCall.call[0], CurrentCall.call[1] = self._seed + self._items[0][0] & MASK, step.salt
        results, unexplained = call_on_all(step, values)
        if results is not None:
            return results
        faults = len(self._drops), self._end
        results = self._call_on_each(index, values)
        if unexplained is not None and faults == (len(self._drops), self._end):
            self._end, self._error = self._positions[0], unexplained
            return []
        return results

    def _call_on_each(self, index: int, values: Values) -> list[Any]:
        step, seed = self._program.steps[index], self._seed
        is_filter = step.stage.returns is Returns.VERDICT
        results, items, positions = [], [], []
        for position, item, value in zip(self._positions, self._items, values, strict=False):
            try:
                result = call_step(step, seed + item[0], item[1], value)
            except PipeError as error:
                if may_skip(step, error):
                    self._drops.append((position, index, error))
                    continue
                self._end, self._error = position, error
                break
            if is_filter and not result:
                self._drops.append((position, index, None))
            else:
                results.append(value if is_filter else result)
                items.append(item)
                positions.append(position)
        self._items, self._positions = items, positions
        return results
