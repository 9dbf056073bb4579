"""The pass that cuts large files into sections ahead of their shuffle, as their reader has worked out."""

from __future__ import annotations

from dataclasses import dataclass

from shardpipes._graph.stage import Behaviour, Effect, SplitStage, Stage
from shardpipes._model.ledger import from_text
from shardpipes._plan.nodes import PlanNode


@dataclass(eq=False)
class SectionsStage(Stage):
    """`Sections` in `_formats` explains the fields."""

    sizes: dict[int, list[int]]
    offsets: dict[str, str | None]
    name = "sections"
    behaviour = Behaviour(Effect.PASSES)


def shuffled_list(shards: PlanNode) -> PlanNode | None:
    """Return the source of a list of shards that is shuffled, and otherwise only split or repeated."""
    node = shards
    while node.stage.is_a_shuffle or node.stage.counts_laps or isinstance(node.stage, SplitStage):
        node = node.input
    return node if shards.info.shuffled and node.stage.shards and not node.info.mixed else None


def cut_into_sections(root: PlanNode) -> PlanNode:
    """Files that a `zip` reads side by side stay whole, since their sections need not match."""
    zips = [node for node in root.walk() if node.effect is Effect.MERGES and len(node.inputs) > 1]
    paired, decisions = {part for node in zips for part in node.walk()}, {}
    for reader in root.walk():
        stage = reader.stage
        if not stage.sections or reader in paired or (source := shuffled_list(reader.input)) is None:
            continue
        if reader.info.shard_format is not None and not reader.info.shard_format.obstacle_to_index():
            cut = SectionsStage(from_text(stage.sections, dict[int, list[int]]), stage.section_offsets)
            decisions[source] = {"stage": cut, "inputs": (source,), "label": "", "salt": 0}
    return root.decide(decisions) if decisions else root
