"""Reading a graph in the calling thread."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from shardpipes._core.context import Context
from shardpipes._core.fetching import fetched
from shardpipes._core.item import State, Stream, load
from shardpipes._core.plan import Node, plan
from shardpipes._core.resizing import resizable
from shardpipes._core.seeding import globals_kept
from shardpipes._core.stage import Stage
from shardpipes._traffic import traffic

if TYPE_CHECKING:
    from shardpipes._core.pipe import Pipe


def read(
    pipe: Pipe, context: Context, state: State = None, *, turn: tuple[int, int] | None = None
) -> Generator[tuple[Any, State], None, None]:
    """Values, each with the state after it. `turn=(i, n)` gives the i-th of n disjoint shares."""
    node = plan(pipe)
    if context.eras and not any(part.stage.is_graph for part in node.walk()):
        node = resizable(node)
    if turn is not None:
        node = _shared(node, _Turns(*turn))
    guard = globals_kept if any(part._stage.seeded for part in pipe._walk()) else nullcontext
    stream = fetched(node, context, state)
    counts = traffic.get() if context.run.meter is None else context.run.meter.traffic
    while True:
        token = traffic.set(counts)  # for this item alone: another loader may be read in between
        try:
            with guard():
                pair = next(stream, None)
            if pair is None:
                return
            value = load(pair[0])
        finally:
            traffic.reset(token)
        yield value, pair[1]


@dataclass
class _Turns(Stage):
    index: int
    count: int

    def run(self, node: Node, context: Context, state: State) -> Stream:
        first = self.index if state is None else self.count - 1  # a state follows one of our own
        return islice(node.input.run(context, state), first, None, self.count)


def _shared(node: Node, turns: _Turns) -> Node:
    """Take turns ahead of the last programs, so that their work is not repeated."""
    if node.program is not None:
        return replace(node, inputs=(_shared(node.input, turns),))
    return Node(turns, (node,), node.flow)
