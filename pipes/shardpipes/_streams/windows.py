"""Grouping a window of the input at a time, as `pack` and `bucket` may."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from shardpipes._model.digests import item_identity, sequence_digest
from shardpipes._model.item import Item
from shardpipes._model.keyed_random import digest
from shardpipes._model.state import PartlyGiven
from shardpipes._model.state_notes import comparable
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._streams.regroup import Group, Groups, Inputs

T = TypeVar("T")


def windows(
    take_window: Callable[[], Inputs[T]],
    work: Callable[[list[tuple[Item, T]]], list[Group]],
    start: PartlyGiven,
    check: ReplayCheck,
    summarise: Callable[[T], float],
) -> Groups:
    """Give the groups that `work` makes of each window.

    `summarise` gives the part of a measurement that `work` goes by. A resume checks that it is unchanged.
    """
    before, given = start
    while True:
        window, after = [], None
        for item, found, after in take_window():  # noqa: B007
            window.append((item, found))
        identities = sequence_digest([item_identity(item) for item, _ in window])
        contents = digest(identities, [summarise(found) for _, found in window], comparable(after))
        if given:
            check.verify(contents)
        if not window:
            return
        results = work(window)[::-1]  # to be let go one by one, so that their bytes may leave the spool
        total = len(results)
        del window, results[total - given :]
        while results:
            count = total - len(results) + 1
            is_last = count == total
            now = PartlyGiven(after, 0) if is_last else check.record(PartlyGiven(before, count), contents)
            yield results.pop(), now
        before, given = after, 0
