"""The last pass, which sums up for each node what lies ahead of it, so that no stage has to look."""

from __future__ import annotations

from dataclasses import replace

from shardpipes._graph.stage import Effect, ExcludeStage, SplitStage, objects_in
from shardpipes._model.stream_info import Kind
from shardpipes._plan.exclusions import DropStage
from shardpipes._plan.nodes import PlanNode, Upstream


def sum_up(root: PlanNode) -> PlanNode:
    return root.transform(_summed_up)


def _summed_up(node: PlanNode) -> PlanNode:
    parts = zip(*(source.upstream for source in node.inputs), _of_itself(node), strict=True)
    upstream = Upstream._make(any(one) if type(one[0]) is bool else sum(one, ()) for one in parts)
    hands_on = node.effect in (Effect.NONE, Effect.PASSES, Effect.RENUMBERS)
    row_length = min(source.row_length for source in node.inputs) if hands_on else node.stage.row_length
    return replace(node, row_length=row_length, upstream=upstream)


def _of_itself(node: PlanNode) -> Upstream:
    stage, is_split = node.stage, isinstance(node.stage, SplitStage)
    changes_shards = (
        bool(node.drops or node.program) or node.info.kind is not Kind.SHARDS or node.effect is Effect.WRAPS
    )
    return Upstream(
        is_endless=node.info.endless,
        has_mixture=node.info.mixed,
        has_program=node.program is not None,
        has_object=bool(objects_in([stage])),
        has_users_iterator=node.effect in (Effect.ITERATES, Effect.OPAQUE),
        has_laps=stage.counts_laps,
        runs_only_once=not stage.behaviour.can_run_twice,
        drops_placeholders=isinstance(stage, DropStage)
        or (node.gets_placeholders and stage.drops_placeholders),
        changes_shards=changes_shards and not is_split,
        splits=(stage,) if isinstance(stage, SplitStage) else (),
        excludes=(stage,) if isinstance(stage, ExcludeStage) else (),
        holders=((node.label, node.salt),)
        if node.notes_exclusions and node.effect is Effect.ITERATES
        else (),
        damaged_shards=tuple(stage.damaged_shards),
        least_items=() if node.inputs else (stage.least_items,),
    )
