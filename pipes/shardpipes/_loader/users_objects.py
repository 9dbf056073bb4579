"""Taking the user's objects from one of a loader's passes to the next, also when a resume lies in between."""

from __future__ import annotations

from collections import deque
from contextlib import closing
from dataclasses import replace
from itertools import islice

from shardpipes._errors import PipeError, StateError
from shardpipes._exec.read import read
from shardpipes._graph.pipe import Pipe, info_of, objects_of
from shardpipes._loader.position import LoaderPosition
from shardpipes._model.item import State
from shardpipes._model.state import RankPosition
from shardpipes._runtime.context import Context, Run
from shardpipes._runtime.noted_objects import Tracker, outermost_note


def has_own_states(state: State) -> bool:
    """Whether a state, or a collection of them, holds the state of an object of the user's."""
    return (note := outermost_note(state)) is not None and any(note.places)


class ObjectsInPass(Tracker):
    """The objects of a pipe, in a pass that goes on from `state`, which is a state of the whole pipe."""

    def __init__(self, pipe: Pipe, state: State) -> None:
        self._objects = objects_of(pipe)
        super().__init__({one.key: one.next_start() for one in self._objects}, outermost_note(state))
        self._places_before = None if state is None else dict(self.places)

    def __bool__(self) -> bool:
        return bool(self._objects)

    def in_context(self, context: Context) -> Context:
        return replace(context, objects=dict(self.starts))

    def leave(self, state: State, *, runs_here: bool, was_a_look: bool = False) -> None:
        """Leave the objects as they were at the state of the last item that has been used.

        After a mere look, the next pass gives those items again.
        """
        before = self._places_before or self.starts
        used = Tracker(before, outermost_note(state)).places
        for one in self._objects:
            one.leave((before if was_a_look else used)[one.key], runs_here=runs_here, visible=used[one.key])


def own_position(position: LoaderPosition, rank: int) -> RankPosition:
    """Return the position that has this rank's objects, which is an old rank's just after a resize."""
    own = position.rank_positions.get(rank % position.world_size, RankPosition())
    if own.stream is None and position.resizes:
        stops = position.resizes[-1].stops
        return stops[rank % len(stops)]
    return own


def check_has_own_states(position: LoaderPosition, rank: int) -> None:
    """A state may have been saved before this rank had published any position in the epoch."""
    own = own_position(position, rank)
    is_missing = own.steps > 0 and outermost_note(own.stream) is None
    if position.epoch and is_missing and has_own_states(position.rank_positions):
        raise StateError(
            f"The state was saved before rank {rank} had taken a step of epoch {position.epoch}, so it lacks "
            "what your own sources and stages had kept from earlier epochs. Load that rank's own state, or "
            "another checkpoint."
        )


def end_earlier_epoch(
    served: Pipe, earlier: LoaderPosition, rank: int, unused: int, *, runs_here: bool
) -> None:
    """Leave the objects where an epoch has left them, for a pass that starts a later one.

    The position may be some steps behind, and its stream may not have been asked for its end. So this reads
    those steps, and then up to `unused` items more. Those count only if the stream ends with them.
    """
    steps, taken, stream = own_position(earlier, rank)
    note = outermost_note(stream)
    if note is None or any(one.has_been_changed() for one in objects_of(served)):
        return  # what the user's program has done to its objects since then must stay
    objects = ObjectsInPass(served, stream)
    if not note.has_ended:
        world_size, counted = earlier.world_size, info_of(served).counted
        context = objects.in_context(earlier.context(rank % world_size, world_size, counted=counted))
        context = replace(context, unwanted=steps - taken + unused, run=Run())
        try:
            with closing(read(served, context, stream)) as pairs:
                items = objects.following(pairs, context)
                deque(islice(items, steps - taken), maxlen=0)
                stream = objects.noted(None)
                deque(islice(items, unused), maxlen=0)
        except PipeError as error:
            raise StateError(
                f"Your own sources and stages cannot be taken to the end of epoch {earlier.epoch}, because "
                f"the graph or the data has changed ({error}). Resume with the original, take a step, and "
                "save a new state. Or load no state, and call loader.seed and loader.set_epoch."
            ) from None
    objects.leave(objects.noted(None) if objects.has_ended else stream, runs_here=runs_here)
