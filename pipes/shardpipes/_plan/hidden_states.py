"""The pass that finds the stages of the user's whose own states a later stage cannot keep between epochs."""

from __future__ import annotations

from shardpipes._graph.stage import Drops, Effect
from shardpipes._plan.nodes import PlanNode


def mark_hidden_states(root: PlanNode) -> PlanNode:
    hidden_by: dict[PlanNode, str | None] = {root: None}
    for node in reversed(list(root.walk())):
        for source in node.inputs:
            hidden_by[source] = node.label if _hides_its_input(node) else hidden_by[node]
    users = {node: label for node, label in hidden_by.items() if label and node.effect is Effect.ITERATES}
    return root.decide({node: {"state_hidden_by": label} for node, label in users.items()}) if users else root


def _hides_its_input(node: PlanNode) -> bool:
    """Whether its state may lack the latest state of an input, or a resume may not read that to its end."""
    is_cut_short = Drops.BY_POSITION in node.drops and not node.stage.carries
    holds_items = node.effect in (Effect.ITERATES, Effect.REGROUPS, Effect.WRAPS, Effect.READS)
    is_whole_shuffle = (node.stage.signature() or {}).get("buffer_size", 0) is None
    return len(node.inputs) > 1 or is_cut_short or holds_items or is_whole_shuffle
