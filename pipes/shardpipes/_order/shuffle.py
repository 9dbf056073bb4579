"""Shuffles that resume without storing their buffer."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from shardpipes._changes.earlier_exclusions import EarlierExclusions
from shardpipes._errors import StateError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin, definition, register
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._model.blocks import Blocks, in_blocks, one_by_one
from shardpipes._model.item import Excluded, Item, State, Stream
from shardpipes._model.keyed_random import digest, permutation
from shardpipes._model.state_notes import take_notes
from shardpipes._order.sliding_shuffle import (
    Anchor,
    ShuffleState,
    Source,
    first_input,
    in_order,
    later_outputs,
    latest_anchor,
    shuffle_sliding,
)
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, TracedByRank
from shardpipes._runtime.replay_check import ReplayCheck, read_whole_input, replay_failure
from shardpipes._runtime.survey import ALL, GIVEN, NOT_GIVEN, CannotSurvey, Progress, Survey, padded

_COSTLY_BUFFER = 1000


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


@dataclass
class _Shuffle(TracedByRank):
    """Shuffles through a buffer of `size` items, or shuffles its whole input if `size` is `None`."""

    size: int | None
    seed: int
    name = "detshuffle"
    behaviour = Behaviour(Effect.PASSES)
    reorders = True
    changeable: ClassVar = {"buffer_size": "size", "seed": "seed"}
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        if node.notes_exclusions:
            return in_blocks(self._as_excluded_then(node, context, state))
        return self._shuffled(node, context, state, partial(node.input.blocks, context))

    def _shuffled(self, node: Node, context: Context, state: State, source: Source) -> Blocks:
        seed, check = self._seed(node, context), ReplayCheck.of(node, context)
        if self.size is None:
            return _shuffle_whole(node, context, source, seed, node.load_state(state, 0), check)
        start = node.load_state(state, ShuffleState(0, Anchor(0, None)))
        shuffle = partial(shuffle_sliding, seed=seed, size=self.size, start=start)
        is_shifted = node.upstream.drops_placeholders and not node.notes_exclusions
        if state is not None and check.saved is None and is_shifted:
            # The state has no digest, so it is from before there was an `exclude`.
            as_then, earlier = replace(context, excluded=frozenset()), _Recorder.of(node, context)
            next(shuffle(partial(node.input.blocks, as_then), check=earlier, is_selected=True), None)
            check.saved = earlier.saved
        return shuffle(source, check=check, is_selected=node.depends_on_functions or check.saved is not None)

    def _as_excluded_then(self, node: Node, context: Context, state: State) -> Stream:
        exclusions = EarlierExclusions(node, context)
        first, taken = self._held_inputs(node, state)

        def source(before: State) -> Blocks:
            return in_blocks(exclusions.inputs(node.input.run, before, first, taken.__gt__))

        for item, after in one_by_one(self._shuffled(node, context, state, source)):
            kept: Item | None = item
            if not exclusions.now.sees_placeholders:
                kept = exclusions.without_excluded(item, node.info.kind)
            elif (key := exclusions.key_for(item[1])) is not None:
                kept = (*item[:2], Excluded, key)
            oldest = 0 if self.size is None else first_input(self.size, *take_notes(after)[1][1])
            if kept is not None:
                yield kept, exclusions.record(after, oldest)

    def _held_inputs(self, node: Node, state: State) -> tuple[int, int]:
        """Return the number of the first input that a resume reads again, and how many had been taken."""
        if state is None or self.size is None:
            return 0, 0 if state is None else ALL
        given, anchor, _ = node.load_state(state, ShuffleState(0, Anchor(0, None)))
        return first_input(self.size, *anchor), self.size + given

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
        later = later_outputs(seed, self.size, start, first, taken, len(labels))
        traced = np.full(taken - first, GIVEN, np.int32)
        traced[later] = NOT_GIVEN
        traced[later[: len(labels)]] = labels[: len(later)]
        return progress.at(start.anchor.input_state, traced)

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        if self.size is None:
            return min(node.input.count_after(context, None, ALL, survey) - node.load_state(state, 0), limit)
        start, _, taken = self._taken(node, context, state, limit, survey)
        return min(taken - start.given, limit)

    def skipped(self, node: Node, context: Context, state: State, count: int) -> tuple[State, int]:
        """The state needs only an anchor from which the buffer can be filled again."""
        if self.size is None or node.depends_on_functions:
            return super().skipped(node, context, state, count)
        given, anchor, _ = node.load_state(state, ShuffleState(0, Anchor(0, None)))
        first = first_input(self.size, *anchor)
        wanted = self.size + given + count - first
        taken = first + node.input.skipped(context, anchor.input_state, wanted)[1]
        passed = min(taken - given, count)
        if (step := latest_anchor(self.size, min(given + passed, taken - self.size))) > anchor.step:
            anchor = Anchor(
                step, node.input.skipped(context, anchor.input_state, self.size + step - first)[0]
            )
        return ShuffleState(given + passed, anchor), passed

    def _verify(self, node: Node, context: Context, state: State) -> None:
        try:
            next(self._shuffled(node, context, state, partial(node.input.blocks, context)), None)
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
        first = first_input(self.size, step, input_state)
        wanted = self.size + start.given + more - first
        return start, first, first + node.input.count_after(context, input_state, wanted, survey)


class _Recorder(ReplayCheck):
    """It takes what the stage finds on resume for what had been saved."""

    def verify(self, found: Any) -> None:
        self.saved = found


def _shuffle_whole(
    node: Node, context: Context, source: Source, seed: int, given: int, check: ReplayCheck
) -> Blocks:
    """Read the whole input and permute it, leaving out the first `given` items of the result."""
    everything, contents = read_whole_input(node.input, source(None), context, check)
    runs = in_order(everything, permutation(len(everything), seed)[given:])
    del everything  # this would keep the bytes of items that were given in the spool

    def state_after(earlier: int, position: int) -> State:
        return check.record(earlier + position + 1, contents)

    for items in runs:
        yield items, partial(state_after, given)
        given += len(items)
