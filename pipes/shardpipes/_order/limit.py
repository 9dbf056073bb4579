"""Stages that take a part of a stream, or declare its length."""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from typing import Any

from shardpipes._errors import GraphError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.blocks import Blocks, Cursor, part_of
from shardpipes._model.item import State
from shardpipes._model.state import ItemsSeen
from shardpipes._runtime.compaction import compacted
from shardpipes._runtime.context import Context
from shardpipes._runtime.deal import counted
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.survey import ALL


@builtin
def header(pipe: Pipe, n: int) -> Pipe:
    """Keep only the first `n` items on each rank.

    >>> list(sp.from_iterable(range(9)).header(2))
    [0, 1]
    """
    return _add_slice(pipe, "header", 0, checks.whole_number("header", "n", n), 1)


@builtin
def slice(pipe: Pipe, *bounds: int | None) -> Pipe:
    """Keep a part of the stream, as `itertools.islice` does: `slice(stop)` or `slice(start, stop[, step])`.

    >>> list(sp.from_iterable(range(9)).slice(1, None, 3))
    [1, 4, 7]
    """
    if not 1 <= len(bounds) <= 3:
        raise GraphError("expected (stop) or (start, stop[, step]).", stage="slice")
    given = builtins.slice(*bounds)
    start = 0 if given.start is None else checks.whole_number("slice", "start", given.start)
    stop = None if given.stop is None else checks.whole_number("slice", "stop", given.stop)
    step = 1 if given.step is None else checks.whole_number("slice", "step", given.step, least=1)
    return _add_slice(pipe, "slice", start, stop, step)


@builtin
def with_length(pipe: Pipe, n: int) -> Pipe:
    """Declare that `len(pipe)` is `n`. The items do not change.

    >>> len(sp.from_iterable(range(9)).filter(bool).with_length(8))
    8
    """
    return add_stage(pipe, _WithLength(checks.whole_number("with_length", "n", n)))


def _add_slice(pipe: Pipe, name: str, start: int, stop: int | None, step: int) -> Pipe:
    """Add a slice under the name of the stage that it implements: `header` or `slice`."""
    endless = info_of(pipe).endless
    return add_stage(pipe, _Slice(name, start, stop, step, endless), endless=endless and stop is None)


@dataclass
class _Slice(Operator):
    """Keeps every `step`-th item from position `start` up to position `stop`."""

    name: str
    start: int
    stop: int | None
    step: int
    input_is_endless: bool
    """An endless input always reaches `stop`, so the slice has a length even though its input has none."""
    behaviour = Behaviour(Effect.PASSES, Drops.BY_POSITION)
    counts_a_ranks_items = limits_items = True
    gives_blocks = True

    def __post_init__(self) -> None:
        self.keeps_first_items = (self.start, self.step) == (0, 1)

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        blocks = self._select(node, context, state)
        return blocks if self.step == 1 else compacted(node, blocks)

    def _select(self, node: Node, context: Context, state: State) -> Blocks:
        seen, before = node.load_state(state, ItemsSeen(0, None))
        stop = ALL if self.stop is None else self.stop
        for block in counted(Cursor(node.input.blocks(context, before)).first(stop - seen), seen):
            first = self.start - seen if seen < self.start else (self.start - seen) % self.step
            seen += len(block[0])
            if positions := range(first, len(block[0]), self.step):
                yield part_of(block, positions)
        if state is None and 0 < seen <= self.start:
            problem = f"it starts at item {self.start}, and its input ends after {seen}."
            context.run.report_at_end(node.label, f"{problem} Nothing passed.")

    def length(self, node: Node, context: Context) -> int | None:
        available = self.stop if self.input_is_endless else node.input.length(context)
        return None if available is None else len(range(available)[self.start : self.stop : self.step])

    def signature(self) -> dict[str, Any]:
        return {"start": self.start, "stop": self.stop, "step": self.step}


@dataclass
class _WithLength(Operator):
    """Passes its input on unchanged, and reports the length that the user has declared."""

    declared: int
    name = "with_length"
    counts_a_ranks_items = True
    behaviour = Behaviour(Effect.NONE)
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        return node.input.blocks(context, state)

    def length(self, node: Node, context: Context) -> int | None:
        return self.declared

    def without_guessed_length(self, node: Node) -> Node:
        return node.input

    def signature(self) -> None:
        return None
