"""Dealing the items of one stream to ranks by their numbers, which all of those ranks must agree on."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice

from shardpipes._core.item import State, Stream
from shardpipes._core.replay_check import ReplayCheck, extended, item_identity
from shardpipes._core.state_notes import comparable

_CHECKED_ITEMS = 1024


def deal_by_number(
    source: Callable[[State], Stream], is_ours: Callable[[int], bool], count: int, before: State
) -> Stream:
    """This rank's items after the first `count`. Each state is a count and the source's state there."""
    for number, (item, after) in enumerate(source(before), count):
        if is_ours(number):
            yield item, (number + 1, after)


def deal_with_check(
    source: Callable[[State], Stream],
    is_ours: Callable[[int], bool],
    count: int,
    before: State,
    check: ReplayCheck,
    world_size: int,
) -> Stream:
    """The same, for a source whose items depend on a user's functions.

    Ranks stop at different places in the stream. If a changed filter drops an item between two of those
    places, the ranks number all later items differently, and some then go to two ranks and others to none. So
    each rank reads the last stretch of the stream again on resume, and compares it with what it was.
    """
    stretch = max(_CHECKED_ITEMS, 2 * world_size)
    # The digest of all items so far is kept at the last two multiples of `stretch`.
    older = newer = (count, before, 0) if check.saved is None else tuple(check.saved[0])
    number, reached, so_far = older
    inputs = source(reached)
    if check.saved is not None:
        for item, reached in islice(inputs, count - number):
            number, so_far = number + 1, extended(so_far, item_identity(item))
            if number % stretch == 0:
                newer = number, reached, so_far
        if (number, so_far, comparable(reached)) != (count, check.saved[1], comparable(before)):
            raise check.failure()
    for item, after in inputs:
        number, so_far = number + 1, extended(so_far, item_identity(item))
        if number % stretch == 0:
            older, newer = newer, (number, after, so_far)
        if is_ours(number - 1):
            yield item, check.record((number, after), (older, so_far))
