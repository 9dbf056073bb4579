"""Counting what remains of an epoch after a change, for the log."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from shardpipes._build.lengths import length_of
from shardpipes._build.tree import build
from shardpipes._changes.lanes import Lanes
from shardpipes._changes.resize import Resize
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._loader.position import LoaderPosition
from shardpipes._loader.resuming.handover import Handover
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.shard_slice import slice_to_read
from shardpipes._model.state import RankPosition
from shardpipes._model.state_notes import TAKEN, note_name, notes_in
from shardpipes._order.short_epochs import WithEpoch
from shardpipes._plan.nodes import PlanNode, nodes_of
from shardpipes._plan.planner import planned
from shardpipes._runtime.context import Context, Run
from shardpipes._runtime.node import Node, Operator, total
from shardpipes._sources.readers.read_shards import ReadShards


class SampleCount(NamedTuple):
    samples: int
    is_exact: bool


def steps_of_short_epoch(pipe: Pipe, start: LoaderPosition, world_size: int) -> int | None:
    """Return the steps that each rank has left, if `with_epoch` decides that."""
    if not any(isinstance(node.stage, WithEpoch) for node in nodes_of(pipe).walk()):
        return None
    if start.dealt and start.world_size != world_size:
        start = Handover(start, nodes_of(pipe), pipe).to(world_size)
    length = length_of(pipe, start.context(0, world_size, counted=True))
    return None if length is None else length - start.rank_positions[0].steps


def samples_left(pipe: Pipe, start: LoaderPosition) -> SampleCount | None:
    """Count the samples that all ranks have yet to read, from a position just after a change."""
    root = build(planned(nodes_of(pipe)))
    context = replace(start.context(0, 1, counted=True), lanes=0, run=Run(memo={}))
    with globals_kept():
        if start.dealt:
            lanes = next(node for node in root.walk() if isinstance(node.stage, Lanes))
            count = None if lanes.info.batched or start.rank_positions[0].steps else total(start.dealt)
            return None if count is None else SampleCount(count, is_exact=not start.exclusions.digest)
        if start.resizes:  # a record counts the items at the resize, which must therefore be single samples
            resize = next(node for node in root.walk() if isinstance(node.stage, Resize))
            count = None if resize.info.batched else resize.length(context)
            return None if count is None else SampleCount(count, is_exact=True)
        estimates: list[Node] = []
        count = _of_single_samples(root, estimates).length(context)
    return None if count is None else SampleCount(count, is_exact=not estimates)


def up_to_users_stage(graph: PlanNode, at: RankPosition) -> tuple[PlanNode, RankPosition]:
    """Nobody knows what a `compose` or `scan` has given, so count from what the first of them has taken."""
    notes, node, found = dict(reversed(list(notes_in(at.stream, TAKEN)))), graph, (graph, at)
    while len(node.inputs) == 1 and node.effect is not Effect.RENUMBERS:
        if (taken := notes.get(note_name(TAKEN, node.salt))) is not None:
            found = node.input, RankPosition(stream=taken)
        node = node.input
    return found


def _of_single_samples(node: Node, estimates: list[Node]) -> Node:
    """Return the tree without the stages that join, multiply or filter samples. Every reader has a length."""
    if isinstance(node.stage, ReadShards):
        return replace(node, stage=_CountedReader(node, estimates))
    inputs = tuple(_of_single_samples(source, estimates) for source in node.inputs)
    changes_count = node.effect is Effect.MERGES or node.drops & (Drops.BY_FUNCTION | Drops.BAD_ITEMS)
    return inputs[0] if changes_count and len(inputs) == 1 else replace(node, inputs=inputs)


@dataclass
class _CountedReader(Operator):
    """Stands in for a reader. It estimates the lengths of shards with no index from their sizes."""

    reader: Node
    estimates: list[Node]
    """The reader is added to this list if it has had to estimate."""
    behaviour = Behaviour(Effect.READS)

    def length(self, node: Node, context: Context) -> int | None:
        if (exact := self.reader.length(context)) is not None or node.input.info.endless:
            return exact
        slices = [slice_to_read(item, node.label) for item, _ in node.input.run(context)]
        counts = [one.shard.samples or (one.given.count if one.given else None) for one in slices]
        if slices and not any(counts):
            assert isinstance(self.reader.stage, ReadShards)
            counts[0] = self.reader.stage.count_by_reading(self.reader, context, slices[0].shard)[0]
        sizes = [one.shard.size or 1 for one in slices]
        known_size = sum(size for size, count in zip(sizes, counts, strict=True) if count is not None)
        samples_per_byte = sum(filter(None, counts)) / max(known_size, 1)
        self.estimates += [node] * (None in counts)
        total = 0
        for one, size, count in zip(slices, sizes, counts, strict=True):
            samples = round(size * samples_per_byte) if count is None else count
            total += samples if one.is_whole else int(one.flags(samples).sum())
        return total

    def length_varies_by_lap(self, node: Node, context: Context) -> bool:
        return self.reader.length_varies_by_lap(context)
