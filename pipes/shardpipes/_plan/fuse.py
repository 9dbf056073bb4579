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
    if isinstance(node.stage, ItemStage):
        return _with_step(node.input, Step(node.stage, node.salt, node.label))
    if isinstance(node.stage, BatchStage) and (program := _open_program(node.input)) is not None:
        return _batched(node, node.stage, program)
    if node.inputs and (both := node.stage.fused_with(node.input.stage)) is not None:
        return replace(node.input, stage=both, info=node.info, fused=(node.input, node))
    return node


def _open_program(node: PlanNode) -> Program | None:
    """The node's program, if more stages may still be fused with it."""
    return node.program if node.batch is None else None


def _with_step(source: PlanNode, step: Step) -> PlanNode:
    earlier = _open_program(source)
    if earlier is not None and _may_follow(earlier, step.stage):
        return then_run(source.input, _with_chunks_for_lists(replace(earlier, steps=(*earlier.steps, step))))
    if source.program is not None and source.batch is not None and step.stage.takes_columns:
        stacking = FusedStages(replace(source.program, stacks_results=True), source.batch)
        return then_run(replace(source, stage=stacking), Program((step,), joins_chunks=True))
    return then_run(source, _with_chunks_for_lists(Program((step,))))


def _may_follow(earlier: Program, stage: ItemStage) -> bool:
    if earlier.only_filters:  # leading filters stay apart, so that what passes them is still a reference
        return stage.returns is Returns.VERDICT
    # A chunk gives at most one value for each item.
    if stage.list_size:
        return not earlier.needs_single_items
    return not (earlier.list_size and (stage.returns is Returns.ITEMS or stage.on_each))


def _with_chunks_for_lists(program: Program) -> Program:
    return replace(program, chunk_size=program.list_size)


def _batched(node: PlanNode, batch: BatchStage, program: Program) -> PlanNode:
    source = node.input.input
    if not program.drops and not program.needs_single_items:
        # The members of each batch are known, so the batch can be made first.
        return then_run(replace(node, inputs=(source,)), Program(each=replace(program, chunk_size=0)))
    if program.only_filters or program.needs_single_items:
        return replace(node, inputs=(then_run(source, replace(program, feeds_a_batch=True)),))
    # Workers get chunks of the size of a batch, and the planner cuts what they keep into the real batches.
    stage = FusedStages(replace(program, chunk_size=max(batch.size, program.list_size)), batch)
    return PlanNode(stage, (source,), node.info, label=program.label, fused=(node.input, node))
