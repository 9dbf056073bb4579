"""The tree that runs: each node of a plan, with the operator that gives its items."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from shardpipes._graph.stage import Effect, Stage
from shardpipes._model.item import State, Stream
from shardpipes._model.state import load_state
from shardpipes._plan.nodes import PlanNode
from shardpipes._stages.runtime.context import Context

T = TypeVar("T")


class Operator(Stage):
    """A stage that runs in the planner, where it takes the items of its inputs in order."""

    def run(self, node: Node, context: Context, state: State) -> Stream:
        """Give the items that follow `state`, each with the state after it. `None` stands for the start."""
        raise NotImplementedError

    def length(self, node: Node, context: Context) -> int | None:
        """How many items a whole epoch has, or `None` if that is not known."""
        gives_each_once = node.effect in (Effect.NONE, Effect.PASSES, Effect.WRAPS) and not node.drops
        return node.input.length(context) if gives_each_once else None

    def length_varies_by_lap(self, node: Node, context: Context) -> bool:
        """Whether two laps of a `cycle` downstream may differ in length."""
        return node.is_whole_graph or any(source.length_varies_by_lap(context) for source in node.inputs)

    def spares_unwanted_items(self, node: Node) -> bool:
        """Whether it may see `Context.unwanted`, because it gives one item for each of its input's."""
        return node.effect in (Effect.NONE, Effect.DELEGATES)

    def without_guessed_length(self, node: Node) -> Node:
        """A stage whose length may be wrong returns a node that has the true length, or none."""
        return node


@dataclass(frozen=True, eq=False)
class Node(PlanNode):
    """A node of the plan, together with the operator that runs it."""

    stage: Operator
    has_length: bool = True

    def run(self, context: Context, state: State = None) -> Stream:
        """Give the node's items after `state`. Operators call this on their inputs."""
        context, state = context.with_notes_of(state)
        if context.unwanted and not self.stage.spares_unwanted_items(self):
            context = replace(context, unwanted=0)
        stream, meter = self.stage.run(self, context, state), context.run.meter
        is_timed = self.label and self.effect is not Effect.DELEGATES
        return meter.gauged(self, stream) if meter and is_timed else stream

    def load_state(self, saved: State, start: T) -> T:
        """The saved state as the named type of `start`, checked. Without a saved state it is `start`."""
        return load_state(saved, start, self.label or self.stage.name, len(self.inputs))

    def length(self, context: Context) -> int | None:
        return self.stage.length(self, context) if self.has_length else None

    def length_varies_by_lap(self, context: Context) -> bool:
        return self.stage.length_varies_by_lap(self, context)

    def with_proven_lengths(self) -> Node:
        """The same tree, whose lengths rest neither on a declaration nor on a user's function."""
        return self.transform(lambda node: node.stage.without_guessed_length(node))


def total(lengths: Iterable[int | None]) -> int | None:
    """The sum of some lengths, or `None` if any of them is not known."""
    known = 0
    for length in lengths:
        if length is None:
            return None
        known += length
    return known
