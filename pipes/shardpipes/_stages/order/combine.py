"""Stages with several inputs."""

from __future__ import annotations

import builtins
import warnings
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, Recipe
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Kind, Stage, StreamInfo, total
from shardpipes._model.item import Composite, Origin, State, Stream, load
from shardpipes._model.keyed_random import digest, mix
from shardpipes._plan.plan import Node
from shardpipes._stages.order.repeat import Resample
from shardpipes._stages.runtime.context import Context

_LONGEST_NESTED_CHAIN = 8


@builtin
def concat(pipe: Pipe, *others: Pipe) -> Pipe:
    """This pipe's items, then each other's.

    >>> list(sp.from_iterable("ab").concat(sp.from_iterable("c")))
    ['a', 'b', 'c']
    """
    combined = _combined(_Concat(), pipe, others, shortest=False)
    for source in combined._inputs[:-1]:
        checks.needs_an_end("concat", source._info, "Only the last input may be.")
    return _flattened_if_deep(combined)


@builtin
def mux(pipe: Pipe, *others: Pipe, shortest: bool = False) -> Pipe:
    """One item from each pipe in turn, until all have ended, or with `shortest` until one has.

    >>> list(sp.from_iterable("abc").mux(sp.from_iterable("X")))
    ['a', 'X', 'b', 'c']
    """
    return _combined(_Mux(shortest), pipe, others, shortest=shortest)


@builtin
def zip(pipe: Pipe, *others: Pipe, strict: bool = False) -> Pipe:
    """Tuples of one item from each pipe, until one ends. With `strict` they must all end together.

    >>> list(sp.from_iterable("ab").zip(sp.from_iterable(range(9))))
    [('a', 0), ('b', 1)]
    """
    return _combined(_Zip(strict), pipe, others, shortest=True)


def _combined(stage: Stage, pipe: Pipe, others: tuple[Pipe, ...], *, shortest: bool) -> Pipe:
    for other in others:
        if not isinstance(other, Pipe):
            raise GraphError(
                f"expected a pipe, not {type(other).__name__}; see from_iterable.", stage=stage.name
            )
    infos = [source._info for source in (pipe, *others)]
    alike = not stage.merges and len({info.kind for info in infos}) == 1
    info = StreamInfo(
        kind=infos[0].kind if alike else Kind.UNKNOWN,
        endless=(all if shortest else any)(info.endless for info in infos),
        split=any(info.split for info in infos),
        shuffled=any(info.shuffled for info in infos),
        decoded=any(info.decoded for info in infos),
        counted=all(info.counted for info in infos),
        resampled=any(info.resampled for info in infos),
        batched=all(info.batched for info in infos),
        remote=any(info.remote for info in infos),
        new_compactor=next((info.new_compactor for info in infos if info.new_compactor), None),
    )
    if sum(info.resampled for info in infos) > 1:
        _warn_of_equal_draws(stage, [pipe, *others])
    return Pipe(stage, (pipe, *others), info)


def _warn_of_equal_draws(combiner: Stage, branches: list[Pipe]) -> None:
    """The draws of `resample` do not depend on its branch, and saved states rest on that."""
    earlier: dict[tuple[int, int], Pipe] = {}
    for branch in branches:
        own = {
            (part._salt, part._stage.seed): part
            for part in branch._walk()
            if isinstance(part._stage, Resample)
        }
        for key in own.keys() & earlier.keys():
            if own[key] is not earlier[key] or combiner.name != "zip":  # p.zip(p) is meant to pair equals
                warnings.warn(
                    f"stage {combiner.name}: two of its inputs resample with the same seed, so they draw the "
                    "same places in their data. Give each its own, as in resample(seed=1).",
                    stacklevel=5,
                )
                return
        earlier |= own


def _flattened_if_deep(last: Pipe) -> Pipe:
    """A long chain of `concat` calls as one stage, with the same items, that needs no deep stack."""
    first, *others = last._inputs
    if isinstance(first._stage, _ConcatChain):
        inputs, calls = [*first._inputs, *others], [*first._stage.calls, (len(others), last._salt)]
    else:
        chain = [last]
        while isinstance(chain[-1]._inputs[0]._stage, _Concat):
            chain.append(chain[-1]._inputs[0])
        if len(chain) <= _LONGEST_NESTED_CHAIN:
            return last
        inputs = [chain[-1]._inputs[0], *(other for link in chain[::-1] for other in link._inputs[1:])]
        calls = [(len(link._inputs) - 1, link._salt) for link in chain[::-1]]
    flat = Pipe(_ConcatChain(calls), tuple(inputs), last._info)
    flat._cell.epoch, flat._recipe = last._cell.epoch, Recipe("concat", inputs[0], tuple(inputs[1:]), {})
    return flat


def _branch(node: Node, index: int, context: Context, state: State) -> Stream:
    """An input in its own order, but with draws of its own: `p.zip(p)` gives two views of each sample."""
    return _keyed(node.inputs[index], digest(node.salt, index) if index else None, context, state)


def _keyed(node: Node, key: int | None, context: Context, state: State) -> Stream:
    if key is None:
        return node.run(context, state)
    source = node.run(replace(context, branches=(*context.branches, key)), state)
    return (((mix(uid + key), origin, form, data), after) for (uid, origin, form, data), after in source)


def _lengths(node: Node, context: Context) -> list[int] | None:
    lengths = [length for source in node.inputs if (length := source.length(context)) is not None]
    return lengths if len(lengths) == len(node.inputs) else None


class _Concat(Stage):
    name = "concat"

    def run(self, node: Node, context: Context, state: State) -> Stream:
        first, before = state or (0, None)
        for index in range(first, len(node.inputs)):
            for item, after in _branch(node, index, context, before if index == first else None):
                yield item, (index, after)

    def length(self, node: Node, context: Context) -> int | None:
        return total(source.length(context) for source in node.inputs)


@dataclass
class _ConcatChain(Stage):
    """Several calls of `concat`, each on the result of the one before.

    Its state is `(number of the current input, that input's state, "flat")`.
    """

    calls: list[tuple[int, int]]
    """For each call, the number of inputs that it added, and its salt."""
    name = "concat"

    def run(self, node: Node, context: Context, state: State) -> Stream:
        keys = [None, *(digest(salt, index + 1) for added, salt in self.calls for index in range(added))]
        first, before = self._place(state)
        for index in range(first, len(node.inputs)):
            for item, after in _keyed(node.inputs[index], keys[index], context, before):
                yield item, (index, after, "flat")
            before = None

    def length(self, node: Node, context: Context) -> int | None:
        return total(source.length(context) for source in node.inputs)

    def listed_after(self, inputs: int) -> list[int]:
        return list(accumulate((added for added, _ in self.calls), initial=1))[1:]

    def _place(self, state: State) -> tuple[int, State]:
        """A state of format version 1 is nested, with a pair for each call."""
        if state is None or len(state) == 3:
            return (0, None) if state is None else state[:2]
        for end, (added, _) in builtins.zip(self.listed_after(0)[::-1], self.calls[::-1], strict=True):
            index, state = state
            if index:
                return end - added + index - 1, state
        return 0, state


@dataclass
class _Mux(Stage):
    shortest: bool
    name = "mux"

    def run(self, node: Node, context: Context, state: State) -> Stream:
        count = len(node.inputs)
        turn, ended, states = state or (0, (), [None] * count)
        states = list(states)
        sources = [_branch(node, index, context, states[index]) for index in range(count)]
        while len(ended) < (1 if self.shortest else count):
            index, turn = turn, (turn + 1) % count
            if index in ended:
                continue
            pair = next(sources[index], None)
            if pair is None:
                ended = (*ended, index)
            else:
                states[index] = pair[1]
                yield pair[0], (turn, ended, tuple(states))

    def length(self, node: Node, context: Context) -> int | None:
        if (lengths := _lengths(node, context)) is None:
            return None
        return min(lengths) * len(lengths) + lengths.index(min(lengths)) if self.shortest else sum(lengths)

    def signature(self) -> dict[str, Any]:
        return {"shortest": self.shortest}


class _Zipped(Composite):
    @staticmethod
    def load(origin: Origin, data: Any) -> tuple[Any, ...]:
        return tuple([load(item) for item in data])


@dataclass
class _Zip(Stage):
    strict: bool
    name = "zip"
    merges = True
    defers = True

    def run(self, node: Node, context: Context, state: State) -> Stream:
        states = state or [None] * len(node.inputs)
        sources = [_branch(node, index, context, before) for index, before in enumerate(states)]
        while True:
            pairs = [next(source, None) for source in sources]
            present = [pair for pair in pairs if pair is not None]
            if len(present) < len(pairs):
                if present and self.strict:
                    raise SampleError(f"input {pairs.index(None)} ended before the others.", stage=node.label)
                return
            items, states = builtins.zip(*present, strict=True)
            yield (items[0][0], items[0][1], _Zipped, items), states

    def length(self, node: Node, context: Context) -> int | None:
        lengths = _lengths(node, context)
        return None if lengths is None else min(lengths)
