"""Shuffling through a buffer that a resume can fill again, and working out that order without any items."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._model.digests import item_identity
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.keyed_random import MASK, digest, draws, permutation, permuted
from shardpipes._model.state import Count
from shardpipes._model.state_notes import is_same_position
from shardpipes._stages.runtime.replay_check import ReplayCheck

_SWEEP_PERIOD = 4
"""Every fourth step takes the next slot in order, so no item waits more than four times the buffer's size."""
Source: TypeAlias = Callable[[State], Stream]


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


def shuffle_sliding(
    source: Source, seed: int, size: int, start: ShuffleState, check: ReplayCheck, *, is_selected: bool
) -> Stream:
    """Shuffle through a buffer. Each step gives the item in one slot, and puts the next input there.

    The slot is a function of the step alone, and any `_SWEEP_PERIOD * size` steps in a row fill every slot.
    So the state needs no items, but only an anchor that is at least that many steps old. A resume rebuilds
    the buffer by running on from the anchor without giving anything. If a user's function selects the input,
    the rebuilt buffer must also have the recorded digest.
    """
    given, (step, after), saved_input = start
    inputs = source(after)
    anchors = deque([(step, after)])
    buffer: list[Any] = [] if after is None else [None] * size
    if after is None:
        for item, after in islice(inputs, size):  # noqa: B007
            buffer.append(item)
        buffer = permuted(buffer, digest(seed, "fill"))
    contents = _BufferDigest(buffer) if is_selected else None

    def verify() -> None:
        if saved_input is not None and not is_same_position(saved_input, after):
            raise check.failure()
        check.verify(contents and contents.value)

    anchor_spacing = min(max(size // 4, 8), 4096)
    while True:
        while len(anchors) > 1 and anchors[1][0] <= step - _SWEEP_PERIOD * size:
            anchors.popleft()
        anchor, end = anchors[0], step + anchor_spacing
        for slot, (item, after) in zip(
            _slots(seed, size, step, anchor_spacing).tolist(), inputs, strict=False
        ):
            outgoing: Item = buffer[slot]
            buffer[slot] = item
            step += 1
            if contents is not None:
                contents.put(slot, item)
            if step > given:
                state = step, anchor, after
                yield outgoing, state if contents is None else check.record(state, contents.value)
            elif step == given:
                verify()
        if step < end:
            break
        anchors.append((step, after))
    if given > step:
        verify()
    if given > step + len(buffer) or None in buffer:
        raise check.failure()  # the input is shorter than it was when the state was saved
    # The input has ended, so give what is left in the buffer.
    rest = deque(permuted(buffer, digest(seed, "drain")))
    buffer.clear()
    for count in range(step + 1, step + len(rest) + 1):
        outgoing = rest.popleft()
        if count > given:
            state = count, anchor, after
            yield outgoing, state if contents is None else check.record(state, contents.value)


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
    buffer[slots[:done]] = inputs[:done]  # where a slot is repeated, the last value stays
    outputs = []
    for slot, number in zip(slots[done:].tolist(), inputs[done:].tolist(), strict=True):
        outputs.append(buffer[slot])
        buffer[slot] = number
    if steps < start.given + wanted:  # the input has ended
        buffer = buffer[permutation(len(buffer), digest(seed, "drain"))][max(start.given - steps, 0) :]
    return np.concatenate([np.array(outputs, np.intp), buffer])


class _BufferDigest:
    """A digest of which item is in which slot, kept up to date at each step."""

    def __init__(self, buffer: list[Any]) -> None:
        self._weights = draws(0, 1, len(buffer)).tolist()
        self._terms = [
            0 if item is None else item_identity(item) * weight
            for item, weight in zip(buffer, self._weights, strict=True)
        ]
        self.value: int = sum(self._terms) & MASK

    def put(self, slot: int, item: Item) -> None:
        term = item_identity(item) * self._weights[slot]
        self.value = self.value + term - self._terms[slot] & MASK
        self._terms[slot] = term


def _slots(seed: int, size: int, start: int, count: int) -> NDArray[np.intp]:
    """Return the slot of the buffer that each of `count` steps uses, from step number `start` on."""
    choices, first_sweep = draws(seed, start, count), -start % _SWEEP_PERIOD
    sweeps = choices[first_sweep::_SWEEP_PERIOD]
    sweeps[:] = np.arange(len(sweeps)) + (start + first_sweep) // _SWEEP_PERIOD
    choices -= choices // np.uint64(size) * np.uint64(size)  # this is far quicker than NumPy's `%`
    return choices.view(np.int64)
