"""Dealing the items of a run's lanes to its ranks.

A lane is the stream that one rank would have if there were as many ranks as lanes. The global order takes an
item from each lane in turn, and item `i` of it goes to rank `i mod world_size`. So a rank owns whole lanes if
the world size divides their number. Otherwise it reads several lanes, and takes every n-th item of each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from shardpipes._changes.lane_cursors import EVERYTHING, LaneCursor, by_lane, progress_in_lane, successor
from shardpipes._errors import StateError
from shardpipes._model.blocks import Blocks, Cursor, last_state, with_states
from shardpipes._model.item import State
from shardpipes._model.lane_ledger import lane_ledger_in
from shardpipes._model.shares import Share
from shardpipes._model.state import Count, ItemsSeen
from shardpipes._plan.lanes import LanesStage
from shardpipes._runtime.compaction import compacted
from shardpipes._runtime.context import Context
from shardpipes._runtime.merge import Merge, Standing
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.survey import Progress, Survey

Available: TypeAlias = Callable[[LaneCursor, int], int]
"""It counts the items of a lane that follow a cursor's position, up to a limit."""


class LanesState(NamedTuple):
    cursors: tuple[LaneCursor, ...] = ()
    turns: tuple[Count, ...] = ()
    """For each cursor, how many turns it has had. The one with the fewest gives the next item."""

    def fits(self, inputs: int) -> bool:
        return len(self.cursors) == len(self.turns)


def first_state(rank: int, world_size: int, lanes: int) -> LanesState:
    """Return a rank's state at the start of an epoch. Item `k` of lane `l` is item `k * lanes + l` of all."""
    common = math.gcd(lanes, world_size)
    sharers = world_size // common
    inverse = pow(lanes // common, -1, sharers)
    own = sorted(
        ((rank - lane) // common * inverse % sharers, lane) for lane in range(rank % common, lanes, common)
    )
    cursors = tuple(
        LaneCursor(lane, Share(first, first + 1, sharers), ItemsSeen(0, None)) for first, lane in own
    )
    return LanesState(cursors, (0,) * len(cursors))


class Lanes(LanesStage, Operator):
    """A rank that has one lane of its own, as is usual, gives that lane's items and states as they are."""

    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        if (reader := self.reader(node, context)) is None:
            return node.input.blocks(context, state)
        return reader.blocks(reader.loaded(state))

    def length(self, node: Node, context: Context) -> int | None:
        if (reader := self.reader(node, context)) is None:
            return node.input.length(context)
        if context.dealt:
            return None if reader.length_of(0) is None else context.dealt[context.rank]
        return reader.items_left(reader.loaded(None).cursors)

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        if (first := self.reader(node, ranks[0].context)) is None:
            return node.input.survey(ranks, survey)
        cursors: list[LaneCursor] = []
        for own in ranks:
            reader = replace(first, context=own.context)
            available = partial(reader.count_after, survey)
            cursors += reader.counted_on(reader.loaded(own.state), len(own.labels), available).cursors
        lanes = sorted(by_lane(cursors).items())
        node.input.survey(
            [progress_in_lane(node.input, first.in_lane(own[0]), own, survey) for _, own in lanes], survey
        )

    def skipped(self, node: Node, context: Context, state: State, count: int) -> tuple[State, int]:
        if (reader := self.reader(node, context)) is None:
            return node.input.skipped(context, state, count)
        start = reader.loaded(state)
        if (later := reader.skipped(start, count)) is None:
            return super().skipped(node, context, start, count)
        return later, count

    def reader(self, node: Node, context: Context) -> LaneReader | None:
        return LaneReader(node, context, count) if (count := self.count or context.lanes) else None


@dataclass
class LaneReader:
    """One rank's reading of a run that has `count` lanes."""

    node: Node
    context: Context
    count: int

    def in_lane(self, cursor: LaneCursor) -> Context:
        context = replace(self.context, rank=cursor.lane, world_size=self.count, lanes=0, dealt=(), notes={})
        return replace(context, lane_ledger=lane_ledger_in(cursor.ledger))

    def loaded(self, state: State) -> LanesState:
        if state is None and self.context.dealt:
            raise StateError("The state lacks this rank's position. Load a list of all ranks' states.")
        start = first_state(self.context.rank, self.context.world_size, self.count) if state is None else None
        return start or self.node.load_state(state, LanesState())

    def blocks(self, state: LanesState) -> Blocks:
        cursors, turns = state
        source = self.node.input
        inputs = [
            compacted(self.node, blocks) if cursor.share.units > 1 else blocks
            for cursor in cursors
            for blocks in [cursor.blocks(source, self.in_lane(cursor))]
        ]

        def state_at(at: Standing) -> State:
            moved = zip(cursors, at.states, strict=True)
            return [(*one[:2], position, *one[3:]) for one, position in moved], at.given

        start = Standing(turns, tuple(cursor.position for cursor in cursors))
        yield from with_states(Merge([1] * len(cursors), 0).blocks(inputs, start), state_at)

    def counted_on(self, state: LanesState, count: int, available: Available) -> LanesState:
        """Return a state whose cursors pass over the next so many items, without reading any."""
        cursors, turns = state
        if not count:
            return state
        due = []
        for cursor in cursors:
            limit = cursor.horizon - cursor.seen + count * cursor.share.units
            due.append(cursor.due_before(cursor.seen + (available(cursor, limit) if cursors[1:] else limit)))
        owners = Merge([1] * len(cursors), 0).order(turns, list(map(len, due)))[:count]
        taken = np.bincount(owners, minlength=len(cursors)).tolist()
        later = (
            one._replace(given_earlier=(*one.given_earlier, (one.share, int(numbers[n - 1]) + 1)))
            if n
            else one
            for one, numbers, n in zip(cursors, due, taken, strict=True)
        )
        return LanesState(tuple(later), tuple(np.add(turns, taken).tolist()))

    def skipped(self, state: LanesState, count: int) -> LanesState | None:
        """Move each lane on by its share of so many items. That fails if a lane ends on the way."""
        if max(state.turns) - min(state.turns) > 1:
            return None
        cursors, turns = list(state.cursors), list(state.turns)
        for lag, at in enumerate(np.argsort(turns, kind="stable").tolist()):
            if own := len(range(lag, count, len(turns))):
                lane, share, *_ = cursors[at]
                seen, before = (cursor := successor(lane, share, [cursors[at]])).position
                first = int(cursor.due_before(cursor.horizon + share.units)[0])
                end = first + (own - 1) * share.units + 1
                after, passed = self.node.input.skipped(self.in_lane(cursor), before, end - seen)
                if passed < end - seen or first < cursor.horizon:
                    return None
                cursors[at] = LaneCursor(lane, share, ItemsSeen(end, after), ledger=cursor.ledger)
                turns[at] += own
        return LanesState(tuple(cursors), tuple(turns))

    def count_after(self, survey: Survey, cursor: LaneCursor, limit: int) -> int:
        return self.node.input.count_after(self.in_lane(cursor), cursor.input_state, limit, survey)

    def length_of(self, lane: int) -> int | None:
        context = self.in_lane(LaneCursor(lane, EVERYTHING))
        return context.run.once((self.node, context), partial(self.node.input.length, context))

    def items_left(self, cursors: Iterable[LaneCursor]) -> int | None:
        count = 0
        for cursor in cursors:
            if (length := self.length_of(cursor.lane)) is None:
                return None
            count += cursor.items_left(length)
        return count

    def read_on(self, state: LanesState, count: int) -> LanesState:
        for block in Cursor(self.blocks(state)).first(count):
            state = self.node.load_state(last_state(block), LanesState())
        return state


def turns_before(cursor: LaneCursor) -> int:
    """Count the items of a rank's share that lie ahead of the first one that is due."""
    due = cursor.due_before(cursor.horizon + cursor.share.units)
    return cursor.share.length(int(due[0]))
