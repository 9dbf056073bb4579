"""Dealing the items of one stream to ranks by their numbers, which all of those ranks must agree on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np

from shardpipes._model.blocks import Block, Blocks, Cursor, last_state, one_by_one, part_of, restated
from shardpipes._model.digests import extend_digest, item_identity
from shardpipes._model.item import State, Stream
from shardpipes._model.shares import Share
from shardpipes._model.state import ItemsSeen
from shardpipes._model.state_notes import is_same_position, take_notes
from shardpipes._plan.split import TurnsStage
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._runtime.survey import ALL, GIVEN, Progress, Survey

_CHECKED_ITEMS = 1024


class TakeTurns(TurnsStage, Operator):
    def run(self, node: Node, context: Context, state: State) -> Stream:
        index, copies = context.turn
        first = index if state is None else copies - 1  # a state always follows one of this copy's own items
        return islice(node.input.run(context, state), first, None, copies)


def counted(blocks: Blocks, seen: int) -> Blocks:
    """Give the blocks with `ItemsSeen` for their states, as plain tuples. So many items have come earlier."""
    for block in blocks:
        yield restated(block, partial(_items_seen, seen))
        seen += len(block[0])
        del block  # its bytes may leave the spool


def _items_seen(earlier: int, position: int, input_state: State) -> State:
    return earlier + position + 1, input_state


def deal_by_number(
    source: Callable[[State], Blocks],
    ours_among: Callable[[range], Sequence[int]],
    start: ItemsSeen,
    check: ReplayCheck,
    world_size: int,
    *,
    depends_on_functions: bool,
    in_whole_rounds: bool = False,
    without_exclusions: Callable[[State], Blocks] | None = None,
) -> Blocks:
    """Give this rank's items from `start` on. `ours_among` gives their positions among a range of numbers.

    Ranks stop at different places in the stream. If a changed filter drops an item between two of those
    places, the ranks number all later items differently, and some then go to two ranks and others to none. So
    each rank reads the last stretch of the stream again on resume, and checks that it arrives where it was.
    If a user's function selects the items, they must also have the recorded digest. A state has none if an
    `exclude` that selects them has been added since, so they are then compared with `without_exclusions`.

    With `in_whole_rounds` an item is given only when all ranks' items of its round have been read. Ranks that
    stop at the same step then leave the user's objects at the same place.
    """
    count, before = start
    if world_size == 1:
        yield from counted(source(before), count)
        return
    stretch = max(_CHECKED_ITEMS, 2 * world_size)
    # The digest of all items so far is kept at the last two multiples of `stretch`.
    older = newer = (count, before, 0) if check.saved is None else tuple(check.saved[0])
    number, reached, so_far = older
    has_digest = depends_on_functions or (check.saved is not None and check.saved[1] is not None)
    if check.saved is not None and check.saved[1] is None and has_digest and without_exclusions is not None:
        earlier_items = one_by_one(Cursor(without_exclusions(reached)).first(count - number))
        check.saved = older, reduce(extend_digest, (item_identity(item) for item, _ in earlier_items), so_far)
    inputs = Cursor(source(reached))

    def read(most: int) -> Block | None:
        """Read up to the next multiple of `stretch`, whose own item comes alone."""
        nonlocal older, newer, number, so_far
        if (block := inputs.take(min(most, -(number + 1) % stretch or 1))) is None:
            return None
        digests = None
        if has_digest:
            digests = list(accumulate(map(item_identity, block[0]), extend_digest, initial=so_far))[1:]
            so_far = digests[-1]
        earlier, number = number, number + len(block[0])
        if number % stretch == 0:
            older, newer = newer, (number, last_state(block), so_far)
        mark = older
        return restated(
            block, lambda at, after: check.record((earlier + at + 1, after), (mark, digests and digests[at]))
        )

    if check.saved is not None:
        while number < count and (block := read(count - number)) is not None:
            reached = take_notes(last_state(block))[1][1]
        if number < count or not is_same_position(reached, before):
            raise check.failure()
        check.verify((None, so_far if has_digest else None))
    held = None
    while (block := read(1 if in_whole_rounds else stretch)) is not None:
        if positions := ours_among(range(number - len(block[0]), number)):
            held = part_of(block, positions)
        del block  # the other ranks' samples must not count as wanted
        if held is not None and not (in_whole_rounds and number % world_size):
            yield held
            held = None
    if held is not None:
        yield held


def those_where(is_ours: Callable[[int], bool], numbers: range) -> list[int]:
    return [at for at, number in enumerate(numbers) if is_ours(number)]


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
