"""Bringing the user's own objects up to date when a run resumes between two epochs.

A source or stage with a state of its own may carry something from one epoch to the next, such as a counter or
a random generator. So the loader first resumes the earlier epoch where it stopped, which loads those states,
and lets it end.
"""

from __future__ import annotations

import warnings
from collections import deque
from contextlib import closing
from dataclasses import replace
from itertools import islice

from shardpipes._errors import PipeError
from shardpipes._exec.read import read
from shardpipes._graph.pipe import Pipe, info_of, pipes_in, stage_of
from shardpipes._loader.position import LoaderPosition
from shardpipes._model.item import State
from shardpipes._model.state_notes import notes_in
from shardpipes._stages.runtime.context import Run
from shardpipes._stages.runtime.noted_objects import OBJECTS
from shardpipes._stages.runtime.own_state import state_if_any
from shardpipes._stages.runtime.user_iterator import OWN


def has_own_states(state: State) -> bool:
    """Whether a state, or a collection of them, holds the state of an object of the user's."""
    return any(notes_in(state, OBJECTS)) or any(notes_in(state, OWN))


def present_states(pipe: Pipe) -> list[str | None]:
    """Return the states that the user's objects have now, in this process."""
    objects = (stage_of(part).stateful_object for part in pipes_in(pipe))
    return [state_if_any(one) for one in objects if one is not None]


def end_earlier_epoch(served: Pipe, earlier: LoaderPosition, rank: int, dropped: int) -> None:
    """Resume an epoch and let it end. `dropped` is the most items that the rank may have left unused."""
    rank %= earlier.world_size
    if rank not in earlier.rank_positions or not has_own_states(earlier.rank_positions[rank]):
        return
    steps, taken, stream = earlier.rank_positions[rank]
    wanted = steps - taken + dropped + 1  # the stream may be behind, and ends only when it is asked for more
    context = earlier.context(rank, earlier.world_size, counted=info_of(served).counted)
    try:
        with closing(read(served, replace(context, unwanted=wanted, run=Run()), stream)) as pairs:
            deque(islice(pairs, wanted), maxlen=0)
    except PipeError:
        warnings.warn(
            f"Your own sources and stages may start without the states that they had after epoch "
            f"{earlier.epoch}, because the graph or the data has changed since.",
            stacklevel=4,
        )


def warn_if_own_states_are_missing(start: LoaderPosition, rank: int) -> None:
    """A state may have been saved before this rank had published any position in the epoch."""
    own = start.rank_positions.get(rank)
    if (
        start.epoch
        and own is not None
        and own.steps
        and not own.taken
        and has_own_states(start.rank_positions)
    ):
        warnings.warn(
            "The state has no position of this rank within its epoch, so your own sources and stages start "
            "without anything that they kept from earlier epochs.",
            stacklevel=4,
        )
