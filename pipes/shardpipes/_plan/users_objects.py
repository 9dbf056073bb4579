"""The pass that lets a user's object go on from one lap of a `cycle`, or input of a `concat`, to the next.

Each of those is a pass over the object, and gets a note of its own. See `noted_objects.py`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from shardpipes._graph.stage import Behaviour, Effect, Stage, objects_in
from shardpipes._plan.nodes import PlanNode


@dataclass(eq=False)
class NoteObjectsStage(Stage):
    """It notes where each of these objects has begun this pass, and where it is now."""

    objects: list[Any]
    name = "note objects"
    behaviour = Behaviour(Effect.NONE)


def note_users_objects(root: PlanNode) -> PlanNode:
    def with_notes(node: PlanNode) -> PlanNode:
        if not node.stage.makes_several_passes or not (objects := _objects_of(node)):
            return node
        stage = NoteObjectsStage(objects)
        return replace(node, inputs=tuple(PlanNode(stage, (one,), one.info) for one in node.inputs))

    return root.transform(with_notes)


def _objects_of(root: PlanNode) -> list[Any]:
    return objects_in(part.stage for part in root.walk())
