"""Bringing the streams' states of format versions 1 and 2 up to date.

The rest of such an epoch also keeps the rules that it began with. See `Context.is_from_an_earlier_format`.
"""

from __future__ import annotations

from typing import Any

from shardpipes._graph.pipe import Pipe, pipes_in, stage_of
from shardpipes._model import user_state
from shardpipes._model.item import State
from shardpipes._model.state_notes import IDENTITY, note_name, notes_in, take_notes, without_notes
from shardpipes._runtime.noted_objects import PLACES, PlacesNote
from shardpipes._runtime.users_object import Calls, Place, lacks_buffers
from shardpipes._sources.datasets import DatasetIndexes
from shardpipes._streams.user_iterator import OWN, Checkpoint

_OBJECTS = note_name("objects", 0)


def upgraded(state: State, pipe: Pipe) -> State:
    """Return a stream's state that has come through JSON as it would be saved today."""
    stages = [stage_of(part) for part in pipes_in(pipe)]
    # The digests of what a resume reads again cannot match for a dataset that was then iterated.
    if any(isinstance(stage, DatasetIndexes) and hasattr(stage.dataset, "__iter__") for stage in stages):
        state = without_notes(state, ("check", IDENTITY))
    return _with_places(state)


def _is_replayed(own: Any) -> bool:
    """Loading such a state would lose samples, so the object is read again from its start."""
    return bool(own) and lacks_buffers(user_state.from_text(own))


def _with_places(state: State) -> State:
    if isinstance(state, list | tuple):
        return list(map(_with_places, state))
    if type(state) is not dict:
        return state
    notes = {
        name: _with_places(part)
        for name, part in state.items()
        if name != _OBJECTS and not (name.startswith(f"{OWN} ") and _is_replayed(Checkpoint(*part).own))
    }
    if _OBJECTS in state:
        [objects] = state[_OBJECTS]
        starts, places = zip(*(_start_and_place(*one) for one in objects), strict=True)
        notes[note_name(PLACES, 0)] = PlacesNote(starts, places)
    return notes


def _start_and_place(starts: list[Any], reached: list[Any] | None) -> tuple[Place | None, Place | None]:
    """Version 2 noted the object's state ahead of each pass, and the stream's state after its last item."""
    if _is_replayed(reached and reached[0]) or any(_is_replayed(start[1]) for start in starts):
        return None, None
    place = reached and _place(*reached)
    if not starts:
        return place or None, place or None
    _, state, following, _ = starts[0]
    return Place(state, state, next_opening=following), place or None


def _place(state: str, seed: int, last: State, has_ended: bool) -> Place:
    checkpoint = Checkpoint(*next((note for _, note in notes_in(last, OWN)), ()))
    if checkpoint.own is None or not (checkpoint.given or take_notes(last)[1] == 1):
        return Place.of(state)  # the object's state is no position
    return Place(state, checkpoint.own, (Calls(1 + has_ended, seed + checkpoint.calls),))
