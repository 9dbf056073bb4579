"""The pass that gives the user's own objects a place in the state, whichever stages come after them.

A stage such as `concat` or `compose` does not keep the states of all its inputs. So a note about the
objects is added at the end of the graph, and at the end of each part of it that is run again in laps.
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
        starts_passes = repeats or isinstance(node.stage, ResizeStage)
        if not starts_passes or all(part.stage.stateful_object is None for part in node.walk()):
            return node
        return replace(node, inputs=(PlanNode(NoteObjectsStage(), node.inputs, node.input.info),))

    return root.transform(with_note)
