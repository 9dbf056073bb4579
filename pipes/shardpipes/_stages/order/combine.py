"""Stages that combine several pipes: `concat`, `mux` and `zip`."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, info_of, inputs_of, salt_of, stage_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.rewrite import flattened
from shardpipes._graph.stage import Behaviour, Drops, Effect, Stage
from shardpipes._model.item import Composite, Origin, State, Stream, load
from shardpipes._model.keyed_random import digest, mix
from shardpipes._model.state import Count
from shardpipes._model.stream_info import Kind, StreamInfo
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node, Operator
from shardpipes._stages.runtime.survey import Progress, Survey, dealt_in_turn

_LONGEST_NESTED_CHAIN = 8


@builtin
def concat(pipe: Pipe, *others: Pipe) -> Pipe:
    """Give this pipe's items, and then the items of each of the other pipes.

    >>> list(sp.from_iterable("ab").concat(sp.from_iterable("c")))
    ['a', 'b', 'c']
    """
    combined = _combine(_Concat(), pipe, others, shortest=False)
    for source in inputs_of(combined)[:-1]:
        checks.needs_an_end("concat", source, "Only the last input may be endless.")
    return _flatten_if_deep(combined)


@builtin
def mux(pipe: Pipe, *others: Pipe, shortest: bool = False) -> Pipe:
    """Take one item from each pipe in turn, until all have ended, or with `shortest` until one has.

    >>> list(sp.from_iterable("abc").mux(sp.from_iterable("X")))
    ['a', 'X', 'b', 'c']
    """
    return _combine(_Mux(shortest), pipe, others, shortest=shortest)


@builtin
def zip(pipe: Pipe, *others: Pipe, strict: bool = False) -> Pipe:
    """Make tuples of one item from each pipe, until one ends. With `strict`, all must end together.

    >>> list(sp.from_iterable("ab").zip(sp.from_iterable(range(9))))
    [('a', 0), ('b', 1)]
    """
    return _combine(_Zip(strict), pipe, others, shortest=True)


def _combine(stage: Stage, pipe: Pipe, others: tuple[Pipe, ...], *, shortest: bool) -> Pipe:
    """Make a pipe from a stage with several inputs. With `shortest`, it ends as soon as any input does."""
    for other in others:
        if not isinstance(other, Pipe):
            problem = f"expected a pipe, not {type(other).__name__}; see from_iterable."
            raise GraphError(problem, stage=stage.name)
    infos = [info_of(source) for source in (pipe, *others)]
    keeps_kind = stage.behaviour.effect is not Effect.MERGES and len({info.kind for info in infos}) == 1
    info = StreamInfo(
        kind=infos[0].kind if keeps_kind else Kind.UNKNOWN,
        endless=(all if shortest else any)(info.endless for info in infos),
        split=any(info.split for info in infos),
        shuffled=any(info.shuffled for info in infos),
        decoded=any(info.decoded for info in infos),
        counted=all(info.counted for info in infos),
        resampled=any(info.resampled for info in infos),
        batched=all(info.batched for info in infos),
        remote=any(info.remote for info in infos),
        shard_format=next((info.shard_format for info in infos if info.shard_format), None),
        device_stages=frozenset().union(*(info.device_stages for info in infos)),
    )
    return Pipe(stage, (pipe, *others), info)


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


def _salts(node: Node) -> list[int | None]:
    """Return a salt for each input. It keeps its order, but each after the first gets other random draws.

    That is why `p.zip(p)` gives two differently augmented views of each sample.
    """
    return [None, *(digest(node.salt, index) for index in range(1, len(node.inputs)))]


def _in_branch(context: Context, salt: int | None) -> Context:
    return context if salt is None else replace(context, branches=(*context.branches, salt))


def _run_salted(node: Node, salt: int | None, context: Context, state: State) -> Stream:
    """Run a node with `salt` mixed into the identities and seeds of its items, unless the salt is `None`."""
    source = node.run(_in_branch(context, salt), state)
    if salt is None:
        return source
    return (((mix(uid + salt), origin, form, data), after) for (uid, origin, form, data), after in source)


def _run_inputs(node: Node, context: Context, states: Sequence[State]) -> list[Stream]:
    inputs = builtins.zip(node.inputs, _salts(node), states, strict=True)
    return [_run_salted(source, salt, context, state) for source, salt, state in inputs]


def _input_lengths(node: Node, context: Context, salts: list[int | None]) -> list[int] | None:
    """Return the length of each input, or `None` if any of them is unknown."""
    lengths = []
    for source, salt in builtins.zip(node.inputs, salts, strict=True):
        if (length := source.length(_in_branch(context, salt))) is None:
            return None
        lengths.append(length)
    return lengths


def _survey_inputs(node: Node, by_rank: list[list[Progress]], survey: Survey) -> None:
    """Survey each input, given every rank's progress in each of them."""
    for source, ranks in builtins.zip(node.inputs, builtins.zip(*by_rank, strict=True), strict=True):
        source.survey(list(ranks), survey)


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
    behaviour = Behaviour(Effect.RENUMBERS)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        salts, (first, before) = self._salts(node), self._load_state(node, state)
        for index in range(first, len(node.inputs)):
            for item, after in _run_salted(node.inputs[index], salts[index], context, before):
                yield item, self._state(index, after)
            before = None

    def length(self, node: Node, context: Context) -> int | None:
        lengths = _input_lengths(node, context, self._salts(node))
        return None if lengths is None else sum(lengths)

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        _survey_inputs(node, [list(self._in_each_input(node, own, survey)) for own in ranks], survey)

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        (current, before), salts, count = self._load_state(node, state), self._salts(node), 0
        for source, salt in builtins.zip(node.inputs[current:], salts[current:], strict=True):
            count += source.count_after(_in_branch(context, salt), before, limit - count, survey)
            before = None
        return count

    def _in_each_input(self, node: Node, own: Progress, survey: Survey) -> Iterator[Progress]:
        (current, before), labels = self._load_state(node, own.state), own.labels
        for index, (source, salt) in enumerate(builtins.zip(node.inputs, self._salts(node), strict=True)):
            context = _in_branch(own.context, salt)
            if own.is_complete or index < current:
                yield Progress(context, is_complete=True)
            else:
                its_labels, labels = np.split(
                    labels, [source.count_after(context, before, len(labels), survey)]
                )
                yield Progress(context).at(before, its_labels)
                before = None

    def _salts(self, node: Node) -> list[int | None]:
        return _salts(node)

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
        for end, (added, _) in builtins.zip(self.listed_after(0)[::-1], self.calls[::-1], strict=True):
            index, state = node.load_state(state, ConcatState(0, None))
            if index:
                return ConcatState(end - added + index - 1, state)
        return ConcatState(0, state)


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
    behaviour = Behaviour(Effect.RENUMBERS, Drops.BY_POSITION)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        count = len(node.inputs)
        turn, ended, saved = node.load_state(state, MuxState(0, (), (None,) * count))
        states = list(saved)
        sources = _run_inputs(node, context, states)
        while len(ended) < (1 if self.shortest else count):
            index, turn = turn, (turn + 1) % count
            if index in ended:
                continue
            if (pair := next(sources[index], None)) is None:
                ended = (*ended, index)
            else:
                item, states[index] = pair
                yield item, MuxState(turn, ended, tuple(states))

    def length(self, node: Node, context: Context) -> int | None:
        if (lengths := _input_lengths(node, context, _salts(node))) is None:
            return None
        return min(lengths) * len(lengths) + lengths.index(min(lengths)) if self.shortest else sum(lengths)

    def signature(self) -> dict[str, Any]:
        return {"shortest": self.shortest}

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        if self.shortest:
            raise self.cannot_survey(node)
        _survey_inputs(node, [self._in_each_input(node, own, survey) for own in ranks], survey)

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        inputs = self._in_each_input(node, Progress(context, state), survey)
        return min(sum(_lengths_in_turn(node, inputs, limit, survey)), limit)

    def _in_each_input(self, node: Node, own: Progress, survey: Survey) -> list[Progress]:
        count = len(node.inputs)
        turn, ended, states = node.load_state(own.state, MuxState(0, (), (None,) * count))
        inputs = [
            Progress(_in_branch(own.context, salt), state, is_complete=own.is_complete or index in ended)
            for index, (salt, state) in enumerate(builtins.zip(_salts(node), states, strict=True))
        ]
        lengths = _lengths_in_turn(node, inputs, len(own.labels), survey)
        columns = np.roll(dealt_in_turn(own.labels, lengths[turn:] + lengths[:turn]), turn, axis=1)
        pairs = builtins.zip(inputs, columns.T, strict=True)
        return [one if one.is_complete else one.at(one.state, labels) for one, labels in pairs]


def _lengths_in_turn(node: Node, inputs: list[Progress], total: int, survey: Survey) -> list[int]:
    """Count each input's items, but only for as many rounds as it takes to give `total` items in turn."""
    lengths, rounds = [0] * len(inputs), 0
    while sum(lengths) < total and (not_ended := lengths.count(rounds)):
        rounds += -(-(total - sum(lengths)) // not_ended)
        lengths = [
            0 if own.is_complete else source.count_after(own.context, own.state, rounds, survey)
            for source, own in builtins.zip(node.inputs, inputs, strict=True)
        ]
    return lengths


class ZipState(tuple[State, ...]):
    """The state of `zip`, which is a tuple of the states of its inputs."""

    def fits(self, inputs: int) -> bool:
        return len(self) == inputs


class _Zipped(Composite):
    """The form of an item that holds one item of each input, and loads as a tuple of their values."""

    @staticmethod
    def load(origin: Origin, data: Any) -> tuple[Any, ...]:
        return tuple([load(item) for item in data])


@dataclass
class _Zip(Operator):
    """Puts one item of each input into a tuple, which has the identity and origin of its first item."""

    strict: bool
    name = "zip"
    behaviour = Behaviour(Effect.MERGES, Drops.BY_POSITION)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        states: Sequence[State] = node.load_state(state, ZipState([None] * len(node.inputs)))
        sources = _run_inputs(node, context, states)
        while True:
            pairs = [next(source, None) for source in sources]
            present = [pair for pair in pairs if pair is not None]
            if len(present) < len(pairs):
                if present and self.strict:
                    raise SampleError(f"input {pairs.index(None)} ended before the others.", stage=node.label)
                return
            items, states = builtins.zip(*present, strict=True)
            uid, origin, _, _ = items[0]
            yield (uid, origin, _Zipped, items), states

    def length(self, node: Node, context: Context) -> int | None:
        lengths = _input_lengths(node, context, _salts(node))
        return None if lengths is None else min(lengths)
