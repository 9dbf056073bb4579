"""The stage behind `mux(weights=)`, which takes items from several pipes in chosen proportions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from shardpipes._errors import GraphError, PipeError
from shardpipes._graph import checks
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.blocks import Blocks, Cursor, one_by_one, with_states
from shardpipes._model.item import Item, State, raise_located, view
from shardpipes._model.packed_rows import PackedRow
from shardpipes._model.state import Count
from shardpipes._model.state_notes import POSITION, SOURCES, note_name, parts_of
from shardpipes._order.branches import blocks_of_inputs, branch_salts, in_branch, survey_inputs
from shardpipes._order.merge import Merge, Standing, phase_of_rank
from shardpipes._order.repeat import CycleState
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import downloaded
from shardpipes._runtime.node import Node, Operator, total
from shardpipes._runtime.survey import Progress, Survey


def weighted_mux(weights: Any, inputs: int, tokens: Any, *, shortest: bool) -> WeightedMux:
    numbers = list(
        weights.values() if isinstance(weights, Mapping) else weights if isinstance(weights, Iterable) else ()
    )
    are_valid = all(isinstance(number, Real) and 0 <= float(number) < math.inf for number in numbers)
    if len(numbers) != inputs or not are_valid or not any(numbers):
        raise GraphError(
            f"weights must have a number of at least 0 for each of the {inputs} pipes, and one above 0, not "
            f"{weights!r}.",
            stage=WeightedMux.name,
        )
    names = map(str, weights if isinstance(weights, Mapping) else range(inputs))
    tokens = None if tokens is None else checks.function(WeightedMux.name, tokens)
    return WeightedMux(list(map(float, numbers)), tuple(names), shortest, tokens)


class Source(NamedTuple):
    """What one input has given."""

    items: Count = 0
    tokens: Count = 0
    repeats: Count = 0
    has_ended: bool = False
    input_state: State = None


class WeightedMuxState(NamedTuple):
    sources: tuple[Source, ...]

    def fits(self, inputs: int) -> bool:
        return len(self.sources) == inputs


@dataclass
class WeightedMux(Operator):
    """Always takes the next item from the input that is furthest behind its weight."""

    weights: list[float]
    names: tuple[str, ...]
    shortest: bool
    tokens: Callable[[Any], int] | None
    name = "mux"
    counts_a_ranks_items = True
    behaviour = Behaviour(Effect.RENUMBERS, Drops.BY_POSITION)
    changeable: ClassVar = {"weights": "weights"}
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        note, has_tokens = note_name(SOURCES, node.salt), self.tokens is not None or node.row_length > 0
        has_laps = [source.upstream.has_laps for source in node.inputs]
        # Finding a lap takes long, and most inputs have not moved since the last state.
        known = [(source.input_state, source.repeats) for source in self._sources(node, state)]

        def state_at(at: Standing) -> State:
            sources, counts = [], []
            for index, (name, items, tokens, after) in enumerate(
                zip(self.names, at.given, at.tokens, at.states, strict=True)
            ):
                if has_laps[index] and known[index][0] is not after:
                    known[index] = after, _lap_in(after)
                sources.append(Source(items, tokens, known[index][1], index in at.ended, after))
                counts.append((name, items, tokens if has_tokens else None, known[index][1]))
            return {POSITION: WeightedMuxState(tuple(sources)), note: counts}

        return with_states(self._merged(node, context, state), state_at)

    def length(self, node: Node, context: Context) -> int | None:
        branches = zip(node.inputs, branch_salts(node), self.weights, strict=True)
        lengths = (source.length(in_branch(context, salt)) for source, salt, weight in branches if weight)
        return None if self.shortest else total(lengths)

    def signature(self) -> dict[str, Any]:
        return {"shortest": self.shortest, "weights": self.weights, "tokens": self.tokens is not None}

    def may_change(self, key: str, earlier: Any) -> bool:
        return key == "weights" and len(earlier or ()) == len(self.weights)

    def check_surveyable(self, node: Node) -> None:
        if self.shortest:
            raise self.cannot_survey(node)
        super().check_surveyable(node)

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        survey_inputs(node, [self._in_each_input(node, own) for own in ranks], survey)

    def _in_each_input(self, node: Node, own: Progress) -> list[Progress]:
        """The order depends on the rows' tokens, so the stage runs on for as far as the labels reach."""
        labels: list[list[int]] = [[] for _ in node.inputs]
        turns = one_by_one(self._merged(node, own.context, own.state))
        for label, (_, at) in zip([] if own.is_complete else own.labels.tolist(), turns, strict=False):
            labels[at.latest].append(label)
        inputs = []
        for index, (salt, source) in enumerate(
            zip(branch_salts(node), self._sources(node, own.state), strict=True)
        ):
            progress = Progress(in_branch(own.context, salt)).at(source.input_state, labels[index])
            is_complete = source.has_ended or (own.is_complete and self.weights[index] > 0)
            inputs.append(progress._replace(is_complete=is_complete))
        return inputs

    def _sources(self, node: Node, state: State) -> list[Source]:
        return list(node.load_state(state, WeightedMuxState((Source(),) * len(node.inputs))).sources)

    def _merged(self, node: Node, context: Context, state: State) -> Blocks:
        items, tokens, _, has_ended, states = zip(*self._sources(node, state), strict=True)
        start = Standing(items, states, tuple(compress(range(len(items)), has_ended)), tokens)
        inputs = list(map(partial(_named, node), self.names, blocks_of_inputs(node, context, states)))
        if self.tokens is not None and node.info.remote:
            inputs = [downloaded(Cursor(blocks), 1) for blocks in inputs]
        merge = Merge(self.weights, phase_of_rank(context.rank, context.world_size), self.shortest)
        if self.tokens is not None or any(source.row_length for source in node.inputs):
            merge.count_tokens = partial(self._tokens_of, node)
        if node.row_length or self.tokens is not None:
            merge.usual_tokens = (lambda _: node.row_length) if self.tokens is None else _mean_tokens
        return merge.blocks(inputs, start, [index for index, weight in enumerate(self.weights) if not weight])

    def _tokens_of(self, node: Node, item: Item) -> int:
        if self.tokens is None:
            return sum(map(len, item[3].documents)) if item[2] is PackedRow else 0
        try:
            # An item counts for at least one token, or an endless pipe of empty ones would take every turn.
            return max(operator.index(self.tokens(view(item))), 1)
        except Exception as error:
            raise_located(error, node.label, item[1])


def _named(node: Node, name: str, blocks: Blocks) -> Blocks:
    try:
        yield from blocks
    except PipeError as error:
        error.args = (f"{error.args[0]} (In the source {name!r} of {node.label}.)",)
        raise


def _mean_tokens(at: Standing) -> float:
    return sum(at.tokens) / (sum(at.given) or 1) or 1


def _lap_in(state: State) -> int:
    """Return the lap of the last `cycle` in a stream, from a state that the stream has just given."""
    return next((part.lap for part in parts_of(state) if type(part) is CycleState), 0)
