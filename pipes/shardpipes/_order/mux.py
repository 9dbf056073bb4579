"""`mux`, which takes items from several pipes in turn."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.blocks import Blocks, with_states
from shardpipes._model.item import State
from shardpipes._model.state import Count
from shardpipes._order.branches import (
    blocks_of_inputs,
    branch_salts,
    combine,
    in_branch,
    input_lengths,
    survey_inputs,
)
from shardpipes._order.schedule import Schedule
from shardpipes._order.weighted_mux import weighted_mux
from shardpipes._runtime.context import Context
from shardpipes._runtime.merge import Merge, Standing
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.survey import Progress, Survey, dealt_in_turn


@builtin
def mux(
    pipe: Pipe,
    *others: Pipe,
    shortest: bool = False,
    weights: Sequence[float] | Mapping[str, float] | Schedule | None = None,
    tokens: Callable[[Any], int] | None = None,
) -> Pipe:
    """Take one item from each pipe in turn, until all have ended, or with `shortest` until one has.

    Args:
        weights: Take the items in these proportions instead, with a number for each pipe. Directly after
            `pack` they are proportions of tokens. They hold until a pipe ends, so `cycle` each one to keep
            them. A dict also names the pipes, in their order, for `stats()`. A `Schedule` changes them
            during the run.
        tokens: A function that counts an item's tokens, so that `weights` are proportions of tokens for any
            items. It runs in the planner, so keep it cheap.

    >>> list(sp.from_iterable("abc").mux(sp.from_iterable("X")))
    ['a', 'X', 'b', 'c']
    >>> "".join(sp.from_iterable("a").cycle().mux(sp.from_iterable("B").cycle(), weights=[3, 1]).peek(8))
    'aaBaaaBa'
    """
    shortest = checks.flag(_Mux.name, "shortest", shortest)
    if weights is None and tokens is None:
        return combine(_Mux(shortest), pipe, others, shortest=shortest)
    stage = weighted_mux(weights, 1 + len(others), tokens, shortest=shortest)
    is_read = [weight > 0 for weight in stage.all_weights[-1]]
    return combine(stage, pipe, others, shortest=shortest, is_read=is_read)


class MuxState(NamedTuple):
    """The state of `mux`."""

    turn: Count
    """The number of the input that gives the next item."""
    ended: tuple[Count, ...]
    """The numbers of the inputs that have no more items."""
    input_states: tuple[State, ...]

    def fits(self, inputs: int) -> bool:
        return len(self.input_states) == inputs > max(self.turn, *self.ended, 0)


@dataclass
class _Mux(Operator):
    """Takes one item from each input in turn, and passes over the inputs that have ended."""

    shortest: bool
    name = "mux"
    counts_a_ranks_items = True
    behaviour = Behaviour(Effect.RENUMBERS, Drops.BY_POSITION)
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        count = len(node.inputs)
        turn, ended, states = node.load_state(state, MuxState(0, (), (None,) * count))
        start = Standing(tuple(int(index < turn) for index in range(count)), states, ended)
        blocks = Merge([1] * count, 0, self.shortest).blocks(blocks_of_inputs(node, context, states), start)
        return with_states(blocks, lambda at: MuxState((at.latest + 1) % count, at.ended, at.states))

    def length(self, node: Node, context: Context) -> int | None:
        if (lengths := input_lengths(node, context, branch_salts(node))) is None:
            return None
        return min(lengths) * len(lengths) + lengths.index(min(lengths)) if self.shortest else sum(lengths)

    def signature(self) -> dict[str, Any]:
        return {"shortest": self.shortest, "weights": None}

    def check_surveyable(self, node: Node) -> None:
        if self.shortest:
            raise self.cannot_survey(node)
        super().check_surveyable(node)

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        survey_inputs(node, [self._in_each_input(node, own, survey) for own in ranks], survey)

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        inputs = self._in_each_input(node, Progress(context, state), survey)
        return min(sum(_lengths_in_turn(node, inputs, limit, survey)), limit)

    def _in_each_input(self, node: Node, own: Progress, survey: Survey) -> list[Progress]:
        count = len(node.inputs)
        turn, ended, states = node.load_state(own.state, MuxState(0, (), (None,) * count))
        inputs = [
            Progress(in_branch(own.context, salt), state, is_complete=own.is_complete or index in ended)
            for index, (salt, state) in enumerate(zip(branch_salts(node), states, strict=True))
        ]
        lengths = _lengths_in_turn(node, inputs, len(own.labels), survey)
        columns = np.roll(dealt_in_turn(own.labels, lengths[turn:] + lengths[:turn]), turn, axis=1)
        pairs = zip(inputs, columns.T, strict=True)
        return [one if one.is_complete else one.at(one.state, labels) for one, labels in pairs]


def _lengths_in_turn(node: Node, inputs: list[Progress], total: int, survey: Survey) -> list[int]:
    """Count each input's items, but only for as many rounds as it takes to give `total` items in turn."""
    lengths, rounds = [0] * len(inputs), 0
    while sum(lengths) < total and (not_ended := lengths.count(rounds)):
        rounds += -(-(total - sum(lengths)) // not_ended)
        lengths = [
            0 if own.is_complete else source.count_after(own.context, own.state, rounds, survey)
            for source, own in zip(node.inputs, inputs, strict=True)
        ]
    return lengths
