"""The base of the stages by which a reading service replaces a graph that it runs elsewhere."""

from __future__ import annotations

from shardpipes._exec.tasks import pooled_plan
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.stage import Stage
from shardpipes._plan.plan import Node
from shardpipes._stages.runtime.context import Context


class StandIn(Stage):
    """It gives the graph's own items and states, so a later service can add stages as if to the graph."""

    is_graph = True
    measures = True
    defers = False
    stands_for: Pipe

    def __init__(self, pipe: Pipe) -> None:
        self.stands_for = pipe
        self._root = pooled_plan(pipe)

    def length(self, node: Node, context: Context) -> int | None:
        return self._root.length(context)

    def depends_on_functions(self, node: Node) -> bool:
        return self._root.depends_on_functions
