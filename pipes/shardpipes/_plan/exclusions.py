"""The passes that place `exclude`, so that it reads no sample and moves no other.

An excluded sample is found as soon as it is listed, ahead of any stage that would read it. But dropping it
there would change the order of a shuffle further on, and with it every saved position. So it is first
replaced with a *placeholder*, and that is dropped after the last stage whose order it matters to.
"""

from __future__ import annotations

from dataclasses import replace

from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.stage import Behaviour, Drops, Effect, ExcludeStage, Stage
from shardpipes._model.stream_info import Kind
from shardpipes._model.traversal import fold
from shardpipes._plan.lanes import LanesStage
from shardpipes._plan.nodes import PlanNode, SplitMethod

_HAND_ON_SAMPLES = Effect.NONE, Effect.PASSES, Effect.RENUMBERS, Effect.WRAPS


class DropStage(Stage):
    """It drops the placeholders of excluded samples."""

    name = "drop excluded"
    behaviour = Behaviour(Effect.PASSES, Drops.BY_FUNCTION)


def exclude_early(root: PlanNode) -> PlanNode:
    """Move each `exclude` ahead of the stages that read samples."""
    return root.transform(lambda n: _ahead_of_reading(n.input, n) if isinstance(n.stage, ExcludeStage) else n)


def _ahead_of_reading(node: PlanNode, exclude: PlanNode) -> PlanNode:
    if node.info.shard_format is None:
        return node
    if _gives_unread_samples(node):
        return replace(exclude, inputs=(node,), info=node.info)
    return replace(node, inputs=tuple(_ahead_of_reading(source, exclude) for source in node.inputs))


def _gives_unread_samples(node: PlanNode) -> bool:
    if node.info.kind is not Kind.SAMPLES or not node.inputs:
        return False
    if node.effect is Effect.READS or node.input.info.kind is Kind.MEMBERS:
        return True
    is_filter = isinstance(node.stage, ItemStage) and node.stage.returns is Returns.VERDICT
    return (is_filter or node.effect in _HAND_ON_SAMPLES) and all(map(_gives_unread_samples, node.inputs))


def drop_placeholders_late(root: PlanNode) -> PlanNode:
    """Drop placeholders after the last stage that needs them. A stage such as `pack` drops its own."""
    if not any(isinstance(node.stage, ExcludeStage) for node in root.walk()):
        return root
    is_wanted = {root: False}  # whether the stage after this one needs placeholders
    for node in reversed(list(root.walk())):
        needs = node.stage.drops_placeholders or (
            _hands_them_on(node) and (node.has_state or is_wanted[node])
        )
        is_wanted |= dict.fromkeys(node.inputs, needs)

    def placed(node: PlanNode, inputs: tuple[tuple[PlanNode, bool], ...]) -> tuple[PlanNode, bool]:
        gets = any(gives for _, gives in inputs)
        new = replace(node, inputs=tuple(source for source, _ in inputs), gets_placeholders=gets)
        gives = isinstance(node.stage, ExcludeStage) or (gets and not node.stage.drops_placeholders)
        return (
            (PlanNode(DropStage(), (new,), node.info), False)
            if gives and not is_wanted[node]
            else (new, gives)
        )

    return _with_notes(fold(root, lambda node: node.inputs, placed)[0])


def _with_notes(root: PlanNode) -> PlanNode:
    """Mark the nodes whose items no longer stand one for one for the samples that `exclude` has seen.

    Ahead of a split in turn none is marked, since all ranks must have the very same stream there.
    """
    excludes, shifted = set[PlanNode](), set[PlanNode]()
    for node in root.walk():
        if isinstance(node.stage, ExcludeStage) or not excludes.isdisjoint(node.inputs):
            excludes.add(node)
            if node.drops & (Drops.BY_FUNCTION | Drops.BAD_ITEMS) or not shifted.isdisjoint(node.inputs):
                shifted.add(node)
        if node.split is SplitMethod.DEAL_ITEMS:
            shifted -= set(node.input.walk())
    return root.decide({node: {"notes_exclusions": True} for node in shifted})


def _hands_them_on(node: PlanNode) -> bool:
    if node.program is not None or node.stage.keeps_placeholders:
        return True
    is_limited = node.effect is Effect.PASSES and Drops.BY_POSITION in node.drops  # as `with_epoch` is
    counts_items = is_limited or isinstance(node.stage, LanesStage)
    return node.effect in (Effect.NONE, Effect.PASSES, Effect.RENUMBERS) and not counts_items
