"""The pass that decides which random draws must differ, and which must not."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from shardpipes._graph.stage import Effect, Stage
from shardpipes._plan.nodes import PlanNode


def choose_draws(root: PlanNode) -> PlanNode:
    """Let branches draw different items with replacement, and an evaluation the same ones in every epoch."""
    if not (root.info.is_for_evaluation or root.info.resampled):
        return root
    # `p.zip(p)` is meant to pair equal items.
    zips = [node for node in root.walk() if node.effect is Effect.MERGES and len(node.inputs) > 1]
    paired = {part for node in zips for part in node.walk()}
    decisions: dict[PlanNode, dict[str, Any]] = {}
    twins: defaultdict[tuple[int, int], list[Stage]] = defaultdict(list)
    for node in root.walk():
        if root.info.is_for_evaluation and not node.inputs:
            decisions[node] = {"repeats_an_epoch": True}
        elif (seed := node.stage.seed_of_draws) is not None:
            earlier = twins[node.salt, seed]
            first = next((at for at, one in enumerate(earlier) if one is node.stage and node in paired), None)
            decisions[node] = {"earlier_twins": len(earlier) if first is None else first}
            earlier.append(node.stage)
    return root.decide(decisions)
