"""Following the user's objects through a pass, as far as its items have been given.

Workers read an object ahead of the trainer. So an object reports each place that it reaches, and the report
travels with the item. The states of a pass have a note of where each object has started and where it has got.
A resume needs the start if it reads the object from there again, and the next pass needs the other.
"""

from __future__ import annotations

from collections.abc import Collection, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from shardpipes._model.item import State, Stream
from shardpipes._model.state import load_state
from shardpipes._model.state_notes import POSITION, note_name, notes_in, take_notes
from shardpipes._plan.users_objects import NoteObjectsStage
from shardpipes._runtime.context import Context, ObjectMoved
from shardpipes._runtime.node import Node, OneForOne
from shardpipes._runtime.users_object import Place

T = TypeVar("T")

PLACES = "places"
"""The kind of note that holds a `PlacesNote`."""
_NAME = note_name(PLACES, 0)


class PlacesNote(NamedTuple):
    """The objects are in the order of the graph."""

    starts: tuple[Place | None, ...] = ()
    places: tuple[Place | None, ...] = ()
    has_ended: bool = False


def outermost_note(state: State) -> PlacesNote | None:
    """Return the note that concerns a whole pass, from the state of the graph's last stage."""
    notes = (load_state(note, PlacesNote(), NoteObjectsStage.name) for _, note in notes_in(state, PLACES))
    return next(notes, None)


class Tracker:
    """The places of some objects in one pass. It begins at `starts`, unless a saved note says otherwise."""

    def __init__(self, starts: Mapping[str, Place | None], saved: PlacesNote | None) -> None:
        self.starts = {**starts, **dict(zip(starts, saved.starts if saved else (), strict=False))}
        self.places = {**starts, **dict(zip(starts, saved.places if saved else (), strict=False))}
        self.has_ended = False

    def following(
        self, pairs: Iterator[tuple[T, State]], context: Context
    ) -> Generator[tuple[T, State], None, None]:
        """Give the items of a stream that runs in this context, each with a note in its state."""
        run, outer = context.run, None

        def see(report: Any) -> None:
            if isinstance(report, ObjectMoved) and report.key in self.places:
                self.places[report.key], start = report.place, self.starts[report.key]
                if (
                    report.start is not None
                    and start
                    and not start.next_opening
                    and start.is_at(report.start)
                ):
                    self.starts[report.key] = report.start
            (outer or run.report_now)(report)

        while True:
            outer, run.report_to = run.report_to, see
            try:
                pair = next(pairs, None)
            finally:
                run.report_to = outer
            if pair is None:
                self.has_ended = True
                return
            yield pair[0], self.noted(pair[1])

    def noted(self, state: State) -> State:
        """Return the state with a note of the present places, in place of any that it has."""
        notes, position = take_notes(state)
        note = PlacesNote(tuple(self.starts.values()), tuple(self.places.values()), self.has_ended)
        return {POSITION: position, **notes, _NAME: note}


def starts_in(keys: Collection[str], state: State) -> dict[str, Place | None]:
    """Return where these objects had started the pass that a state is from, as far as it says."""
    note = outermost_note(state) if keys else None
    return dict(zip(keys, note.starts if note else (), strict=False))


def with_own_places(context: Context) -> Context:
    """Return a context for a stage whose passes each start where the one before it has ended."""
    return replace(context, objects=dict(context.objects)) if context.objects else context


class NoteObjects(NoteObjectsStage, OneForOne):
    """One of several passes of the stage that follows it, which has called `with_own_places`."""

    def run(self, node: Node, context: Context, state: State) -> Stream:
        saved = context.notes.get(_NAME)
        starts = {one.key: context.objects.get(one.key) for one in self.objects}
        tracker = Tracker(starts, saved and load_state(saved, PlacesNote(), self.name))
        inner = replace(context, objects=context.objects | tracker.starts)
        yield from tracker.following(node.input.run(inner, state), context)
        context.objects.update(tracker.places)
