"""Blocks, in which neighbouring items of a stream travel together.

A block is a pair of some items and a function that gives the stream's state after any one of them. So a state
is made only where somebody asks for it, which is once for each batch. A block is never empty, and it holds
only what is at hand: whatever may wait, fail or report happens between two blocks.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, starmap
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from shardpipes._model.item import Item, State, Stream
from shardpipes._model.keyed_random import mix

Items: TypeAlias = Sequence[Item]
"""A list of items, or an `ItemArray`."""
StateAfter: TypeAlias = Callable[[int], State]
"""It is given a position in the block. It must not refer to the items, whose bytes it would keep spooled."""
Block: TypeAlias = tuple[Items, StateAfter]
Blocks: TypeAlias = Iterator[Block]
Positions: TypeAlias = Sequence[int] | NDArray[np.intp]


class ItemArray(Sequence[Item]):
    """Items that are kept by column, and become tuples only if somebody looks at them one by one."""

    def taken(self, positions: Positions) -> Items:
        return cast(Items, taken(list(self), positions))

    def renumbered(self, salt: int) -> Items:
        return renumbered(list(self), salt)

    @classmethod
    def joined(cls, parts: Sequence[Any]) -> Items:
        """Join parts that are all of this class."""
        return list(chain.from_iterable(parts))

    @classmethod
    def woven(cls, parts: Sequence[Any], places: Sequence[Any], count: int) -> Items:
        """Merge parts that are all of this class, so that the items of each have the given places."""
        arrays = [np.fromiter(part, object, len(part)) for part in parts]
        return cast(Items, merged_arrays(arrays, places, count).tolist())


class Numbered(ItemArray):
    """Items that a function makes from their numbers, such as those of a list."""

    def __init__(self, numbers: range | NDArray[np.intp], make: Callable[[int], Item]) -> None:
        self._numbers, self.make = numbers, make

    @property
    def array(self) -> NDArray[np.intp]:
        numbers = self._numbers
        return np.arange(numbers.start, numbers.stop, numbers.step) if isinstance(numbers, range) else numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Item]:
        return map(self.make, map(int, self._numbers))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __getitem__(self, index: Any) -> Any:
        numbers = self._numbers[index]
        return Numbered(numbers, self.make) if type(index) is slice else self.make(int(numbers))

    def taken(self, positions: Positions) -> Numbered:
        numbers, at = self._numbers, np.asarray(positions, np.intp)
        return Numbered(
            at * numbers.step + numbers.start if type(numbers) is range else numbers[at], self.make
        )

    def renumbered(self, salt: int) -> Numbered:
        make = self.make
        return Numbered(self._numbers, lambda number: renumbered([make(number)], salt)[0])

    @classmethod
    def joined(cls, parts: Sequence[Numbered]) -> Items:
        if len({part.make for part in parts}) > 1:
            return super().joined(parts)
        return Numbered(np.concatenate([part.array for part in parts]), parts[0].make)


def taken(items: Any, positions: Positions) -> Any:
    """Return the items at these positions, or the origins if it is given origins."""
    if type(positions) is range:
        return items[positions.start : positions.stop : positions.step]
    if type(items) is not list:
        return items.taken(positions)
    return [items[at] for at in (positions.tolist() if isinstance(positions, np.ndarray) else positions)]


def joined(parts: Sequence[Any]) -> Any:
    """Join items end to end, or else origins. They stay in columns if all the parts are of one kind."""
    if len(parts) == 1:
        return parts[0]
    kinds: set[Any] = set(map(type, parts))
    return kinds.pop().joined(parts) if len(kinds) == 1 and list not in kinds else list(chain(*parts))


def woven(parts: list[Any], places: Sequence[slice | NDArray[np.intp]], count: int) -> Items:
    """Merge several runs of items into one, in which those of each have the given places."""
    if len(parts) == 1:
        return cast(Items, parts[0])
    kinds: set[Any] = set(map(type, parts))
    return cast(
        Items,
        (kinds.pop() if len(kinds) == 1 and list not in kinds else ItemArray).woven(parts, places, count),
    )


def merged_arrays(arrays: Sequence[Any], places: Sequence[Any], count: int) -> NDArray[Any]:
    merged = np.empty((count, *arrays[0].shape[1:]), arrays[0].dtype)
    for array, place in zip(arrays, places, strict=True):
        merged[place] = array
    return merged


def renumbered(items: Items, salt: int) -> Items:
    """Return the items with new identities, so that they get other random draws."""
    if isinstance(items, ItemArray):
        return items.renumbered(salt)
    return [(mix(uid + salt), origin, form, data) for uid, origin, form, data in items]


def part_of(block: Block, positions: Sequence[int]) -> Block:
    items, state_after = block
    return taken(items, positions), lambda at: state_after(positions[at])


def restated(block: Block, state_for: Callable[[int, State], State]) -> Block:
    """Return the block with the states that a function makes from each position and the input's state."""
    items, state_after = block
    return items, lambda at: state_for(at, state_after(at))


def with_states(blocks: Blocks, state_for: Callable[[State], State]) -> Blocks:
    """Give the same blocks, with the states that a function makes from theirs."""

    def changed(items: Items, state_after: StateAfter) -> Block:
        return items, lambda at: state_for(state_after(at))

    return starmap(changed, blocks)


def last_state(block: Block) -> State:
    return block[1](len(block[0]) - 1)


def alone(item: Item, state: State) -> Block:
    return [item], (state,).__getitem__


def in_blocks(stream: Stream) -> Blocks:
    """Give each item as a block of its own, since reading ahead might wait or run the user's code."""
    return (([item], (state,).__getitem__) for item, state in stream)


def one_by_one(blocks: Blocks) -> Stream:
    for items, state_after in blocks:
        if (length := len(items)) == 1:
            yield items[0], state_after(0)
        else:
            yield from zip(items, map(state_after, range(length)), strict=True)
        del items  # their bytes may leave the spool


class Cursor:
    """Takes any number of items at a time from a stream of blocks. It reads a block only when it must."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._block: Any = None
        self._start = 0
        self.at_hand = 0
        """How many items can be taken without reading another block."""

    def has_more(self) -> bool:
        if not self.at_hand and (block := next(self._blocks, None)) is not None:
            self._block, self._start, self.at_hand = block, 0, len(block[0])
        return self.at_hand > 0

    def take(self, most: int) -> Block | None:
        """Return up to `most` items, all from one block, or `None` if the stream has ended."""
        if not self.at_hand:
            if (block := next(self._blocks, None)) is None or (length := len(block[0])) <= most:
                return block
            self._block, self._start, self.at_hand = block, 0, length
        start, state_after = self._start, self._block[1]
        return self.items(min(most, self.at_hand)), lambda at: state_after(start + at)

    def items(self, count: int) -> Items:
        """Take so many of the items that are at hand, for a caller that needs no states."""
        items: Items = self._block[0][self._start : self._start + count]
        self._start += count
        self.at_hand -= count
        if not self.at_hand:
            self._block = None
        return items

    def peek(self) -> Items:
        """Return the items that are at hand, without taking them."""
        return self._block[0][self._start :]  # type: ignore[no-any-return]

    def rest(self) -> Blocks:
        return self.first(sys.maxsize)

    def close(self) -> None:
        self._blocks, self._block, self.at_hand = iter(()), None, 0

    def first(self, count: int) -> Blocks:
        """Give the next `count` items, or all that are left."""
        while count > 0 and (block := self.take(count)) is not None:
            count -= len(block[0])
            yield block
            del block
