"""The pass that gives the user's own objects a place in the state, whichever stages come after them.

A stage such as `concat` or `compose` does not keep the states of all its inputs. So a note about the
objects is added at the end of the graph, and at the end of each part of it after which an object begins a new
pass: a lap, or an input of a `concat` that reads the object again.
"""

from __future__ import annotations

from dataclasses import replace

from shardpipes._graph.stage import Behaviour, Effect, Stage
from shardpipes._plan.nodes import PlanNode
from shardpipes._plan.split import ResizeStage


class NoteObjectsStage(Stage):
    """It notes where each of the user's objects ahead of it has begun this pass, and where it is now."""

    name = "note objects"
    behaviour = Behaviour(Effect.NONE)


def note_users_objects(root: PlanNode) -> PlanNode:
    def with_note(node: PlanNode) -> PlanNode:
        repeats = node.effect is Effect.RENUMBERS and len(node.inputs) == 1
        if not (repeats or isinstance(node.stage, ResizeStage) or _reads_an_object_in_two_parts(node)):
            return node
        noted = (
            PlanNode(NoteObjectsStage(), (one,), one.info) if _objects_of(one) else one for one in node.inputs
        )
        return replace(node, inputs=tuple(noted))

    return root.transform(with_note)


def _reads_an_object_in_two_parts(node: PlanNode) -> bool:
    if node.stage.name != "concat":
        return False
    objects = [one for part in node.inputs for one in _objects_of(part)]
    return len(set(objects)) < len(objects)


def _objects_of(root: PlanNode) -> set[int]:
    return {id(part.stage.stateful_object) for part in root.walk() if part.stage.stateful_object is not None}
