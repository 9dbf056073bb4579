"""Turning a plan into the tree that runs it."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from shardpipes._graph.stage import ExcludeStage, Stage
from shardpipes._model.traversal import fold
from shardpipes._plan.exclusions import DropStage
from shardpipes._changes.lanes import Lanes
from shardpipes._plan.lanes import LanesStage
from shardpipes._plan.nodes import FusedStages, PlanNode
from shardpipes._runtime.sections import CutIntoSections
from shardpipes._plan.sections import SectionsStage
from shardpipes._plan.split import ResizeStage, TurnsStage
from shardpipes._plan.users_objects import NoteObjectsStage
from shardpipes._runtime.deal import TakeTurns
from shardpipes._runtime.node import Node
from shardpipes._runtime.noted_objects import NoteObjects
from shardpipes._changes.placeholders import DropPlaceholders, Exclude
from shardpipes._changes.resize import Resize
from shardpipes._tasks.run_program import RunProgram


def build(root: PlanNode) -> Node:
    def runnable(node: PlanNode, inputs: tuple[Node, ...]) -> Node:
        decided: dict[str, Any] = {one.name: getattr(node, one.name) for one in fields(node) if one.init}
        decided.update(stage=_operator_for(node.stage), inputs=inputs)
        return Node(**decided)

    built = fold(root, lambda node: node.inputs, runnable)
    for node in built.walk():
        if isinstance(node.stage, Resize):
            node.stage.root = built
    return built


def _operator_for(stage: Stage) -> Any:
    """The planner only describes the stages that it adds. All the others are operators already."""
    if isinstance(stage, FusedStages):
        return RunProgram(stage.program)
    if isinstance(stage, ResizeStage):
        return Resize(stage.batch_sizes)
    if isinstance(stage, LanesStage):
        return Lanes(stage.count)
    if isinstance(stage, SectionsStage):
        return CutIntoSections(stage.sizes, stage.offsets)
    if isinstance(stage, ExcludeStage):
        return Exclude(**vars(stage))
    if isinstance(stage, DropStage):
        return DropPlaceholders()
    if isinstance(stage, NoteObjectsStage):
        return NoteObjects(stage.objects)
    return TakeTurns() if isinstance(stage, TurnsStage) else stage
