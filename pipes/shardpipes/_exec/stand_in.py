"""The base of the stages by which a reading service replaces a graph that it runs elsewhere."""

from __future__ import annotations

from shardpipes._build.tree import build
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._plan.place import Target
from shardpipes._plan.planner import make_plan
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator


class StandIn(Operator):
    """A stage that stands in for a whole graph, and yields that graph's own items and states.

    A later service can therefore add stages to it as if to the graph itself.
    """

    def __init__(self, pipe: Pipe, target: Target) -> None:
        self.stands_for = pipe
        self.plan = make_plan(pipe, target)
        self._root = build(self.plan.root)
        drops = Drops.BY_FUNCTION if self._root.depends_on_functions else Drops.NOTHING
        self.behaviour = Behaviour(Effect.DELEGATES, drops, can_run_twice=False)

    def length(self, node: Node, context: Context) -> int | None:
        return self._root.length(context)

    def without_guessed_length(self, node: Node) -> Node:
        return self._root.with_proven_lengths()
