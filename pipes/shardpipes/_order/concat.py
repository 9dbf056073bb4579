"""`concat`, which reads several pipes one after another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, inputs_of, salt_of, stage_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.rewrite import flattened
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._model.blocks import Blocks, with_states
from shardpipes._model.item import State
from shardpipes._model.keyed_random import digest
from shardpipes._model.state import Count
from shardpipes._order.branches import (
    branch_salts,
    combine,
    in_branch,
    input_lengths,
    salted_blocks,
    survey_inputs,
)
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.noted_objects import with_own_places
from shardpipes._runtime.survey import Progress, Survey

_LONGEST_NESTED_CHAIN = 8


@builtin
def concat(pipe: Pipe, *others: Pipe) -> Pipe:
    """Give this pipe's items, and then the items of each of the other pipes.

    >>> list(sp.from_iterable("ab").concat(sp.from_iterable("c")))
    ['a', 'b', 'c']
    """
    combined = combine(_Concat(), pipe, others, shortest=False)
    for source in inputs_of(combined)[:-1]:
        checks.needs_an_end("concat", source, "Only the last input may be endless.")
    return _flatten_if_deep(combined)


def _flatten_if_deep(last: Pipe) -> Pipe:
    """Replace a long chain of `concat` calls with one stage, which needs no deep stack."""
    chain, first = [last], inputs_of(last)[0]
    while type(stage_of(first)) is _Concat:
        chain.insert(0, first)
        first = inputs_of(first)[0]
    if isinstance(earlier := stage_of(first), _ConcatChain):
        inputs, calls = list(inputs_of(first)), list(earlier.calls)
    elif len(chain) > _LONGEST_NESTED_CHAIN:
        inputs, calls = [first], []
    else:
        return last
    for link in chain:
        inputs += inputs_of(link)[1:]
        calls.append((len(inputs_of(link)) - 1, salt_of(link)))
    return flattened(last, _ConcatChain(calls), inputs)


class ConcatState(NamedTuple):
    """The state of `concat`."""

    current: Count
    """The number of the input that is being read."""
    input_state: State

    def fits(self, inputs: int) -> bool:
        return self.current < inputs


class _Concat(Operator):
    """One call of `concat`, which reads each input to its end before it starts the next."""

    name = "concat"
    counts_a_ranks_items = True
    behaviour = Behaviour(Effect.RENUMBERS)
    makes_several_passes = True
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        salts, (first, before) = self._salts(node), self._load_state(node, state)
        context = with_own_places(context)
        for index in range(first, len(node.inputs)):
            blocks = salted_blocks(node.inputs[index], salts[index], context, before)
            yield from with_states(blocks, partial(self._state, index))
            before = None

    def length(self, node: Node, context: Context) -> int | None:
        lengths = input_lengths(node, context, self._salts(node))
        return None if lengths is None else sum(lengths)

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        survey_inputs(node, [list(self._in_each_input(node, own, survey)) for own in ranks], survey)

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        (current, before), salts, count = self._load_state(node, state), self._salts(node), 0
        for source, salt in zip(node.inputs[current:], salts[current:], strict=True):
            count += source.count_after(in_branch(context, salt), before, limit - count, survey)
            before = None
        return count

    def _in_each_input(self, node: Node, own: Progress, survey: Survey) -> Iterator[Progress]:
        (current, before), labels = self._load_state(node, own.state), own.labels
        for index, (source, salt) in enumerate(zip(node.inputs, self._salts(node), strict=True)):
            context = in_branch(own.context, salt)
            if own.is_complete or index < current:
                yield Progress(context, is_complete=True)
            else:
                its_labels, labels = np.split(
                    labels, [source.count_after(context, before, len(labels), survey)]
                )
                yield Progress(context).at(before, its_labels)
                before = None

    def _salts(self, node: Node) -> list[int | None]:
        return branch_salts(node)

    def _state(self, index: int, input_state: State) -> State:
        return ConcatState(index, input_state)

    def _load_state(self, node: Node, state: State) -> ConcatState:
        return node.load_state(state, ConcatState(0, None))


@dataclass
class _ConcatChain(_Concat):
    """Several calls of `concat`, each on the result of the one before, run as one stage.

    Its state is the two fields of a `ConcatState`, followed by the word "flat".
    """

    calls: list[tuple[int, int]]
    """For each call, this has the number of inputs that the call added, and the call's salt."""

    def _salts(self, node: Node) -> list[int | None]:
        return [None, *(digest(salt, index + 1) for added, salt in self.calls for index in range(added))]

    def _state(self, index: int, input_state: State) -> State:
        return index, input_state, "flat"

    def listed_after(self, inputs: int) -> list[int]:
        return list(accumulate((added for added, _ in self.calls), initial=1))[1:]

    def _load_state(self, node: Node, state: State) -> ConcatState:
        """Load a flat state, or one of format version 1, which nests a `ConcatState` for each call."""
        if state is None or (isinstance(state, list | tuple) and len(state) == 3):
            return node.load_state(state and state[:2], ConcatState(0, None))
        for end, (added, _) in zip(self.listed_after(0)[::-1], self.calls[::-1], strict=True):
            index, state = node.load_state(state, ConcatState(0, None))
            if index:
                return ConcatState(end - added + index - 1, state)
        return ConcatState(0, state)
