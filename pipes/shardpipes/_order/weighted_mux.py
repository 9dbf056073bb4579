"""The stage behind `mux(weights=)`, which takes items from several pipes in chosen proportions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, count
from numbers import Real
from operator import add, sub
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from shardpipes._errors import GraphError, PipeError
from shardpipes._graph import checks
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.blocks import Block, Blocks, Cursor, one_by_one, restated, with_states
from shardpipes._model.item import Item, State, raise_located, view
from shardpipes._model.ledger import Ledger
from shardpipes._model.packed_rows import PackedRow, tokens_in
from shardpipes._model.state import Count
from shardpipes._model.state_notes import POSITION, SOURCES, note_name, parts_of, take_notes
from shardpipes._order.branches import blocks_of_inputs, branch_salts, in_branch
from shardpipes._order.repeat import CycleState
from shardpipes._order.schedule import Schedule
from shardpipes._runtime.change import Adapter, CannotAdapt, Change, has_same_options
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import downloaded
from shardpipes._runtime.merge import Merge, Standing, phase_of_rank
from shardpipes._runtime.node import Node, Operator, total
from shardpipes._runtime.survey import ALL, CannotSurvey, Progress, Survey

T = TypeVar("T")
_PHASE = "phase"


def weighted_mux(weights: Any, inputs: int, tokens: Any, *, shortest: bool) -> WeightedMux:
    phases = weights.phases if isinstance(weights, Schedule) else {0: weights}
    (_, first), *later = ([start, _checked(one, inputs)] for start, one in phases.items())
    names = map(str, phases[0] if isinstance(phases[0], Mapping) else range(inputs))
    tokens = None if tokens is None else checks.function(WeightedMux.name, tokens)
    return WeightedMux(cast(list[float], first), tuple(names), shortest, tokens, later)


def _checked(weights: Any, inputs: int) -> list[float]:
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
    return list(map(float, numbers))


class Phase(NamedTuple):
    """The part of a schedule that a mux is in, with what each input had given when that began."""

    number: Count
    items: tuple[Count, ...]
    tokens: tuple[Count, ...]
    removed_items: Count = 0
    """Those of inputs that have been removed since, which a schedule counts too."""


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
    input_names: Sequence[str] = field()
    shortest: bool
    tokens: Callable[[Any], int] | None
    later: list[Any]
    """For each later phase of a schedule, the count of items at which it begins, and its weights."""
    successors: Sequence[int | None] | None = None
    inputs_today: int = 0
    """With `successors`, how many inputs it has today."""
    name = "mux"
    counts_a_ranks_items = True
    behaviour = Behaviour(Effect.RENUMBERS, Drops.BY_POSITION)
    changeable: ClassVar = {"weights": "weights", "schedule": "later"}
    gives_blocks = True

    def __post_init__(self) -> None:
        self.follows_a_schedule = bool(self.later)
        self.all_weights: list[list[float]] = [self.weights, *(weights for _, weights in self.later)]

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        note, has_tokens = (
            f"{note_name(SOURCES, node.salt)} {context.rank}",
            self.tokens is not None or node.row_length > 0,
        )
        has_laps = [source.upstream.has_laps for source in node.inputs]
        # Finding a lap takes long, and most inputs have not moved since the last state.
        known = [(source.input_state, source.repeats) for source in self._sources(node, state)]

        def state_at(place: tuple[Standing, Phase]) -> State:
            (at, phase), sources, counts = place, [], []
            for index, (name, items, tokens, after) in enumerate(
                zip(self.input_names, at.given, at.tokens, at.states, strict=True)
            ):
                items, tokens = items + phase.items[index], tokens + phase.tokens[index]
                if has_laps[index] and known[index][0] is not after:
                    known[index] = after, _lap_in(after)
                sources.append(Source(items, tokens, known[index][1], index in at.ended, after))
                counts.append((name, items, tokens if has_tokens else None, known[index][1]))
            state = {POSITION: WeightedMuxState(tuple(sources)), note: counts}
            return state | {note_name(_PHASE, node.salt): phase}

        return with_states(self._merged(node, context, state), state_at)

    def length(self, node: Node, context: Context) -> int | None:
        if self._is_ever_read != [weight > 0 for weight in self.all_weights[-1]]:
            return None
        branches = zip(node.inputs, _salts(node, context), self._is_ever_read, strict=True)
        lengths = (source.length(in_branch(context, salt)) for source, salt, is_read in branches if is_read)
        return None if self.shortest else total(lengths)

    def signature(self) -> dict[str, Any]:
        options = {"shortest": self.shortest, "weights": self.weights, "tokens": self.tokens is not None}
        return options | {"schedule": self.later} if self.later else options

    def may_change(self, key: str, earlier: Any) -> bool:
        return key == "schedule" or (key == "weights" and len(earlier or ()) == len(self.input_names))

    @property
    def _is_ever_read(self) -> list[bool]:
        return list(map(any, zip(*self.all_weights, strict=True)))

    def check_surveyable(self, node: Node) -> None:
        if self.shortest:
            raise self.cannot_survey(node)
        super().check_surveyable(node)

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        context, given = ranks[0].context, 0
        for own in ranks:
            given += sum(one.items for one in self._sources(node, own.state)) + len(own.labels)
            given += self._phase(node, own.context).removed_items
        survey.ledger.draws[context.scope(node.salt)] = _given_before_a_change(node, context) + given
        self._note_numbers(node, context, survey.ledger)
        by_input = zip(*(self._in_each_input(node, own) for own in ranks), strict=True)
        for source, place, progress in zip(node.inputs, self._places, by_input, strict=True):
            if place is not None:
                source.survey(list(progress), survey)

    def adapter(self, node: Node, earlier: Node, change: Change) -> Adapter:
        """Each input goes on from its own state. Under new weights, the inputs start level again."""
        then = cast(WeightedMux, earlier.stage)
        places = then._places
        needs_removed = any(
            place is None and is_read for place, is_read in zip(places, then._is_ever_read, strict=True)
        )
        if not node.info.endless or self.shortest or (change.is_behind and needs_removed):
            raise CannotAdapt
        then._note_numbers(earlier, change.context, change.ledger)
        salts = _salts(earlier, change.context)
        saved = [then._sources(earlier, take_notes(state)[1]) for state in change.states]
        adapters = {
            index: replace(
                change,
                context=in_branch(change.context, salts[index]),
                states=[sources[index].input_state for sources in saved],
                is_endless=True,
            ).adapter(earlier.inputs[index], node.inputs[place])
            for index, place in enumerate(places)
            if place is not None
        }

        def adapted(progress: Progress, survey: Survey) -> State:
            context, state = progress.context.with_notes_of(progress.state)
            phase, sources = then._phase(earlier, context), [Source()] * len(node.inputs)
            removed_items = phase.removed_items
            for index, source in enumerate(then._sources(earlier, state)):
                if (place := places[index]) is None:
                    removed_items += source.items
                    continue
                after = adapters[index](
                    Progress(in_branch(context, salts[index]), source.input_state), survey
                )
                sources[place] = source._replace(has_ended=False, input_state=after)
            if not has_same_options(earlier, node):
                items, tokens, *_ = zip(*sources, strict=True)
                phase = Phase(0, items, tokens, removed_items)
            return {POSITION: WeightedMuxState(tuple(sources)), note_name(_PHASE, node.salt): phase}

        return adapted

    @property
    def _places(self) -> Sequence[int | None]:
        return self.successors or range(len(self.weights))

    def _note_numbers(self, node: Node, context: Context, ledger: Ledger) -> None:
        """An input keeps the number that seeds it, wherever it stands today. A new input gets a new one."""
        *numbers, free = _numbers(node, context)
        kept, new = dict(zip(self._places, numbers, strict=True)), count(free)
        today = [
            kept[place] if place in kept else next(new) for place in range(self.inputs_today or len(numbers))
        ]
        if (today := [*today, next(new)]) != list(range(len(today))) or today != [*numbers, free]:
            ledger.branches[context.scope(node.salt)] = today

    def _phase(self, node: Node, context: Context) -> Phase:
        nothing = (0,) * len(node.inputs)
        return node.load_state(context.notes.get(note_name(_PHASE, node.salt)), Phase(0, nothing, nothing))

    def _in_each_input(self, node: Node, own: Progress) -> list[Progress]:
        """The order depends on the rows' tokens, so the stage runs on for as far as the labels reach."""
        labels: list[list[int]] = [[] for _ in node.inputs]
        turns = one_by_one(self._merged(node, own.context, own.state))
        for label, (_, (at, _)) in zip([] if own.is_complete else own.labels.tolist(), turns, strict=False):
            labels[at.latest].append(label)
        inputs = []
        for index, (salt, source) in enumerate(
            zip(
                _salts(node, own.context),
                self._sources(node, own.state),
                strict=True,
            )
        ):
            progress = Progress(in_branch(own.context, salt)).at(source.input_state, labels[index])
            is_complete = source.has_ended or (own.is_complete and self._is_ever_read[index])
            inputs.append(progress._replace(is_complete=is_complete))
        return inputs

    def _sources(self, node: Node, state: State) -> list[Source]:
        return list(node.load_state(state, WeightedMuxState((Source(),) * len(node.inputs))).sources)

    def _merged(self, node: Node, context: Context, state: State) -> Blocks:
        """Each state is a `Standing`, which counts from the start of its `Phase`, with that phase."""
        items, tokens, _, has_ended, states = zip(*self._sources(node, state), strict=True)
        nothing, phase = (0,) * len(items), self._phase(node, context)
        items, tokens = tuple(map(sub, items, phase.items)), tuple(map(sub, tokens, phase.tokens))
        at: Standing | None = Standing(items, states, tuple(compress(count(), has_ended)), tokens)
        inputs = blocks_of_inputs(node, context, states, _numbers(node, context)[:-1])
        inputs = list(map(partial(_named, node), self.input_names, self._places, inputs))
        if self.tokens is not None and node.info.remote:
            inputs = [downloaded(Cursor(blocks), 1) for blocks in inputs]
        sources = list(map(Cursor, inputs))
        for number, weights in list(enumerate(self.all_weights))[phase.number :]:
            if at is None:
                return
            if number != phase.number:
                earlier = tuple(map(add, phase.items, at.given)), tuple(map(add, phase.tokens, at.tokens))
                phase = Phase(number, *earlier, phase.removed_items)
                at = at._replace(given=nothing, tokens=nothing)
            most = self._end_of_phase(node, context, number) - sum(
                [*phase.items, *at.given, phase.removed_items]
            )
            unread = [index for index, weight in enumerate(weights) if not weight]
            at = yield from _in_phase(
                self._merge(node, context, weights).first(most, sources, at, unread), phase
            )

    def _merge(self, node: Node, context: Context, weights: list[float]) -> Merge:
        merge = Merge(weights, phase_of_rank(context.rank, context.world_size), self.shortest)
        if self.tokens is not None or any(source.row_length for source in node.inputs):
            merge.count_tokens = partial(self._tokens_of, node)
        if node.row_length or self.tokens is not None:
            merge.usual_tokens = (lambda _: node.row_length) if self.tokens is None else _mean_tokens
        return merge

    def _end_of_phase(self, node: Node, context: Context, number: int) -> int:
        """Count this lane's items up to there. Its item `k` is item `k * lanes + lane` of the run."""
        if number == len(self.later):
            return ALL
        end = self.later[number][0] - _given_before_a_change(node, context)
        return len(range(context.rank, end, context.world_size))

    def _tokens_of(self, node: Node, item: Item) -> int:
        if self.tokens is None:
            return tokens_in(item[3]) if item[2] is PackedRow else 0
        try:
            # An item counts for at least one token, or an endless pipe of empty ones would take every turn.
            return max(operator.index(self.tokens(view(item))), 1)
        except Exception as error:
            raise_located(error, node.label, item[1])


def _given_before_a_change(node: Node, context: Context) -> int:
    return context.ledger.draws.get(context.scope(node.salt), 0) if context.ledger else 0


def _in_phase(blocks: Generator[Block, None, T], phase: Phase) -> Generator[Block, None, T]:
    """Add the phase to each state, and return what the blocks' generator returns."""
    while True:
        try:
            yield restated(next(blocks), lambda _, at: (at, phase))
        except StopIteration as end:
            return cast(T, end.value)


def _numbers(node: Node, context: Context) -> list[int]:
    """Return the numbers that seed the inputs, and then the next free one."""
    changed = context.ledger and context.ledger.branches.get(context.scope(node.salt))
    return changed or list(range(len(node.inputs) + 1))


def _salts(node: Node, context: Context) -> list[int | None]:
    return branch_salts(node, _numbers(node, context)[:-1])


def _named(node: Node, name: str, place: int | None, blocks: Blocks) -> Blocks:
    if place is None:
        raise CannotSurvey(
            f"the source {name!r} has been removed, but is needed to tell which items the ranks had given. "
            "Keep it with the weight 0, and remove it when you next resume.",
            stage=node.label,
        )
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
