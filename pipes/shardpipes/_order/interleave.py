"""Taking samples from several open shards in turn, in a way that can be resumed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from shardpipes._errors import PipeError
from shardpipes._model.blocks import Block, Blocks, Cursor, Items, woven
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.keyed_random import MASK
from shardpipes._model.shard_slice import shard_identity
from shardpipes._model.state import Count, load_state
from shardpipes._model.state_notes import CONTENTS, COUNTS, POSITION, STARTS, is_same_position
from shardpipes._order.recent_counts import RecentCounts
from shardpipes._runtime.replay_check import replay_failure


class OpenShards(NamedTuple):
    """Which shards are open, and where each one stands. It is recorded whenever a shard is replaced."""

    source_state: State
    """The state ahead of the oldest open shard. The shards are numbered from there."""
    numbers: tuple[Count, ...]
    pulled: Count
    """How many shards have been taken from the source since `source_state`."""
    positions: tuple[Count, ...]
    """How many samples each open shard has given."""
    turn: Count
    """Which of the open shards gives the next sample."""
    identities: int | None = None
    """A digest by which a resume checks that it has the same shards. Format version 1 lacks it."""
    contents: State = None
    """Notes of their keys and their lengths, which format version 1 lacks too."""


class InterleaveState(NamedTuple):
    """The state of a reader. It is written as a plain tuple, which takes no Python code for each sample."""

    anchor: OpenShards
    given: Count
    """How many samples have been given since the anchor was recorded."""

    def fits(self, inputs: int) -> bool:
        return len(self.anchor.numbers) == len(self.anchor.positions)


class OpenShard(NamedTuple):
    """A shard that is being opened or read."""

    pages: Iterator[Items]
    """Its samples, in runs that are at hand together."""
    contents: Callable[[], int | None]
    """It gives a digest of the shard's keys, if those can be known before its items are read."""
    length: Callable[[], int | None]
    """It gives the shard's number of samples, if that is known ahead or all have been read."""
    start: Callable[[], int | None] = lambda: None
    """It gives a digest of the shard's first bytes, for a shard whose keys cannot be known ahead."""


Start: TypeAlias = Callable[[Item, int], OpenShard]
"""It begins to open the shard that an item names, and leaves out so many of its first samples."""


class _Slot(NamedTuple):
    """An open shard, with its number among the source's items and the source's state ahead of it."""

    number: int
    before: State
    samples: Cursor
    contents: Callable[[], int | None]
    length: Callable[[], int | None]
    start: Callable[[], int | None]
    identity: int
    earlier_identities: int
    """The sum of the identities of the shards ahead of it, from wherever this run began to read them."""


def interleaved(
    source: Callable[[State], Stream],
    start: Start,
    width: int,
    ahead: int,
    state: State,
    stage: str,
    *,
    counts_scope: int | None,
) -> Blocks:
    """Take a sample from each of `width` shards in turn. A shard that ends is replaced by the next one.

    `start` is called `ahead` shards early, so that it can begin slow work. With a `counts_scope`, the
    states have the note of `recent_counts.py`.
    """
    anchor, given = load_state(state, InterleaveState(OpenShards(None, (), 0, (), 0), 0), stage)
    before, numbers, pulled, _, turn, *saved = anchor
    positions = list(anchor.positions)
    inputs, reopened, reached, identities = source(before), {}, _positions_after(positions, turn, given), 0
    for number, (item, after) in enumerate(islice(inputs, pulled)):
        identity = shard_identity(item)
        if number in numbers:
            opened = start(item, reached[numbers.index(number)])
            reopened[number] = _Slot(
                number, before, cursor_over(opened.pages), *opened[1:], identity, identities
            )
            del opened
        before, identities = after, identities + identity
    if len(reopened) < len(numbers):
        raise replay_failure(stage)
    upcoming = _started_early(_start_each(inputs, start, pulled, before, identities), ahead)
    slots = [reopened.pop(number) for number in numbers] if state else list(islice(upcoming, width))
    if anchor.identities is not None and not is_same_position(saved, _digests(slots, identities)):
        raise replay_failure(stage)
    if not state:
        positions, pulled, identities = [0] * len(slots), len(slots), sum(slot.identity for slot in slots)
    recent = None if counts_scope is None else RecentCounts(counts_scope, (anchor.contents or {}).get(COUNTS))
    while slots:
        first, before, *_ = min(slots)
        turn %= len(slots)
        numbers = tuple([slot.number - first for slot in slots])
        digest, note = _digests(slots, identities)
        if recent is not None:
            note[COUNTS] = recent.note((slot.identity, slot.length()) for slot in slots)
        anchor = OpenShards(before, numbers, pulled - first, tuple(positions), turn, digest, note)
        for parts, count in in_turn([slot.samples for slot in slots], turn + given):
            yield _woven(parts, count), partial(_state_after, anchor, given)
            given += count
            parts.clear()  # their bytes may leave the spool
        positions, turn, given = _positions_after(positions, turn, given), (turn + given) % len(slots), 0
        if recent is not None:
            recent.add_ended(slots[turn].identity, slots[turn].length() or 0)
        if (following := next(upcoming, None)) is None:
            del slots[turn], positions[turn]
        else:
            slots[turn], positions[turn] = following, 0
            pulled, identities = pulled + 1, identities + following.identity


def cursor_over(pages: Iterator[Any]) -> Cursor:
    return Cursor(map(_without_states, filter(len, pages)))


def _without_states(page: Items) -> Block:
    return page, int


def in_turn(shards: list[Cursor], turn: int) -> Iterator[tuple[list[Items], int]]:
    """Take a sample from each shard in turn, until the turn comes to one that has ended.

    As many are taken at once as are at hand. They are given shard by shard, with their number in all.
    """
    width = len(shards)
    while shards[turn := turn % width].has_more():
        count, lag = shards[turn].at_hand * width, 1
        while lag < min(count, width):
            count, lag = min(count, shards[(turn + lag) % width].at_hand * width + lag), lag + 1
        lags = range(min(count, width))
        yield [shards[(turn + lag) % width].items(len(range(lag, count, width))) for lag in lags], count
        turn += count


def _woven(parts: list[Items], count: int) -> Items:
    return woven(parts, [slice(lag, None, len(parts)) for lag in range(len(parts))], count)


def _state_after(anchor: OpenShards, given: int, position: int) -> State:
    return anchor, given + position + 1


def _digests(slots: list[_Slot], identities: int) -> tuple[int, State]:
    """A digest of the open shards and of all taken since the oldest of them, and a note of their keys."""
    taken = identities - min(slots).earlier_identities
    inputs = taken + sum([place * slot.identity for place, slot in enumerate(slots, 1)])
    contents = [found for slot in slots if (found := slot.contents()) is not None]
    note = {POSITION: None, CONTENTS: sum(contents) if len(contents) == len(slots) else None}
    return inputs & MASK, note if len(contents) == len(slots) else note | {
        STARTS: [slot.start() for slot in slots]
    }


def _positions_after(positions: Sequence[int], turn: int, given: int) -> list[int]:
    """How many samples each open shard has given, once `given` more have been taken from `turn` on."""
    width = len(positions)
    return [
        position + (given + width - 1 - (at - turn) % width) // width for at, position in enumerate(positions)
    ]


def _start_each(inputs: Stream, start: Start, first: int, before: State, identities: int) -> Iterator[_Slot]:
    for number, (item, after) in enumerate(inputs, first):
        opened = start(item, 0)
        slot = _Slot(number, before, cursor_over(opened.pages), *opened[1:], shard_identity(item), identities)
        before, identities = after, identities + slot.identity
        yield slot
        del slot, opened  # its shard may close


def _started_early(slots: Iterator[_Slot], depth: int) -> Iterator[_Slot]:
    """Keep `depth` slots started ahead of their use. An error is still raised at its own position."""
    waiting: deque[_Slot] = deque()
    try:
        for slot in slots:
            waiting.append(slot)
            if len(waiting) > depth:
                yield waiting.popleft()
    except PipeError:
        yield from waiting
        raise
    while waiting:
        yield waiting.popleft()
