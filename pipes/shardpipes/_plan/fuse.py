"""The pass that merges neighbouring stages, so that an item passes through as few steps as it can."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.stage import BatchStage
from shardpipes._plan.nodes import FusedStages, PlanNode
from shardpipes._plan.program import Program, Step

_DOCUMENTS_IN_A_CHUNK = 64


def fuse(root: PlanNode, *, has_workers: bool) -> PlanNode:
    return root.transform(partial(_fused_with_input, has_workers))


def then_run(source: PlanNode, program: Program) -> PlanNode:
    """The node that runs a program on the items of `source`."""
    return PlanNode(FusedStages(program), (source,), source.info, label=program.label)


def _fused_with_input(has_workers: bool, node: PlanNode) -> PlanNode:
    if isinstance(node.stage, ItemStage):
        return _with_step(node.input, Step(node.stage, node.salt, node.label))
    if isinstance(node.stage, BatchStage) and (program := node.input.program) is not None:
        return _batched(node, node.stage, program)
    if node.stage.joins_inputs is not None and not node.input.info.batched:
        return replace(node, inputs=(_giving_documents(node.input, node.stage.joins_inputs, has_workers),))
    if node.inputs and (both := node.stage.fused_with(node.input.stage)) is not None:
        return replace(node.input, stage=both, info=node.info, fused=(node.input, node))
    return node


def _giving_documents(source: PlanNode, join: Callable[[Any], Any], has_workers: bool) -> PlanNode:
    """Have the workers measure the documents for `pack`, unless an index has their lengths."""
    program, shard_format = source.program, source.info.shard_format
    if source.gives_references and shard_format is not None and not shard_format.holds_tokens:
        return then_run(source, Program(chunk_size=_DOCUMENTS_IN_A_CHUNK, joins_documents=join))
    if program is None or program.only_filters or program.needs_single_items:
        return source
    if not (has_workers or program.chunk_size or program.is_unobservable):
        return source  # here a user's function runs on an item only when that is wanted
    size = program.chunk_size or _DOCUMENTS_IN_A_CHUNK
    return then_run(source.input, replace(program, chunk_size=size, joins_documents=join))


def _with_step(source: PlanNode, step: Step) -> PlanNode:
    earlier = source.program
    if earlier is not None and _may_follow(earlier, step.stage):
        return then_run(source.input, _with_chunks_for_lists(replace(earlier, steps=(*earlier.steps, step))))
    chunks = source.input.program if source.batch is not None else None
    if chunks is not None and chunks.chunk_size and step.stage.takes_columns:
        stacking = then_run(source.input.input, replace(chunks, stacks_results=True))
        return then_run(replace(source, inputs=(stacking,)), Program((step,), joins_chunks=True))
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
    if not program.only_filters and not program.needs_single_items:
        # Workers send back what they keep of each batch's worth of items, and `batch` cuts the real ones.
        program = replace(program, chunk_size=max(batch.size, program.list_size))
    return replace(node, inputs=(then_run(source, replace(program, feeds_a_batch=True)),))
