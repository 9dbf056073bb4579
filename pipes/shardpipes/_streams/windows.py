"""Grouping a window of the input at a time, as `pack` and `bucket` may."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shardpipes._model.blocks import StateAfter
from shardpipes._model.digests import items_digest
from shardpipes._model.item import State
from shardpipes._model.keyed_random import digest
from shardpipes._model.state import PartlyGiven
from shardpipes._model.state_notes import comparable
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._streams.regroup import Group

Window = tuple[list[Any], list[float], State]
"""Some inputs that each start with a uid and an origin, their sizes, and the input's state after them."""


def windows(
    take_window: Callable[[], Window],
    work: Callable[[list[Any], list[Any]], list[Group]],
    start: PartlyGiven,
    check: ReplayCheck,
) -> Iterator[tuple[list[Group], StateAfter]]:
    """Give a block of the groups that `work` makes of each window. A resume checks that it is unchanged."""
    before, given = start
    while True:
        members, sizes, after = take_window()
        contents = digest(items_digest(members), sizes, comparable(after))
        if given:
            check.verify(contents)
        if not members:
            return
        groups = work(members, sizes)[given:]
        del members
        if groups:
            yield groups, partial(_state, check, contents, PartlyGiven(before, given), after, len(groups))
        del groups
        before, given = after, 0


def _state(check: ReplayCheck, contents: int, start: PartlyGiven, after: State, count: int, at: int) -> State:
    if at + 1 == count:
        return PartlyGiven(after, 0)
    return check.record(PartlyGiven(start.input_state, start.given + at + 1), contents)
