"""The passes that move the reading of items behind the stages that only reorder or drop them."""

from __future__ import annotations

from dataclasses import replace

from shardpipes._graph.item_stage import Conversion, ItemStage, Returns, RowCheck
from shardpipes._graph.stage import Drops, Effect, LookUpStage
from shardpipes._plan.nodes import PlanNode, SplitMethod


def defer_look_ups(root: PlanNode) -> PlanNode:
    return root.transform(_ahead_of_look_up)


def _ahead_of_look_up(node: PlanNode) -> PlanNode:
    is_movable = _ignores_values(node) and isinstance(node.input.stage, LookUpStage)
    return _swapped_with_input(node) if is_movable else node


def defer_conversions(root: PlanNode) -> PlanNode:
    return root.transform(_ahead_of_conversion)


def _ahead_of_conversion(node: PlanNode) -> PlanNode:
    is_movable = _ignores_values(node) and isinstance(node.input.stage, Conversion)
    return _swapped_with_input(node) if is_movable else node


def defer_row_checks(root: PlanNode) -> PlanNode:
    """A broken row is skipped where it would otherwise raise, so a resume may turn skipping on."""
    return root.transform(_ahead_of_row_check)


def _ahead_of_row_check(node: PlanNode) -> PlanNode:
    if not node.inputs or not isinstance(check := node.input.stage, RowCheck):
        return node
    if isinstance(node.stage, ItemStage) and node.stage.returns is Returns.VERDICT:
        # As one more filter, it leaves the rows that pass as references.
        as_filter = replace(check, returns=Returns.VERDICT, on_all=None)
        return replace(node, inputs=(replace(node.input, stage=as_filter),))
    return (
        _swapped_with_input(node) if _ignores_values(node) and Drops.BY_POSITION not in node.drops else node
    )


def _ignores_values(node: PlanNode) -> bool:
    hands_on = node.effect in (Effect.NONE, Effect.PASSES, Effect.RENUMBERS)
    return hands_on and len(node.inputs) == 1 and node.split is not SplitMethod.CUT_SHARDS


def _swapped_with_input(node: PlanNode) -> PlanNode:
    return replace(node.input, inputs=(replace(node, inputs=node.input.inputs),), info=node.info)
