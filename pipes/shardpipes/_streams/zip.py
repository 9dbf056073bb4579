"""`zip`, which makes tuples of the items of several pipes."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardpipes._errors import SampleError
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.item import Composite, Origin, State, Stream, load
from shardpipes._model.origins import made_of
from shardpipes._order.branches import branch_salts, combine, input_lengths, run_inputs
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._streams.pairing import are_parallel, check_pair


@builtin
def zip(pipe: Pipe, *others: Pipe, strict: bool | None = None) -> Pipe:
    """Make tuples of one item from each pipe, until one ends. With `strict`, all must end together.

    If the pipes read parallel sets of files, such as images and their captions, each pair is checked to be of
    one key or one line, and `strict` is the default.

    >>> list(sp.from_iterable("ab").zip(sp.from_iterable(range(9))))
    [('a', 0), ('b', 1)]
    """
    is_checked = all(isinstance(other, Pipe) for other in others) and are_parallel([pipe, *others])
    return combine(_Zip(strict, is_checked), pipe, others, shortest=True)


class ZipState(tuple[State, ...]):
    """The state of `zip`, which is a tuple of the states of its inputs."""

    def fits(self, inputs: int) -> bool:
        return len(self) == inputs


class Zipped(Composite):
    """The form of an item that holds one item of each input, and loads as a tuple of their values."""

    @staticmethod
    def load(origin: Origin, data: Any) -> tuple[Any, ...]:
        return tuple([load(item) for item in data])


@dataclass
class _Zip(Operator):
    """Puts one item of each input into a tuple, which has the identity of its first item."""

    strict: bool | None
    checks_pairs: bool
    name = "zip"
    counts_a_ranks_items = True
    behaviour = Behaviour(Effect.MERGES, Drops.BY_POSITION)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        states: Sequence[State] = node.load_state(state, ZipState([None] * len(node.inputs)))
        is_checked = self.checks_pairs and not context.is_from_an_earlier_format
        if is_checked and context.run.blank_lines is None:
            context.run.blank_lines = {}
        sources = run_inputs(node, context, states)
        while True:
            pairs = [next(source, None) for source in sources]
            present = [pair for pair in pairs if pair is not None]
            if len(present) < len(pairs):
                if present and (is_checked if self.strict is None else self.strict):
                    problem = f"input {pairs.index(None)} ended before the others, which needs strict=False."
                    raise SampleError(problem, stage=node.label)
                return
            items, states = builtins.zip(*present, strict=True)
            origins = [item[1] for item in items]
            if is_checked:
                check_pair(origins, context.run, node.label)
            yield (items[0][0], made_of(origins), Zipped, items), states

    def length(self, node: Node, context: Context) -> int | None:
        lengths = input_lengths(node, context, branch_salts(node))
        return None if lengths is None else min(lengths)
