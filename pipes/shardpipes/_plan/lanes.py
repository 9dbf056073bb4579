"""The pass that decides where the lanes of a run are dealt to the ranks. See `_changes/lanes.py`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from shardpipes._graph.stage import Behaviour, Drops, Effect, ExcludeStage, ReplicateStage, SplitStage, Stage
from shardpipes._plan.nodes import PlanNode


@dataclass(eq=False)
class LanesStage(Stage):
    """The stages ahead of it run once for each lane, and those after it once for each rank."""

    count: int
    """The number of lanes that the graph names, or 0 if it is that of the ranks with which the run began."""
    name = "lanes"
    behaviour = Behaviour(Effect.PASSES)

    def signature(self) -> dict[str, Any]:
        return {"count": self.count} if self.count else {}


def lane_counts(root: PlanNode) -> set[int]:
    """Return the numbers of lanes that the splits of a graph name."""
    return {
        node.stage.lanes for node in root.walk() if isinstance(node.stage, SplitStage) and node.stage.lanes
    }


def add_lanes(root: PlanNode, count: int) -> PlanNode:
    """Deal after the last stage that remembers or drops anything, so that the ranks only batch and map.

    If the graph names its lanes, a `with_epoch` or `header` at its end still counts a rank's steps. A
    filter of batches stays with the rank too, and an endless `cycle` of them moves into the lanes.
    """
    later: list[PlanNode] = []
    node, cycle = root, None
    while True:
        is_last = count and cycle is None and not any(one.batch for one in later)
        if is_last and node.stage.counts_laps and node.info.endless:
            cycle = node
        elif (
            (is_last and node.stage.keeps_first_items)
            or not _belongs_in_lanes(node)
            or (count and _drops_batches(node))
        ):
            later.append(node if cycle is None else replace(node, info=replace(node.info, endless=True)))
        else:
            break
        node = node.input
    if cycle is not None:
        node = replace(cycle, inputs=(node,), info=replace(node.info, endless=True, mixed=False))
    node = PlanNode(LanesStage(count), (node,), node.info)
    for one in reversed(later):
        node = replace(one, inputs=(node,))
    return node


def _belongs_in_lanes(node: PlanNode) -> bool:
    return node.has_state or bool(node.drops) or isinstance(node.stage, ExcludeStage)


def _drops_batches(node: PlanNode) -> bool:
    """Whether it is a filter, or a function that may skip, of the batches that a `batch` has made."""
    return node.program is not None and not node.has_state and bool(_batch_behind(node.input))


def _batch_behind(node: PlanNode) -> PlanNode | None:
    """Return the `batch` whose batches a node gives, if it does."""
    while node.inputs and node.batch is None and node.effect is not Effect.REGROUPS:
        if not node.info.batched or (node.program is not None and node.program.fans_out):
            return None
        node = node.input
    return node if node.batch is not None else None


def stage_after_last_batch(root: PlanNode) -> PlanNode | None:
    """In a plan that names its lanes, return any stage that makes each lane form batches of its own."""
    node = root
    while not isinstance(node.stage, LanesStage):
        if node.batch is not None:
            return None
        node = node.input
    batch = _batch_behind(node.input)
    return last_with_state(node.input) if batch is not None and batch.info.split else None


def last_with_state(node: PlanNode) -> PlanNode:
    """Return the last of the user's stages that has a state. No later one reads its items again on resume."""
    while node.inputs and not (node.label and node.has_state):
        node = node.input
    return node


def can_deal_lanes_again(root: PlanNode) -> bool:
    """Whether a rank can read several lanes of a graph that names none, as quickly as it reads one."""
    return root.info.differs_by_rank and not any(
        node.is_whole_graph
        or node.stage.carries
        or node.upstream.has_object
        or node.upstream.runs_only_once
        or (Drops.BY_RANK in node.drops and not isinstance(node.stage, SplitStage))
        for node in root.walk()
    )


def keeps_its_lanes(root: PlanNode) -> bool:
    """Whether a later epoch may have more lanes than ranks, because no stage speaks of each rank."""
    return can_deal_lanes_again(root) and not any(
        isinstance(node.stage, ReplicateStage) or (node.stage.limits_items and node.info.differs_by_rank)
        for node in root.walk()
    )
