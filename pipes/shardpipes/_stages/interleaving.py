"""Taking items from several open inputs in turn, resumably."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, cycle, islice, repeat
from typing import NamedTuple

from shardpipes._core.item import Item, State, Stream
from shardpipes._errors import PipeError


class _Slot(NamedTuple):
    number: int
    before: State
    items: Iterator[Item]


def interleave(
    source: Callable[[State], Stream],
    start: Callable[[Item], Iterator[Item]],
    width: int,
    ahead: int,
    state: State,
) -> Stream:
    """Round the items of `width` inputs; an input that ends is replaced by the next.

    `start` is called `ahead` inputs early, so it can begin slow work. The state names no input. It is a mark,
    made whenever an input is replaced, and the number of items since. The mark holds the source's state ahead
    of the oldest open input, and numbers the open ones from there.
    """
    return chain.from_iterable(_runs(source, start, width, ahead, state))


def _runs(
    source: Callable[[State], Stream],
    start: Callable[[Item], Iterator[Item]],
    width: int,
    ahead: int,
    state: State,
) -> Iterator[Stream]:
    """The items from each mark to the next, which pass through C code alone."""
    (before, numbers, pulled, positions, turn), given = state or ((None, (), 0, (), 0), 0)
    inputs, reopened, reached = source(before), {}, _advanced(positions, turn, given)
    for number, (item, after) in enumerate(islice(inputs, pulled)):
        if number in numbers:
            reopened[number] = _Slot(
                number, before, islice(start(item), reached[numbers.index(number)], None)
            )
        before = after
    upcoming = _ahead(_slots(inputs, start, pulled, before), ahead)
    slots = [reopened.pop(number) for number in numbers] if state else list(islice(upcoming, width))
    positions = list(positions) if state else [0] * len(slots)
    pulled = max(pulled, len(slots))
    while slots:
        first, before, _ = min(slots)
        turn %= len(slots)
        mark = before, tuple([slot.number - first for slot in slots]), pulled - first, tuple(positions), turn
        readers = islice(cycle([slot.items for slot in slots]), (turn + given) % len(slots), None)
        counter = count(given + 1)
        yield zip(map(next, readers), zip(repeat(mark), counter), strict=False)  # until a reader ends
        given = next(counter) - 1
        positions, turn, given = _advanced(positions, turn, given), (turn + given) % len(slots), 0
        if (following := next(upcoming, None)) is None:
            del slots[turn], positions[turn]
        else:
            slots[turn], positions[turn] = following, 0
            pulled += 1


def _advanced(positions: Sequence[int], turn: int, given: int) -> list[int]:
    width = len(positions)
    return [
        position + (given + width - 1 - (at - turn) % width) // width for at, position in enumerate(positions)
    ]


def _slots(
    inputs: Stream, start: Callable[[Item], Iterator[Item]], first: int, before: State
) -> Iterator[_Slot]:
    for number, (item, after) in enumerate(inputs, first):
        yield _Slot(number, before, start(item))
        before = after


def _ahead(slots: Iterator[_Slot], depth: int) -> Iterator[_Slot]:
    """Keep `depth` slots started. An error still comes at its own position."""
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
