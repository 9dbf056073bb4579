"""Reading a graph in the calling thread."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from shardpipes._errors import StateError
from shardpipes._graph.stage import Stage
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.item import State, Stream, load
from shardpipes._plan.plan import Gather, Node, plan
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.downloads import fetched
from shardpipes._stages.runtime.resize import resizable
from shardpipes._traffic import traffic

if TYPE_CHECKING:
    from shardpipes._graph.pipe import Pipe


def read(
    pipe: Pipe, context: Context, state: State = None, *, turn: tuple[int, int] | None = None
) -> Generator[tuple[Any, State], None, None]:
    """Values, each with the state after it. `turn=(i, n)` gives the i-th of n disjoint shares."""
    node = plan(pipe)
    context.run.needs_origins = not node.stage.is_graph
    if context.resizes:
        _check_that_it_can_be_resized(node)
        node = resizable(node)
    if turn is not None:
        node = _shared(node, _Turns(*turn))
        context.run.takes_turns = True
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


def _check_that_it_can_be_resized(node: Node) -> None:
    """A graph that runs elsewhere is dealt anew over there, by the states and steps of its own items."""
    if not any(part.stage.is_graph for part in node.walk()):
        return
    while not node.stage.is_graph:
        if not node.stage.stateless or isinstance(node.stage, Gather) or node.stage.selects_by_function:
            raise StateError(
                "a reading service adds it after the service that has the workers, and such a graph cannot "
                "finish an epoch on another number of ranks. Put that service ahead of the one with the "
                'workers, or load the state with on_resize="restart_epoch".',
                stage=node.program.label if node.program else node.label,
            )
        node = node.input


@dataclass
class _Turns(Stage):
    index: int
    count: int

    def run(self, node: Node, context: Context, state: State) -> Stream:
        if context.run.trial is not None:
            return node.input.run(context, state)
        first = self.index if state is None else self.count - 1  # a state follows one of our own
        return islice(node.input.run(context, state), first, None, self.count)


def _shared(node: Node, turns: _Turns) -> Node:
    """Take turns ahead of the last programs, so that their work is not repeated."""
    if node.program is not None:
        return replace(node, inputs=(_shared(node.input, turns),))
    return Node(turns, (node,), node.info)
