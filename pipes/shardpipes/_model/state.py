"""Where a stream stands, as data that can be saved.

Each stage has a named tuple for its state, which holds the states of its inputs. JSON turns it into a list,
and `load_state` turns that back into the named tuple, with a check of every field.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, cast

import msgspec

from shardpipes._errors import StateError
from shardpipes._model.item import State

T = TypeVar("T")

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
"""A field of a state that holds a whole number, which must not be negative."""


class ItemsSeen(NamedTuple):
    """The state of a stage that chooses items by their numbers, as `slice` and a split in turn do."""

    seen: Count
    """How many items of the input have gone by, whether or not they were given."""
    input_state: State


class PartlyGiven(NamedTuple):
    """The state of a stage that gives one stretch of its input in several parts, as `flatmap` and `pack` do.

    A resume reads that stretch again, and passes over the parts that have been given.
    """

    input_state: State
    """The state ahead of the stretch, which may be one item, a window of items or a document."""
    given: Count
    """How many of its parts have been given. For a document these are its tokens."""


class RankPosition(NamedTuple):
    """Where one rank stands in an epoch."""

    steps: Count = 0
    """How many items the rank has given, padding included."""
    taken: Count = 0
    """How many of the rank's own items come before `stream`. It is less than `steps` after padding or a
    skip, and in a position that another rank published some steps ago."""
    stream: State = None
    """The state of the graph's last stage."""

    def skipping(self, count: int) -> RankPosition:
        return self._replace(steps=self.steps + count)


class ResizeRecord(NamedTuple):
    """A part of the epoch that ran on another number of ranks, or with another batch size."""

    stops: tuple[RankPosition, ...]
    """The position at which each rank stopped."""
    batch_sizes: tuple[int, ...] | None = None
    """The sizes of the graph's final batches, from the output backwards, or `None` if they are as today."""
    excluded: tuple[str, ...] | None = ()
    """The keys that the graph excluded then, or `None` if they were too many to save."""
    is_base: bool = False
    """Whether all later parts of the epoch divide these ranks' streams directly. See `base_streams.py`."""


def base_number(resizes: Sequence[ResizeRecord]) -> int | None:
    """Return the place of the record whose streams are the base of all later ones, if there is one."""
    return next((number for number, record in enumerate(resizes) if record.is_base), None)


def load_state(saved: State, start: T, stage: str, inputs: int = 1) -> T:
    """The saved state as the type of `start`, which is itself the result if nothing was saved.

    A type whose fields must agree with each other, or with the stage's number of inputs, checks that in a
    method `fits(inputs)`.
    """
    if saved is None:
        return start
    try:
        kind: Any = Count if type(start) is int else type(start)
        state = msgspec.convert(saved, kind, dec_hook=lambda sequence_type, parts: sequence_type(parts))
        if hasattr(state, "fits") and not state.fits(inputs):
            raise ValueError("its parts contradict each other")
    except (msgspec.ValidationError, ValueError) as error:
        raise StateError(
            f"its saved state is no valid {type(start).__name__} ({error}). The state is damaged, or it was "
            "saved by another graph. Resume with the original, or call set_epoch with the next epoch.",
            stage=stage,
        ) from None
    return cast(T, state)
