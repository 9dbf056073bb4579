"""Saving and loading the state of a user's object that has `state_dict` and `load_state_dict`."""

from __future__ import annotations

import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardpipes._errors import summary
from shardpipes._model import user_state
from shardpipes._model.item import State
from shardpipes._stages.runtime.context import Run

_LONGEST_STATE = 256 << 10
"""A state is saved after every item, so a longer one than this would cost more than reading again."""


def if_stateful(candidate: Any) -> Any:
    """Return the object if it has a state that tells its position, and otherwise `None`.

    A model has the same methods, but its state is its weights, which say nothing of a position.
    """
    has_methods = all(callable(getattr(candidate, name, 0)) for name in ("state_dict", "load_state_dict"))
    is_excluded = inspect.isclass(candidate) or isinstance(candidate, torch.nn.Module)
    return candidate if has_methods and not is_excluded else None


def state_if_any(holder: Any) -> str | None:
    """Return an object's state, or `None` if it has none now. Some have one only while they are iterated."""
    with suppress(Exception):
        return _state_as_text(holder)
    return None


def _state_as_text(holder: Any) -> str:
    text = user_state.to_text(holder.state_dict())
    if len(text) > _LONGEST_STATE:
        raise ValueError(f"it takes {len(text):,} bytes, and the limit is {_LONGEST_STATE:,}.")
    return text


class Start(NamedTuple):
    """The state of the user's object ahead of a pass, for a later stage that resumes from the very start."""

    seed: int
    """The seed of the user's code, which tells this pass from those of other laps and ranks."""
    own: str
    following: int
    """A digest of the first value, and of the object's state after it."""
    concat_part: int


class Place(NamedTuple):
    """Where the user's object was left, from which it begins its next pass."""

    own: str
    seed: int = 0
    last: State = None
    """The state of the stream after the object's last value, if it has given any."""
    has_ended: bool = False


@dataclass(eq=False)
class ObjectMemory:
    """What a stage remembers about the user's object from one pass to the next."""

    holder: Any = None
    """The object into which a state has been loaded last."""
    state_before: Any = None
    first_state_after: str | None = None
    """The object's state after the first item that it gave from the loaded state."""
    place: Place | None = None
    state_at_rest: str | None = None
    """The object's state when its last iterator ended or was dropped."""
    is_in_place: bool = True
    """This is false after a resume, until the object has been run or has been put in its place."""
    reader: object = None
    """The token of the stream that has moved the object last."""

    def undo(self) -> None:
        holder, self.holder = self.holder, None
        if holder is not None:
            with suppress(Exception):  # then the first load has failed too, and has changed nothing
                holder.load_state_dict(self.state_before)


class OwnState:
    """The state of the user's object during one run of its iterator. `saved` is a state to start from."""

    def __init__(self, label: str, run: Run, memory: ObjectMemory, saved: str | None) -> None:
        self._label = label
        self._run = run
        self._memory = memory
        self._saved = saved
        self._holder: Any = None
        self.at_start = saved
        """The state that the object had before this run, if it could tell."""

    def attach(self, candidate: Any) -> None:
        """Use the first object that has a state, and load any saved one into it."""
        if self._holder is not None or if_stateful(candidate) is None:
            return
        self._holder = candidate
        if self._saved is not None:
            if self._memory.holder is not candidate:
                self._memory.state_before = user_state.from_text(user_state.to_text(candidate.state_dict()))
                self._memory.holder = candidate
            candidate.load_state_dict(user_state.from_text(self._saved))
        else:
            self.at_start = state_if_any(candidate)

    def capture(self) -> str | None:
        """Return the object's state as it is now, or `None` if there is none that can be saved."""
        if self._holder is None:
            return None
        try:
            return _state_as_text(self._holder)
        except Exception as error:
            self._holder = None
            self._run.report_warning(
                self._label,
                f"its state_dict() is not saved, so a resume will read the epoch again from its start. "
                f"{summary(error)}",
            )
            return None
