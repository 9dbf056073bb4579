"""Shuffles that resume without storing their buffer."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import StateError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin, definition, register
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._model.digests import item_identity
from shardpipes._model.item import Excluded, Item, State, Stream
from shardpipes._model.keyed_random import MASK, digest, draws, permutation, permuted
from shardpipes._model.state import Count
from shardpipes._model.state_notes import is_same_position, take_notes
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.earlier_exclusions import EarlierExclusions
from shardpipes._stages.runtime.node import Node, TracedByRank
from shardpipes._stages.runtime.replay_check import ReplayCheck, read_whole_input, replay_failure
from shardpipes._stages.runtime.survey import ALL, GIVEN, NOT_GIVEN, CannotSurvey, Progress, Survey, padded

_SWEEP_PERIOD = 4
"""Every fourth step takes the next slot in order, so no item waits more than four times the buffer's size."""
_COSTLY_BUFFER = 1000

Source: TypeAlias = Callable[[State], Stream]


@builtin
def detshuffle(pipe: Pipe, buffer_size: int | None = None, *, seed: int = 0) -> Pipe:
    """Shuffle through a sliding buffer of `buffer_size` items, or shuffle the whole stream if that is `None`.

    The order follows from the loader's seed and the epoch. There is one buffer for each rank, whatever
    the number of workers, and before `decode` it holds references, not bytes. To shuffle the same pipe in
    two different orders, give each shuffle its own `seed`.

    >>> sorted(sp.from_iterable(range(5)).detshuffle(3))
    [0, 1, 2, 3, 4]
    """
    size = None
    if buffer_size is None:
        checks.needs_an_end("detshuffle", pipe, "Give it a buffer_size.")
    else:
        size = checks.whole_number("detshuffle", "buffer_size", buffer_size, least=1)
    if info_of(pipe).decoded and (size is None or size > _COSTLY_BUFFER):
        warnings.warn(
            f"detshuffle({size}) after decoding keeps that many decoded items in memory, and decodes them "
            "again on resume. Before decoding it would hold only references.",
            stacklevel=3,
        )
    return add_stage(pipe, _Shuffle(size, checks.whole_number("detshuffle", "seed", seed)), shuffled=True)


register("shuffle", detshuffle, definition(detshuffle))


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


@dataclass
class _Shuffle(TracedByRank):
    """Shuffles through a buffer of `size` items, or shuffles its whole input if `size` is `None`."""

    size: int | None
    seed: int
    name = "detshuffle"
    behaviour = Behaviour(Effect.PASSES)
    changeable: ClassVar = {"buffer_size": "size", "seed": "seed"}

    def run(self, node: Node, context: Context, state: State) -> Stream:
        if node.notes_exclusions:
            return self._as_excluded_then(node, context, state)
        return self._shuffled(node, context, state, partial(node.input.run, context))

    def _shuffled(self, node: Node, context: Context, state: State, source: Source) -> Stream:
        seed, check = self._seed(node, context), ReplayCheck.of(node, context)
        if self.size is None:
            return _shuffle_whole(node, context, source, seed, node.load_state(state, 0), check)
        start = node.load_state(state, ShuffleState(0, Anchor(0, None)))
        return _shuffle_sliding(source, seed, self.size, start, check, is_selected=node.depends_on_functions)

    def _as_excluded_then(self, node: Node, context: Context, state: State) -> Stream:
        exclusions = EarlierExclusions(node, context)
        first, taken = self._held_inputs(node, state)
        if state is not None and exclusions.has_just_changed and not exclusions.sees_placeholders:
            exclusions.warn_of_held_items("since an earlier stage has made other items of them")

        def source(before: State) -> Stream:
            return exclusions.inputs(node.input.run, before, first, taken.__gt__)

        for item, after in self._shuffled(node, context, state, source):
            is_excluded = exclusions.sees_placeholders and exclusions.still_excludes(item[1][1])
            oldest = 0 if self.size is None else _first_input(self.size, *take_notes(after)[1][1])
            yield (*item[:2], Excluded, None) if is_excluded else item, exclusions.record(after, oldest)

    def _held_inputs(self, node: Node, state: State) -> tuple[int, int]:
        """Return the number of the first input that a resume reads again, and how many had been taken."""
        if state is None or self.size is None:
            return 0, 0 if state is None else ALL
        given, anchor, _ = node.load_state(state, ShuffleState(0, Anchor(0, None)))
        return _first_input(self.size, *anchor), self.size + given

    def signature(self) -> dict[str, Any]:
        return {"buffer_size": self.size, "seed": self.seed}

    def trace(self, node: Node, progress: Progress, survey: Survey) -> Progress:
        """The order depends on no item, so it is worked out for the items' numbers alone."""
        context, state, labels, _ = progress
        if state is None and not len(labels):
            return progress
        if node.depends_on_functions:  # running it verifies that those functions keep what they kept
            self._verify(node, context, state)
        seed = self._seed(node, context)
        if self.size is None:
            order = permutation(node.input.count_after(context, None, ALL, survey), seed)
            traced = np.empty(len(order), np.int32)
            traced[order] = padded(progress.labels_from(node.load_state(state, 0)), len(order))
            return progress.at(None, traced)
        start, first, taken = self._taken(node, context, state, len(labels), survey)
        if first and taken - first < start.given - start.anchor.step - self.size:
            raise replay_failure(node.label)  # the input is shorter than it was
        later = _later_outputs(seed, self.size, start, first, taken, len(labels))
        traced = np.full(taken - first, GIVEN, np.int32)
        traced[later] = NOT_GIVEN
        traced[later[: len(labels)]] = labels[: len(later)]
        return progress.at(start.anchor.input_state, traced)

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        if self.size is None:
            return min(node.input.count_after(context, None, ALL, survey) - node.load_state(state, 0), limit)
        start, _, taken = self._taken(node, context, state, limit, survey)
        return min(taken - start.given, limit)

    def _verify(self, node: Node, context: Context, state: State) -> None:
        try:
            next(self._shuffled(node, context, state, partial(node.input.run, context)), None)
        except StateError:
            if not node.notes_exclusions:
                raise
            next(node.run(context, state), None)
            problem = "it holds samples from before the excluded keys changed. Take some more steps first."
            raise CannotSurvey(problem, stage=node.label) from None

    def _seed(self, node: Node, context: Context) -> int:
        return digest(context.order_seed(node.salt), self.seed)

    def _taken(
        self, node: Node, context: Context, state: State, more: int, survey: Survey
    ) -> tuple[ShuffleState, int, int]:
        """Return a sliding shuffle's state, and how many inputs it takes up to its anchor and in all.

        The last number is for the time when it has given `more` items beyond that state.
        """
        assert self.size is not None
        start = node.load_state(state, ShuffleState(0, Anchor(0, None)))
        step, input_state = start.anchor
        first = _first_input(self.size, step, input_state)
        wanted = self.size + start.given + more - first
        return start, first, first + node.input.count_after(context, input_state, wanted, survey)


def _first_input(size: int, step: int, input_state: State) -> int:
    """Return the number of the input that follows an anchor."""
    return 0 if input_state is None else size + step


def _shuffle_whole(
    node: Node, context: Context, source: Source, seed: int, given: int, check: ReplayCheck
) -> Stream:
    """Read the whole input and permute it, leaving out the first `given` items of the result."""
    in_order, contents = read_whole_input(node.input, source(None), context, check)
    items = deque(permuted(in_order, seed)[given:])
    del in_order  # this list would keep the bytes of items that were given in the spool
    for count in range(given + 1, given + len(items) + 1):
        yield items.popleft(), check.record(count, contents)


def _shuffle_sliding(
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


def _later_outputs(
    seed: int, size: int, start: ShuffleState, first: int, taken: int, wanted: int
) -> NDArray[np.intp]:
    """Return the inputs that `_shuffle_sliding` has not given by `start`, of which `wanted` are in order.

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
