"""The passes that decide how a stream is divided among those who read it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardpipes._graph.stage import Behaviour, Drops, Effect, SplitStage, Stage
from shardpipes._plan.lanes import add_lanes, lane_counts
from shardpipes._plan.nodes import PlanNode, SplitMethod


@dataclass(eq=False)
class ResizeStage(Stage):
    """It divides the lanes with which an epoch began into another number. Otherwise it does nothing."""

    batch_sizes: tuple[int, ...]
    """The sizes of the batches that the later stages make of its items, from the output backwards."""
    name = "resize"
    behaviour = Behaviour(Effect.PASSES)


class TurnsStage(Stage):
    """It gives every n-th item to each of the n copies of a pipe in another loader's workers."""

    name = "turns"
    behaviour = Behaviour(Effect.PASSES, Drops.BY_POSITION)


def choose_splits(root: PlanNode) -> PlanNode:
    """A list of shards on its way to a reader is cut into stretches. Any other stream is dealt item by item.

    Only a reader can take a part of a shard, and that is what makes the stretches equal.
    """
    ahead_of_readers = {split for node in root.walk() for split in splits_ahead_of(node)}
    decisions = {}
    for node in root.walk():
        if isinstance(node.stage, SplitStage):
            can_cut = node.stage.input_is_a_list and node in ahead_of_readers
            decisions[node] = {"split": SplitMethod.CUT_SHARDS if can_cut else SplitMethod.DEAL_ITEMS}
    return root.decide(decisions)


def splits_ahead_of(reader: PlanNode) -> Iterator[PlanNode]:
    """The splits whose items reach this node one by one, from right to left, if it is a reader of shards."""
    is_reader = reader.effect is Effect.READS and reader.stage.reads_parts_of_shards
    waiting = list(reader.inputs) if is_reader else []
    while waiting:
        node = waiting.pop()
        if isinstance(node.stage, SplitStage):
            yield node
        elif node.effect not in (Effect.MERGES, Effect.REGROUPS, Effect.ITERATES):
            waiting += node.inputs


def add_later_splits(root: PlanNode, *, takes_turns: bool) -> PlanNode:
    """Add the splits that no user writes. Both come as early as they can, so that no work is done twice."""
    if named := lane_counts(root):
        root = add_lanes(root, max(named))
    elif not any(node.is_whole_graph for node in root.walk()):  # such a graph is resized where it runs
        root = _with_resize(root, ())
        root = root if takes_turns else add_lanes(root, 0)
    return _with_turns(root) if takes_turns else root


def _with_resize(node: PlanNode, batch_sizes: tuple[int, ...]) -> PlanNode:
    """Deal ahead of the last stages that have no state, so that references are dealt and batched anew."""
    if node.batch is not None:
        batch_sizes = (*batch_sizes, node.batch.size)
    elif node.has_state:
        return PlanNode(ResizeStage(batch_sizes), (node,), node.info)
    return replace(node, inputs=(_with_resize(node.input, batch_sizes),))


def _with_turns(node: PlanNode) -> PlanNode:
    if node.program is None:
        return PlanNode(TurnsStage(), (node,), node.info)
    return replace(node, inputs=(_with_turns(node.input),))
