"""Where a rank stands in a lane that it reads, alone or together with other ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipes._model.blocks import Blocks
from shardpipes._model.item import State
from shardpipes._model.shares import Share
from shardpipes._model.state import Count, ItemsSeen
from shardpipes._model.state_notes import take_notes
from shardpipes._runtime.context import Context
from shardpipes._runtime.deal import deal_by_number, those_where
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._runtime.survey import ALL, Progress, Survey

EVERYTHING = Share(0, 1, 1)


class LaneCursor(NamedTuple):
    lane: Count
    share: Share
    position: State = None
    """An `ItemsSeen`, perhaps with notes. `None` stands for the end of the lane."""
    given_earlier: tuple[tuple[Share, Count], ...] = ()
    """Shares that earlier ranks had given, each up to an item number, which is `ALL` for a whole share."""
    ledger: str = ""
    """The lane's `LaneLedger` as text, if a change has restarted any of its branches."""

    @property
    def input_state(self) -> State:
        return take_notes(self.position)[1][1]

    @property
    def seen(self) -> int:
        return ALL if self.position is None else int(take_notes(self.position)[1][0])

    @property
    def horizon(self) -> int:
        """The item number from which no earlier rank had given anything."""
        return max([self.seen, *(end for _, end in self.given_earlier)])

    def is_due(self, number: int) -> bool:
        return self.share.has(number) and not any(
            number < end and share.has(number) for share, end in self.given_earlier
        )

    def due_before(self, stop: int) -> NDArray[np.intp]:
        """Return the numbers of the items that the rank has yet to give, up to an item number."""
        numbers = np.arange(self.seen, stop)
        is_due = self.share.has_each(numbers)
        for share, end in self.given_earlier:
            is_due &= (numbers >= end) | ~share.has_each(numbers)
        return numbers[is_due]

    def items_left(self, length: int) -> int:
        """Count the items that the rank has yet to give of a lane of this length."""
        horizon = min(self.horizon, length)
        return len(self.due_before(horizon)) + self.share.length(length) - self.share.length(horizon)

    def blocks(self, source: Node, context: Context) -> Blocks:
        """Give the items that are due, each with the position after it. The context is that of the lane."""
        with_notes, position = replace(context, is_one_of_several=True).with_notes_of(self.position)
        return deal_by_number(
            partial(source.blocks, replace(with_notes, notes={})),
            partial(those_where, self.is_due),
            source.load_state(position, ItemsSeen(0, None)),
            ReplayCheck("resize", 0, with_notes),
            self.share.units + len(self.given_earlier),
            depends_on_functions=source.depends_on_functions,
        )

    def verify(self, source: Node, context: Context) -> None:
        """Raise if the items of a shared lane no longer have the numbers by which the ranks divided them."""
        if source.depends_on_functions and self.position is not None and self.share != EVERYTHING:
            next(self.blocks(source, context), None)


def by_lane(cursors: Iterable[LaneCursor]) -> dict[int, list[LaneCursor]]:
    groups = defaultdict(list)
    for cursor in cursors:
        groups[cursor.lane].append(cursor)
    return groups


def successor(lane: int, share: Share, cursors: Iterable[LaneCursor]) -> LaneCursor:
    """Return the cursor for a share of what these cursors, which are all in one lane, have left.

    It starts where the hindmost of them stood, and passes over what the others had given beyond that place.
    """
    hindmost, *_ = cursors = sorted(cursors, key=lambda cursor: cursor.seen)
    if hindmost.position is None:
        return LaneCursor(lane, share)
    ends: dict[Share, int] = {}
    for cursor in cursors:
        for given, end in (*cursor.given_earlier, (cursor.share, cursor.seen)):
            if end > ends.get(given, hindmost.seen):
                ends[given] = end
    position = ItemsSeen(hindmost.seen, hindmost.input_state)
    return LaneCursor(lane, share, position, tuple(ends.items()), hindmost.ledger)


def progress_in_lane(source: Node, context: Context, cursors: list[LaneCursor], survey: Survey) -> Progress:
    """Return what the ranks that have these cursors have together given of one lane."""
    if (rest := successor(0, EVERYTHING, cursors)).position is None:
        return Progress(context, is_complete=True)
    (seen, state), horizon = rest.position, rest.horizon
    count = source.count_after(context, state, ALL, survey) if horizon == ALL else horizon - seen
    is_given = np.ones(count, np.int32)
    is_given[rest.due_before(seen + count) - seen] = 0
    return Progress(context).at(state, is_given)
