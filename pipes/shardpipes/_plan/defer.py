"""The pass that moves the reading of a dataset's items behind the stages that only reorder or drop them."""

from __future__ import annotations

from dataclasses import replace

from shardpipes._graph.stage import Effect, LookUpStage
from shardpipes._plan.nodes import PlanNode, SplitMethod


def defer_look_ups(root: PlanNode) -> PlanNode:
    return root.transform(_ahead_of_look_up)


def _ahead_of_look_up(node: PlanNode) -> PlanNode:
    ignores_values = node.effect in (Effect.NONE, Effect.PASSES, Effect.RENUMBERS)
    if not ignores_values or len(node.inputs) != 1 or node.split is SplitMethod.CUT_SHARDS:
        return node
    if not isinstance(node.input.stage, LookUpStage):
        return node
    return replace(node.input, inputs=(replace(node, inputs=node.input.inputs),), info=node.info)
