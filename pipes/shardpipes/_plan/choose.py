"""The pass that chooses the fast paths, and records why any of them does not apply.

A fast path never changes a result. One that is chosen may still meet unusual data, such as a compressed shard
or a very large sample, which it then leaves to the plain code.
"""

from __future__ import annotations

from shardpipes._formats.rows.parquet import ParquetFormat
from shardpipes._graph.item_stage import Returns
from shardpipes._graph.stage import Drops, Effect
from shardpipes._model.stream_info import Kind
from shardpipes._plan.nodes import PlanNode, Site, SplitMethod
from shardpipes._plan.place import Target
from shardpipes._plan.program import Program

INDEXED = "offsets from an index"
PACKED_REFERENCES = "packed references"
LAZY_LISTING = "lazy listing of shards"
WHOLE_BATCHES = "whole batches in one task"
FILTERED_REFERENCES = "filtering of unread samples"


def choose_fast_paths(root: PlanNode, target: Target) -> PlanNode:
    decisions = {}
    # Going from the output to the sources, this has what keeps each node's items from being packed.
    obstacles: dict[PlanNode, str | None] = {root: "no batch follows"}
    for node in reversed(list(root.walk())):
        obstacles |= dict.fromkeys(node.inputs, _obstacle_to_packing(node, obstacles[node]))
        if node.effect is Effect.READS:
            decisions[node] = {"fast_paths": _for_reader(node, obstacles[node], target)}
        elif node.program is not None:
            decisions[node] = {"fast_paths": _for_program(node, node.program)}
        elif node.split is SplitMethod.CUT_SHARDS:
            decisions[node] = {"fast_paths": {LAZY_LISTING: _obstacle_to_lazy_listing(node)}}
    return root.decide(decisions)


def _obstacle_to_packing(node: PlanNode, later_obstacle: str | None) -> str | None:
    """Packed references must reach a batch or a chunk with nobody looking at them on the way."""
    if node.batch is not None or (node.program and node.program.chunk_size):
        return None
    if node.effect in (Effect.NONE, Effect.PASSES) or (node.program and node.program.only_loads):
        return later_obstacle
    return f"{node.label} needs each sample as an item, ahead of the batch"


def _for_reader(reader: PlanNode, obstacle_to_packing: str | None, target: Target) -> dict[str, str | None]:
    assert reader.info.shard_format is not None
    offsets = [shard.offsets for node in reader.walk() for shard in node.stage.shards]
    unindexed = None if offsets and all(offsets) else "no index has the offsets of every shard"
    fast_paths = {INDEXED: reader.info.shard_format.obstacle_to_index() or unindexed}
    if fast_paths[INDEXED] is not None:  # the shards must be scanned
        fast_paths |= reader.info.shard_format.fast_paths()
    if reader.info.kind is not Kind.SAMPLES or Drops.BY_FUNCTION in reader.drops:
        obstacle_to_packing = "the samples are not grouped by a built-in rule as they are read"
    if isinstance(reader.info.shard_format, ParquetFormat):
        obstacle_to_packing = "the rows of Parquet files go through the spool"
    if target.ordering is Site.PLANNER:  # packing pays only where batches are pickled
        fast_paths[PACKED_REFERENCES] = obstacle_to_packing
    return fast_paths


def _for_program(node: PlanNode, program: Program) -> dict[str, str | None]:
    fast_paths: dict[str, str | None] = {}
    if any(step.stage.returns is Returns.VERDICT for step in program.steps):
        is_unread = program.only_filters and node.input.gives_references
        fast_paths[FILTERED_REFERENCES] = None if is_unread else "its input has been loaded already"
    if program.each is not None or node.batch is not None:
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
