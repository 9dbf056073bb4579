"""Taking items from several open inputs in turn, resumably."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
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

    `start` is called `ahead` inputs early, so it can begin slow work. The state names no input:
    it holds the source's state ahead of the oldest open one, and numbers the open ones from there.
    """
    (before, numbers, pulled), positions, turn = state or ((None, (), 0), (), 0)
    inputs = source(before)
    reopened = {}
    for number, (item, after) in enumerate(islice(inputs, pulled)):
        if number in numbers:
            reopened[number] = _Slot(
                number, before, islice(start(item), positions[numbers.index(number)], None)
            )
        before = after
    upcoming = _ahead(_slots(inputs, start, pulled, before), ahead)
    slots = [reopened.pop(number) for number in numbers] if state else list(islice(upcoming, width))
    positions = list(positions) if state else [0] * len(slots)
    pulled = max(pulled, len(slots))
    while slots:
        oldest = min(slots)
        opened = oldest.before, tuple(slot.number - oldest.number for slot in slots), pulled - oldest.number
        readers, count = [slot.items for slot in slots], len(slots)
        turn %= count
        while (found := next(readers[turn], None)) is not None:
            positions[turn] += 1
            turn = (turn + 1) % count
            yield found, (opened, tuple(positions), turn)
        if (following := next(upcoming, None)) is None:
            del slots[turn], positions[turn]
        else:
            slots[turn], positions[turn] = following, 0
            pulled += 1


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
