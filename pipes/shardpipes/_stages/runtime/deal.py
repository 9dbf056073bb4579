"""Dealing the items of one stream to ranks by their numbers, which all of those ranks must agree on."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardpipes._model.digests import extend_digest, item_identity
from shardpipes._model.item import State, Stream
from shardpipes._model.shares import Share
from shardpipes._model.state import ItemsSeen
from shardpipes._model.state_notes import is_same_position
from shardpipes._plan.split import TurnsStage
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node, Operator
from shardpipes._stages.runtime.replay_check import ReplayCheck
from shardpipes._stages.runtime.survey import ALL, GIVEN, Progress, Survey

_CHECKED_ITEMS = 1024


class TakeTurns(TurnsStage, Operator):
    def run(self, node: Node, context: Context, state: State) -> Stream:
        index, copies = context.turn
        first = index if state is None else copies - 1  # a state always follows one of this copy's own items
        return islice(node.input.run(context, state), first, None, copies)


def deal_by_number(
    source: Callable[[State], Stream],
    is_ours: Callable[[int], bool],
    start: ItemsSeen,
    check: ReplayCheck,
    world_size: int,
    *,
    depends_on_functions: bool,
    in_whole_rounds: bool = False,
) -> Stream:
    """Give this rank's items from `start` on, each with a `ItemsSeen`, which is a plain tuple for speed.

    Ranks stop at different places in the stream. If a changed filter drops an item between two of those
    places, the ranks number all later items differently, and some then go to two ranks and others to none. So
    each rank reads the last stretch of the stream again on resume, and checks that it arrives where it was.
    If a user's function selects the items, they must also have the recorded digest.

    With `in_whole_rounds` an item is given only when all ranks' items of its round have been read. Ranks that
    stop at the same step then leave the user's objects at the same place.
    """
    count, before = start
    if world_size == 1:
        yield from ((item, (number, after)) for number, (item, after) in enumerate(source(before), count + 1))
        return
    stretch = max(_CHECKED_ITEMS, 2 * world_size)
    # The digest of all items so far is kept at the last two multiples of `stretch`.
    older = newer = (count, before, 0) if check.saved is None else tuple(check.saved[0])
    number, reached, so_far = older
    inputs = source(reached)
    if check.saved is not None:
        for item, reached in islice(inputs, count - number):
            number += 1
            if depends_on_functions:
                so_far = extend_digest(so_far, item_identity(item))
            if number % stretch == 0:
                newer = number, reached, so_far
        if number < count or not is_same_position(reached, before):
            raise check.failure()
        check.verify((None, so_far if depends_on_functions else None))
    held = None
    for item, after in inputs:
        number += 1
        if depends_on_functions:
            so_far = extend_digest(so_far, item_identity(item))
        if number % stretch == 0:
            older, newer = newer, (number, after, so_far)
        if is_ours(number - 1):
            held = item, check.record((number, after), (older, so_far if depends_on_functions else None))
        if held is not None and not (in_whole_rounds and number % world_size):
            yield held
            held = None
    if held is not None:
        yield held


class Hand(NamedTuple):
    """One rank's part of a stream that is dealt by number, and how much of it the rank has given."""

    share: Share
    seen: int
    """How many items of the whole stream come ahead of the state in `progress`."""
    progress: Progress
    """Its state is one of the whole stream, but its labels are for the rank's own items."""


def gathered(source: Node, context: Context, hands: list[Hand], survey: Survey) -> Progress:
    """Return what the ranks together have given of the stream that is dealt to them."""
    if not (unfinished := [hand for hand in hands if not hand.progress.is_complete]):
        return Progress(context, is_complete=True)
    _, start, earliest = min(unfinished, key=lambda hand: hand.seen)
    end = (
        start
        if len(unfinished) == len(hands)
        else start + source.count_after(context, earliest.state, ALL, survey)
    )
    parts = []
    for share, seen, progress in hands:
        if progress.is_complete:
            labels = np.full(share.length(end) - share.length(start), GIVEN, np.int32)
        else:
            labels = progress.labels_from(share.length(seen) - share.length(start))
        parts.append((share.number(np.arange(len(labels)) + share.length(start)) - start, labels))
    places, labels = map(np.concatenate, zip(*parts, strict=True))
    together = np.zeros(places.max(initial=-1) + 1, np.int32)
    together[places] = labels
    return Progress(context).at(earliest.state, together)


def own_count_after(source: Node, hand: Hand, limit: int, survey: Survey) -> int:
    """Count the items that a rank has yet to get of a stream that is dealt by number, up to a limit."""
    share, seen, (context, state, _, _) = hand
    needed = int(share.number(share.length(seen) + limit - 1)) + 1 - seen if 0 < limit < ALL else limit
    end = seen + source.count_after(context, state, needed, survey)
    return min(share.length(end) - share.length(seen), limit)
