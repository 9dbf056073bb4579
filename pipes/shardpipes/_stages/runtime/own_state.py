"""Saving and loading the state of a user's object that has `state_dict` and `load_state_dict`."""

from __future__ import annotations

import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from shardpipes._errors import summary
from shardpipes._model import user_state
from shardpipes._stages.runtime.context import Run

_LONGEST_STATE = 256 << 10
"""A state is saved after every item, so a longer one than this would cost more than reading again."""


@dataclass
class LastLoad:
    """What a stage remembers, from one pass to the next, of having loaded a state into the user's object."""

    holder: Any = None
    state_before: Any = None
    first_state_after: str | None = None
    """The object's state after the first item that it gave."""
    latest_start: tuple[int, str] | None = None
    """The latest epoch that the object has begun, with its state after that epoch's first item."""

    def undo(self) -> None:
        holder, self.holder = self.holder, None
        if holder is not None:
            with suppress(Exception):  # then the first load has failed too, and has changed nothing
                holder.load_state_dict(self.state_before)


class OwnState:
    """The state of the user's object during one run of its iterator. `saved` is a state to start from."""

    def __init__(self, label: str, run: Run, last_load: LastLoad, saved: str | None) -> None:
        self._label = label
        self._run = run
        self._last_load = last_load
        self._saved = saved
        self._holder: Any = None
        self.at_start = saved
        """The state that the object had before this run, if it could tell."""

    def attach(self, candidate: Any) -> None:
        """Use the first object that has a state, and load any saved one into it.

        A model has the same methods, but its state is its weights, which say nothing of a position.
        """
        has_methods = all(callable(getattr(candidate, name, 0)) for name in ("state_dict", "load_state_dict"))
        is_excluded = inspect.isclass(candidate) or isinstance(candidate, torch.nn.Module)
        if self._holder is not None or not has_methods or is_excluded:
            return
        self._holder = candidate
        if self._saved is not None:
            if self._last_load.holder is not candidate:
                self._last_load.state_before = user_state.from_text(
                    user_state.to_text(candidate.state_dict())
                )
                self._last_load.holder = candidate
            candidate.load_state_dict(user_state.from_text(self._saved))
        else:
            with suppress(Exception):  # some objects have a state only once their iterator has started
                self.at_start = self._text()

    def _text(self) -> str:
        text = user_state.to_text(self._holder.state_dict())
        if len(text) > _LONGEST_STATE:
            raise ValueError(f"it takes {len(text):,} bytes, and the limit is {_LONGEST_STATE:,}.")
        return text

    def capture(self) -> str | None:
        """Return the object's state as it is now, or `None` if there is none that can be saved."""
        if self._holder is None:
            return None
        try:
            return self._text()
        except Exception as error:
            self._holder = None
            self._run.report_warning(
                self._label,
                f"its state_dict() is not saved, so a resume will read the epoch again from its start. "
                f"{summary(error)}",
            )
            return None
