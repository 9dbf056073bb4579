"""The stage behind `mux(weights=)`, which takes items from several pipes in chosen proportions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from shardpipes._errors import GraphError, PipeError, SampleError, summary
from shardpipes._graph import checks
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.item import Item, State, Stream, locate, view
from shardpipes._model.packed_rows import PackedRow
from shardpipes._model.state import Count
from shardpipes._model.state_notes import POSITION, SOURCES, note_name, parts_of
from shardpipes._stages.order.branches import branch_salts, in_branch, run_inputs, survey_inputs
from shardpipes._stages.order.repeat import Cycle, CycleState
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.downloads import downloading_ahead
from shardpipes._stages.runtime.node import Node, Operator, total
from shardpipes._stages.runtime.survey import Progress, Survey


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
    behaviour = Behaviour(Effect.RENUMBERS, Drops.BY_POSITION)
    changeable: ClassVar = {"weights": "weights"}

    def run(self, node: Node, context: Context, state: State) -> Stream:
        note, has_tokens = note_name(SOURCES, node.salt), self.tokens is not None or _row_length(node) > 0
        for _, item, sources in self._turns(node, context, state):
            counts = [
                (name, source.items, source.tokens if has_tokens else None, source.repeats)
                for name, source in zip(self.names, sources, strict=True)
            ]
            yield item, {POSITION: WeightedMuxState(sources), note: counts}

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
        turns = islice(self._turns(node, own.context, own.state), 0 if own.is_complete else len(own.labels))
        for (index, _, _), label in zip(turns, own.labels.tolist(), strict=False):
            labels[index].append(label)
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

    def _turns(
        self, node: Node, context: Context, state: State
    ) -> Iterator[tuple[int, Item, tuple[Source, ...]]]:
        """Give each item with the number of its input, and with what all inputs have given by then."""
        sources = self._sources(node, state)
        streams = run_inputs(node, context, [source.input_state for source in sources])
        if self.tokens is not None and node.info.remote:
            streams = list(map(downloading_ahead, streams))
        row_length = _row_length(node)
        cycles = [any(isinstance(part.stage, Cycle) for part in source.walk()) for source in node.inputs]
        # The phase differs by rank, so that a rare source does not reach all ranks at the same step.
        phase = (context.rank + 0.5) / context.world_size

        def due(index: int) -> float:
            given = sources[index].tokens if row_length or self.tokens else sources[index].items
            return (given + phase * usual_size) / self.weights[index]

        active = [
            index for index, source in enumerate(sources) if self.weights[index] and not source.has_ended
        ]
        while active:
            usual_size = _mean_tokens(sources) if self.tokens else row_length or 1
            index = min(active, key=due)
            items, tokens, *_ = source = sources[index]
            try:
                pair = next(streams[index], None)
            except PipeError as error:
                error.args = (f"{error.args[0]} (In the source {self.names[index]!r} of {node.label}.)",)
                raise
            if pair is None:
                sources[index] = source._replace(has_ended=True)
                active = [] if self.shortest else [other for other in active if other != index]
                continue
            item, after = pair
            tokens += self._tokens_of(node, item)
            sources[index] = Source(items + 1, tokens, _lap_in(after) if cycles[index] else 0, False, after)
            yield index, item, tuple(sources)

    def _tokens_of(self, node: Node, item: Item) -> int:
        if self.tokens is None:
            return sum(map(len, item[3].documents)) if item[2] is PackedRow else 0
        try:
            # An item counts for at least one token, or an endless pipe of empty ones would take every turn.
            return max(operator.index(self.tokens(view(item))), 1)
        except Exception as error:
            failure = error if isinstance(error, PipeError) else SampleError(summary(error))
            raise locate(failure, node.label, item[1]) from error


def _mean_tokens(sources: list[Source]) -> float:
    return sum(source.tokens for source in sources) / (sum(source.items for source in sources) or 1) or 1


def _row_length(node: Node) -> int:
    """Return the length of the shortest rows if all of a node's items are packed rows, and otherwise 0."""
    hands_on = node.effect in (Effect.NONE, Effect.PASSES, Effect.RENUMBERS)
    return min(map(_row_length, node.inputs)) if hands_on else node.stage.row_length


def _lap_in(state: State) -> int:
    """Return the lap of the last `cycle` in a stream, from a state that the stream has just given."""
    return next((part.lap for part in parts_of(state) if type(part) is CycleState), 0)
