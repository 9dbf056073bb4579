"""The pass that merges neighbouring stages, so that an item passes through as few steps as it can."""

from __future__ import annotations

from dataclasses import replace

from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.stage import BatchStage
from shardpipes._plan.nodes import FusedStages, PlanNode
from shardpipes._plan.program import Program, Step


def fuse(root: PlanNode) -> PlanNode:
    return root.transform(_fused_with_input)


def then_run(source: PlanNode, program: Program) -> PlanNode:
    """The node that runs a program on the items of `source`."""
    return PlanNode(FusedStages(program), (source,), source.info, label=program.label)


def _fused_with_input(node: PlanNode) -> PlanNode:
    if not node.inputs:
        return node
    stage, source, earlier = node.stage, node.input, node.input.program
    if isinstance(stage, ItemStage):
        step = Step(stage, node.salt, node.label)
        # Leading filters stay apart, so that what passes them is still a reference.
        if earlier is None or (earlier.only_filters and stage.returns is not Returns.VERDICT):
            return then_run(source, Program((step,)))
        return then_run(source.input, replace(earlier, steps=(*earlier.steps, step)))
    if isinstance(stage, BatchStage) and earlier is not None:
        if earlier.drops:  # which items make a batch is known only once the program has run
            return replace(node, inputs=(then_run(source.input, replace(earlier, feeds_a_batch=True)),))
        return then_run(replace(node, inputs=source.inputs), Program(each=earlier))
    if (both := stage.fused_with(source.stage)) is not None:
        return replace(source, stage=both, info=node.info, fused=(source, node))
    return node
