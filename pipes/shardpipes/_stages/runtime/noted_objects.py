"""Resuming what lasts in a user's object from one pass to the next, such as a count of epochs.

An object that a resume finds in the middle of its pass gets its state from the stream's own. But one that has
ended, has not begun, or is read again from its start needs its state too. So each state of a pass has a note
with every object's `Start` in that pass, and with the `Place` that the object has reached. Where workers read
ahead, that place is ahead of the stream, but it is used only if the object does not run again.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from shardpipes._errors import summary
from shardpipes._model.item import State, Stream
from shardpipes._model.state import load_state
from shardpipes._plan.users_objects import NoteObjectsStage
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node, OneForOne, Operator
from shardpipes._stages.runtime.own_state import ObjectMemory, Place, Start, state_if_any
from shardpipes._stages.runtime.replay_check import ReplayCheck
from shardpipes._stages.runtime.user_iterator import known_start

OBJECTS = "objects"
"""The kind of note that holds an `ObjectsNote`."""


class ObjectsNote(NamedTuple):
    objects: tuple[tuple[Start | None, Place | None], ...] = ()


class RunsAnObject(Operator):
    """A stage that runs the same object of the user's in every pass."""

    memory: ObjectMemory

    def move_object(self, node: Node, context: Context, place: Place) -> None:
        """Leave the object as it would be if it had run up to this place."""
        raise NotImplementedError

    def prepare_object(self, node: Node, context: Context, state: State) -> None:
        """Call this ahead of a run. If no state says how the object begins, its last place decides that."""
        if state is None and known_start(context, self.memory, context.order_seed(node.salt)) is None:
            self.put_object_in_place(node, context)

    def put_object_in_place(self, node: Node, context: Context) -> None:
        memory, place = self.memory, self.memory.place
        if memory.is_in_place or place is None:
            return
        try:
            if state_if_any(self.stateful_object) != place.own:
                self.move_object(node, context, place)
        except Exception as error:
            context.run.report_warning(
                node.label,
                f"it starts its next pass without what it had kept from the last one. {summary(error)}",
            )
        memory.place, memory.is_in_place = place, True

    def check_place(self) -> None:
        """Call this between two passes, when the user's program may have changed the object.

        Such a change, as by a `set_epoch`, is made again after a resume, and an older state must not undo it.
        """
        memory, own = self.memory, state_if_any(self.stateful_object)
        if memory.reader is None and memory.place is None:
            memory.place = None if own is None else Place(own)
        elif memory.is_in_place and memory.place is not None and memory.place.own != own:
            memory.place = None


class NoteObjects(NoteObjectsStage, OneForOne):
    def run(self, node: Node, context: Context, state: State) -> Stream:
        stages = {
            part.stage.memory: (part.stage, part)
            for part in node.walk()
            if isinstance(part.stage, RunsAnObject) and part.stage.stateful_object is not None
        }
        notes, starts = ReplayCheck(self.name, 0, context, OBJECTS), dict[ObjectMemory, Start]()
        saved = load_state(notes.saved, ObjectsNote(), self.name)
        for memory, (start, place) in zip(stages, saved.objects, strict=False):
            memory.place, memory.is_in_place = place, False
            starts |= {} if start is None else {memory: start}
        for stage, _ in stages.values() if state is None else ():
            stage.check_place()
        inner = replace(context, object_starts=(*context.object_starts, starts))
        for item, after in node.input.run(inner, state):
            note = ObjectsNote(tuple((starts.get(memory), memory.place) for memory in stages))
            yield item, notes.record(after, note)
        for stage, part in stages.values():
            stage.put_object_in_place(part, context)
