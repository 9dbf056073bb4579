"""Shuffling through a buffer that a resume can fill again, and working out that order without any items."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._model.blocks import Blocks, Cursor, Items, Numbered, StateAfter, joined, last_state, taken
from shardpipes._model.digests import item_identity
from shardpipes._model.item import State
from shardpipes._model.keyed_random import MASK, digest, draws, permutation
from shardpipes._model.reference_table import References, widened
from shardpipes._model.state import Count
from shardpipes._model.state_notes import is_same_position
from shardpipes._runtime.replay_check import ReplayCheck

_SWEEP_PERIOD = 4
"""Every fourth step takes the next slot in order, so no item waits more than four times the buffer's size."""
_BLOCK_LENGTH = 4096
Source: TypeAlias = Callable[[State], Blocks]


class Anchor(NamedTuple):
    """An earlier step of a sliding shuffle, from which its buffer can be filled again."""

    step: Count
    input_state: State


class ShuffleState(NamedTuple):
    """The state of a sliding shuffle. The shuffle itself writes it as a plain tuple, which is quicker."""

    given: Count
    anchor: Anchor
    latest_input_state: State = None
    """The input's state once the buffer has been rebuilt. States of format version 1 do not have it."""


def first_input(size: int, step: int, input_state: State) -> int:
    """Return the number of the input that follows an anchor."""
    return 0 if input_state is None else size + step


def latest_anchor(size: int, step: int) -> int:
    """Return the last step from which the buffer that a later step uses can be filled again."""
    return (step - _SWEEP_PERIOD * size) // _spacing(size) * _spacing(size)


def _spacing(size: int) -> int:
    return min(max(size // 4, 8), 4096)


def shuffle_sliding(
    source: Source, seed: int, size: int, start: ShuffleState, check: ReplayCheck, *, is_selected: bool
) -> Blocks:
    """Shuffle through a buffer. Each step gives the item in one slot, and puts the next input there.

    The slot is a function of the step alone, and any `_SWEEP_PERIOD * size` steps in a row fill every slot.
    So the state needs no items, but only an anchor that is at least that many steps old. A resume rebuilds
    the buffer by running on from the anchor without giving anything. If a user's function selects the input,
    the rebuilt buffer must also have the recorded digest.
    """
    given, (step, after), saved_input = start
    inputs, anchors, buffer = Cursor(source(after)), deque([(step, after)]), _Buffer(size, is_selected)
    is_whole_from = 0 if after is None else step + _SWEEP_PERIOD * size
    if after is None and (blocks := list(inputs.first(size))):
        after, first = last_state(blocks[-1]), joined([items for items, _ in blocks])
        buffer.fill(taken(first, permutation(len(first), digest(seed, "fill"))))
        del blocks, first
    input_after: StateAfter = (after,).__getitem__
    last = 0

    def verify() -> None:
        if saved_input is not None and not is_same_position(saved_input, input_after(last)):
            raise check.failure()
        check.verify(buffer.digest)

    def states(step: int, anchor: State, input_after: StateAfter, digests: list[int] | None) -> StateAfter:
        if digests is None:
            return lambda at: (step + at + 1, anchor, input_after(at))
        return lambda at: check.record((step + at + 1, anchor, input_after(at)), digests[at])

    spacing = _spacing(size)
    while True:
        while len(anchors) > 1 and anchors[1][0] <= step - _SWEEP_PERIOD * size:
            anchors.popleft()
        anchor, end = anchors[0], step + spacing
        buffer.plan(_slots(seed, size, step, spacing))
        while step < end and (block := inputs.take((given if step < given < end else end) - step)):
            count, input_after = len(block[0]), block[1]
            outgoing, digests = buffer.exchange(block[0], count)
            step, last = step + count, count - 1
            if step > given:
                yield outgoing, states(step - count, anchor, input_after, digests)
            elif step == given:
                verify()
            del block, outgoing  # their bytes may leave the spool
        if step < end:
            break
        anchors.append((step, input_after(last)))
    if given > step:
        verify()
    if given > step + len(buffer.items) or step < is_whole_from:
        raise check.failure()  # the input is shorter than it was when the state was saved
    # The input has ended, so give what is left in the buffer.
    order = permutation(len(buffer.items), digest(seed, "drain"))[max(given - step, 0) :]
    rest, buffer.items, step, after = in_order(buffer.items, order), [], max(given, step), input_after(last)
    for items in rest:
        digests = None if buffer.digest is None else [buffer.digest] * len(items)
        yield items, states(step, anchor, lambda _: after, digests)
        step += len(items)


def in_order(items: Items, order: NDArray[np.intp]) -> Iterator[Items]:
    """Give the items at these positions in short runs, and keep none that has been given."""
    length = 1 if type(items) is list else _BLOCK_LENGTH  # a list's items may each hold much of the spool
    runs = deque([taken(items, order[at : at + length]) for at in range(0, len(order), length)])
    return (runs.popleft() for _ in range(len(runs)))


def later_outputs(
    seed: int, size: int, start: ShuffleState, first: int, taken: int, wanted: int
) -> NDArray[np.intp]:
    """Return the inputs that `shuffle_sliding` has not given by `start`, of which `wanted` are in order.

    The shuffle has taken `taken` inputs, and they are numbered from the one at place `first`.
    """
    step, steps = start.anchor.step, max(taken - size, 0)
    buffer = np.full(size, -1) if first else permutation(min(size, taken), digest(seed, "fill"))
    slots, inputs = _slots(seed, size, step, steps - step), np.arange(step, steps) + size - first
    done = min(start.given, steps) - step
    buffer[slots[:done]] = inputs[:done]
    [outputs] = _exchanged(slots[done:], (buffer, inputs[done:]))
    if steps < start.given + wanted:  # the input has ended
        buffer = buffer[permutation(len(buffer), digest(seed, "drain"))][max(start.given - steps, 0) :]
    return np.concatenate([outputs, buffer])


def _exchanged(slots: NDArray[np.intp], *pairs: Sequence[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """For each buffer, put its incoming rows into their slots in turn, and give those that they replace."""
    by_slot = np.sort(slots << 32 | np.arange(len(slots)))
    repeats = (by_slot[1:] >> 32 == by_slot[:-1] >> 32).nonzero()[0]
    earlier, later = by_slot[repeats] & 0xFFFFFFFF, by_slot[repeats + 1] & 0xFFFFFFFF
    for buffer, incoming in pairs:
        outgoing = buffer.take(slots, 0)
        outgoing[later] = incoming.take(earlier, 0)
        buffer[slots] = incoming  # where a slot is repeated, the last value stays
        yield outgoing


class _Buffer:
    """The items in the slots, as arrays for as long as all that come are alike, and otherwise as a list."""

    def __init__(self, size: int, has_digest: bool) -> None:
        self.items: Any = []
        self.digest = 0 if has_digest else None
        """It stands for which item is in which slot."""
        self._size = size
        self._weights = draws(0, 1, size).tolist() if has_digest else []
        self._terms = [0] * len(self._weights)

    def fill(self, items: Items) -> None:
        if type(items) is References:
            self.items = References(items.table, items.headings)
        else:
            self.items = items if type(items) is Numbered else list(items)
        if self.digest is not None:
            self._digests(range(len(items)), items)

    def plan(self, slots: NDArray[np.intp]) -> None:
        """Set the slots of the next steps."""
        self._slots, self._done = slots, 0

    def exchange(self, incoming: Items, count: int) -> tuple[Items, list[int] | None]:
        """Return the items that these replace, and the digest after each."""
        if type(self.items) is list and not self.items:  # on resume, every slot is filled before it is read
            self.fill(taken(incoming[:1], np.zeros(self._size, np.intp)))
        items, slots = self.items, self._slots[self._done : self._done + count]
        self._done += count
        if type(items) is type(incoming) is References:
            items.table, _ = tables = widened([items.table, incoming.table])
            outgoing: Any = References(*_exchanged(slots, tables, (items.headings, incoming.headings)))
        elif type(items) is type(incoming) is Numbered and items.make is incoming.make:
            outgoing = Numbered(next(_exchanged(slots, (items.array, incoming.array))), items.make)
        else:
            self.items = items = items if type(items) is list else list(items)
            outgoing = []
            for slot, item in zip(slots.tolist(), incoming, strict=True):
                outgoing.append(items[slot])
                items[slot] = item
        return outgoing, None if self.digest is None else self._digests(slots.tolist(), incoming)

    def _digests(self, slots: Sequence[int], incoming: Items) -> list[int]:
        digests, total = [], self.digest or 0
        for at, item in enumerate(incoming):
            term = item_identity(item) * self._weights[slot := slots[at]]
            total, self._terms[slot] = total + term - self._terms[slot] & MASK, term
            digests.append(total)
        self.digest = total
        return digests


def _slots(seed: int, size: int, start: int, count: int) -> NDArray[np.intp]:
    """Return the slot of the buffer that each of `count` steps uses, from step number `start` on."""
    choices, first_sweep = draws(seed, start, count), -start % _SWEEP_PERIOD
    sweeps = choices[first_sweep::_SWEEP_PERIOD]
    sweeps[:] = np.arange(len(sweeps)) + (start + first_sweep) // _SWEEP_PERIOD
    choices -= choices // np.uint64(size) * np.uint64(size)  # this is far quicker than NumPy's `%`
    return choices.view(np.int64)
