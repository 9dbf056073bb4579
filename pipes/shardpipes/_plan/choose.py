"""The pass that chooses the fast paths, and records why any of them does not apply.

A fast path never changes a result. One that is chosen may still meet unusual data, such as a compressed shard
or a very large sample, which it then leaves to the plain code.
"""

from __future__ import annotations

from dataclasses import replace

from shardpipes._graph.item_stage import Returns
from shardpipes._graph.stage import Effect
from shardpipes._plan.nodes import PlanNode, SplitMethod
from shardpipes._plan.program import Program

INDEXED = "offsets from an index"
LAZY_LISTING = "lazy listing of shards"
WHOLE_BATCHES = "whole batches in one task"
FILTERED_REFERENCES = "filtering of unread samples"


def choose_fast_paths(root: PlanNode) -> PlanNode:
    def chosen(node: PlanNode) -> PlanNode:
        if node.effect is Effect.READS:
            return replace(node, fast_paths=_for_reader(node))
        if node.program is not None:
            return replace(node, fast_paths=_for_program(node, node.program))
        if node.split is SplitMethod.CUT_SHARDS:
            return replace(node, fast_paths={LAZY_LISTING: _obstacle_to_lazy_listing(node)})
        return node

    return root.transform(chosen)


def _for_reader(reader: PlanNode) -> dict[str, str | None]:
    assert reader.info.shard_format is not None
    offsets = [shard.offsets for node in reader.walk() for shard in node.stage.shards]
    unindexed = None if offsets and all(offsets) else "no index has the offsets of every shard"
    fast_paths = {INDEXED: reader.info.shard_format.obstacle_to_index() or unindexed}
    if fast_paths[INDEXED] is not None:  # the shards must be scanned
        fast_paths |= reader.info.shard_format.fast_paths()
    return fast_paths


def _for_program(node: PlanNode, program: Program) -> dict[str, str | None]:
    fast_paths: dict[str, str | None] = {}
    if any(step.stage.returns is Returns.VERDICT for step in program.steps):
        is_unread = program.only_filters and node.input.gives_references
        fast_paths[FILTERED_REFERENCES] = None if is_unread else "its input has been loaded already"
    if program.each is not None or (program.chunk_size and program.feeds_a_batch):
        fast_paths[WHOLE_BATCHES] = None
    elif program.feeds_a_batch and not program.only_filters:
        step = next(
            step for step in program.steps if step.stage.returns is Returns.ITEMS or step.stage.on_each
        )
        reason = "works on each item of a list" if step.stage.on_each else "may give several items for one"
        fast_paths[WHOLE_BATCHES] = f"{step.label} {reason}"
    elif program.steps and not program.only_filters and not node.info.batched and not program.chunk_size:
        fast_paths[WHOLE_BATCHES] = "batch does not follow directly"
    return fast_paths


def _obstacle_to_lazy_listing(split: PlanNode) -> str | None:
    if any(node.info.mixed for node in split.walk()):
        return "each source of a mixture is split by itself"
    programs = [node.label for node in split.walk() if node.program]
    return f"{programs[0]} runs on the names of the shards" if programs else None
