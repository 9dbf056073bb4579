"""Resuming what lasts in a user's object from one pass to the next, such as a count of epochs.

An object that a resume finds in the middle of its pass gets its state from the stream's own. But one that has
ended, has not begun, or is read again from its start needs its state too. So each state of a pass has a note
with every object's `Start` in that pass, and with the `Place` that the object has reached.

Workers read an object further than the stream has got. If a stage such as `header` then ends the pass, the
object is taken back, so that its next pass is the same on every reading service and after a resume.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from shardpipes._errors import summary
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.state import load_state
from shardpipes._model.state_notes import take_notes
from shardpipes._plan.users_objects import NoteObjectsStage
from shardpipes._stages.runtime.context import Context, ObjectMoved, Report, Run
from shardpipes._stages.runtime.node import Node, OneForOne, Operator
from shardpipes._stages.runtime.own_state import ObjectMemory, Place, Start, state_if_any
from shardpipes._stages.runtime.replay_check import ReplayCheck
from shardpipes._stages.runtime.user_iterator import known_start

OBJECTS = "objects"
"""The kind of note that holds an `ObjectsNote`."""


class ObjectsNote(NamedTuple):
    objects: tuple[tuple[tuple[Start, ...], Place | None], ...] = ()


class RunsAnObject(Operator):
    """A stage that runs the same object of the user's in every pass."""

    memory: ObjectMemory

    def move_object(self, node: Node, context: Context, place: Place) -> None:
        """Leave the object as it would be if it had run up to this place."""
        raise NotImplementedError

    def try_a_pass(self, node: Node, context: Context, seed: int) -> int | None:
        """Begin a pass and drop it. Return a digest of how it began, or `None` if it cannot run alone."""
        return None

    def take_object_back(
        self, node: Node, context: Context, place: Place | None, start: Start | None
    ) -> None:
        """Undo the reading past a place, in a pass that began with `start`.

        An object that still begins a pass in that way has kept nothing, and is left alone. That matters for
        Hugging Face's datasets, which would begin all their later passes at a loaded state.
        """
        memory = self.memory
        if place is None or place.last is None or place == memory.place:
            return
        if take_notes(place.last)[1] == 1:
            return  # only a state from within a pass is a safe one to run on from
        memory.reader = None
        has_kept_nothing = start is not None and self.try_a_pass(node, context, start.seed) == start.following
        memory.place, memory.is_in_place = place, has_kept_nothing
        if not self.put_object_in_place(node, context):
            self.try_a_pass(node, context, place.seed)  # or the next pass would go on from a loaded state
        memory.state_at_rest = state_if_any(self.stateful_object)

    def prepare_object(self, node: Node, context: Context, state: State) -> None:
        """Call this ahead of a run. If no state says how the object begins, its last place decides that."""
        if state is None and known_start(context, self.memory, context.order_seed(node.salt)) is None:
            self.put_object_in_place(node, context)

    def put_object_in_place(self, node: Node, context: Context) -> bool:
        """Move the object to the place that it should have. Warn and return false if that fails."""
        memory, place, has_failed = self.memory, self.memory.place, False
        if memory.is_in_place or place is None:
            return True
        try:
            if state_if_any(self.stateful_object) != place.own:
                self.move_object(node, context, place)
        except Exception as error:
            has_failed = True
            context.run.report_warning(
                node.label,
                f"it starts its next pass without what it had kept from the last one. {summary(error)}",
            )
        memory.place, memory.is_in_place = place, True
        memory.state_at_rest = state_if_any(self.stateful_object)
        return not has_failed

    def check_place(self) -> None:
        """Call this between two passes, when the user's program may have changed the object.

        Such a change, as by a `set_epoch`, is made again after a resume, and an older state must not undo it.
        """
        memory, own = self.memory, state_if_any(self.stateful_object)
        if memory.reader is None and memory.place is None:
            memory.place, memory.state_at_rest = None if own is None else Place(own), own
        elif memory.is_in_place and memory.state_at_rest != own:
            memory.place = None


class NoteObjects(NoteObjectsStage, OneForOne):
    def run(self, node: Node, context: Context, state: State) -> Stream:
        stages = {
            part.stage.memory: (part.stage, part)
            for part in node.walk()
            if isinstance(part.stage, RunsAnObject) and part.stage.stateful_object is not None
        }
        notes, tracker = ReplayCheck(self.name, 0, context, OBJECTS), _Tracker(context.run)
        saved = load_state(notes.saved, ObjectsNote(), self.name)
        for memory, (starts, place) in zip(stages, saved.objects, strict=False):
            memory.place, memory.is_in_place = place, False
            tracker.starts |= {(memory, start.concat_part): start for start in starts}
        for memory, (stage, _) in stages.items():
            if state is None:
                stage.check_place()
            tracker.places[memory] = memory.place
        places_before = dict(tracker.places)

        def take_back(places: dict[ObjectMemory, Place | None]) -> None:
            for memory, place in places.items():
                stage, part = stages[memory]
                stage.take_object_back(part, context, place, next(iter(tracker.starts_of(memory)), None))

        object_starts = (*context.object_starts, dict(tracker.starts))
        stream = node.input.run(
            replace(context, object_starts=object_starts, keeps_objects_in_place=False), state
        )
        try:
            while (pair := tracker.next_of(stream)) is not None:
                note = ObjectsNote(
                    tuple((tracker.starts_of(memory), tracker.places[memory]) for memory in stages)
                )
                yield pair[0], notes.record(pair[1], note)
        finally:
            if context.keeps_objects_in_place:
                del stream  # this drops the user's iterators, which may change their objects once more
                with globals_kept():
                    take_back(places_before)
        if not context.keeps_objects_in_place:
            take_back(tracker.places_behind_the_workers(places_before))
        for stage, part in stages.values():
            stage.put_object_in_place(part, context)


class _Tracker:
    """Follows the objects as far as the stream has got, although workers may have read further ahead."""

    def __init__(self, run: Run) -> None:
        self.starts: dict[tuple[ObjectMemory, int], Start] = {}
        """The first start of each object in each part of a `concat`."""
        self.places: dict[ObjectMemory, Place | None] = {}
        self._read_to: dict[ObjectMemory, Place | None] = {}
        self._run = run
        self._outer = run.report_to

    def places_behind_the_workers(
        self, places_before: dict[ObjectMemory, Place | None]
    ) -> dict[ObjectMemory, Place | None]:
        """Return the new places that this stream has reached, unless another has moved the object since."""
        return {
            memory: self.places[memory]
            for memory, read_to in self._read_to.items()
            if memory.place is read_to and self.places[memory] is not places_before[memory]
        }

    def starts_of(self, memory: ObjectMemory) -> tuple[Start, ...]:
        return tuple(start for (owner, _), start in self.starts.items() if owner is memory)

    def next_of(self, stream: Stream) -> tuple[Item, State] | None:
        self._outer, self._run.report_to = self._run.report_to, self._see
        before = [(memory, memory.place) for memory in self.places]
        try:
            return next(stream, None)
        finally:
            self._read_to |= {memory: memory.place for memory, place in before if memory.place is not place}
            self._run.report_to = self._outer

    def _see(self, report: Report | ObjectMoved) -> None:
        if isinstance(report, ObjectMoved):
            self.places[report.memory] = report.place
            if report.start is not None:
                self.starts.setdefault((report.memory, report.start.concat_part), report.start)
        (self._outer or self._run.report_now)(report)
