"""Dealing the items of one stream to ranks by their numbers, which all of those ranks must agree on."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice

from shardpipes._model.digests import extend_digest, item_identity
from shardpipes._model.item import State, Stream
from shardpipes._model.state import ItemsSeen
from shardpipes._model.state_notes import is_same_position
from shardpipes._plan.split import TurnsStage
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node, Operator
from shardpipes._stages.runtime.replay_check import ReplayCheck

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
) -> Stream:
    """Give this rank's items from `start` on, each with a `ItemsSeen`, which is a plain tuple for speed.

    Ranks stop at different places in the stream. If a changed filter drops an item between two of those
    places, the ranks number all later items differently, and some then go to two ranks and others to none. So
    each rank reads the last stretch of the stream again on resume, and checks that it arrives where it was.
    If a user's function selects the items, they must also have the recorded digest.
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
    for item, after in inputs:
        number += 1
        if depends_on_functions:
            so_far = extend_digest(so_far, item_identity(item))
        if number % stretch == 0:
            older, newer = newer, (number, after, so_far)
        if is_ours(number - 1):
            yield item, check.record((number, after), (older, so_far if depends_on_functions else None))
