"""Stages that work on a window of their input at a time, in the planner."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shardpipes._errors import PipeError, SampleError, summary
from shardpipes._model.digests import item_identity, sequence_digest
from shardpipes._model.item import Item, State, Stream, locate, view
from shardpipes._model.keyed_random import digest
from shardpipes._model.state import PartlyGiven, load_state
from shardpipes._model.state_notes import comparable
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.downloads import with_downloads
from shardpipes._stages.runtime.node import Node
from shardpipes._stages.runtime.replay_check import ReplayCheck

T = TypeVar("T")


def measured(
    node: Node, context: Context, state: State, measure: Callable[[Any], T]
) -> Iterator[tuple[Item, T, State]]:
    """Give the input's items, each with what `measure` makes of its value, and with the state after it."""
    for item, after in with_downloads(node.input, context, state):
        try:
            found = measure(view(item))
        except PipeError as error:
            locate(error, node.label, item[1])
            raise
        except Exception as error:
            raise locate(SampleError(summary(error)), node.label, item[1]) from error
        yield item, found, after


def windows(
    source: Callable[[State], Iterator[tuple[Item, T, State]]],
    weight: Callable[[T], int],
    capacity: int,
    work: Callable[[list[tuple[Item, T]]], list[Item]],
    state: State,
    check: ReplayCheck,
    summarise: Callable[[T], float],
) -> Stream:
    """Collect items until their weights reach `capacity`, and give what `work` makes of each such window.

    `summarise` gives the part of a measurement that `work` goes by. A resume checks that it is unchanged.
    """
    before, given = load_state(state, PartlyGiven(None, 0), check.label)
    inputs = source(before)
    while True:
        window, load, after = [], 0, None
        for item, found, after in inputs:  # noqa: B007
            window.append((item, found))
            if (load := load + weight(found)) >= capacity:
                break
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
