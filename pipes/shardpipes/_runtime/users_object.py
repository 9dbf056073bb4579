"""An object of the user's that is iterated in every pass, and the way to take it to a place.

The contract is that an object's state says what it gives next. But many objects begin only the pass after a
load at that state, and start every other pass afresh. To load the state of the last item would cut their next
pass short. So a `Place` is reached by loading the state *ahead* of that item, and making the item again.
"""

from __future__ import annotations

import copy
import inspect
import os
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch

from shardpipes._model import user_state
from shardpipes._model.global_generators import globals_kept, seed_globals
from shardpipes._model.keyed_random import mix

_LONGEST_STATE = 256 << 10
"""A state is saved after every item, so a longer one than this would cost more than reading again."""

_wrappers: weakref.WeakValueDictionary[tuple[type, int], Any] = weakref.WeakValueDictionary()


def has_state(candidate: Any) -> bool:
    """Whether an object has the methods for a state. A model has them too, but its state is its weights."""
    has_methods = all(callable(getattr(candidate, name, 0)) for name in ("state_dict", "load_state_dict"))
    return has_methods and not inspect.isclass(candidate) and not isinstance(candidate, torch.nn.Module)


def lacks_buffers(state: Any) -> bool:
    """Whether this is the state of a stream of Hugging Face's datasets, or of an object that wraps one."""
    return "'examples_iterable'" in repr(state)


def state_of(holder: Any, *, is_first: bool = True) -> str | None:
    """Return an object's state as text, or `None` if it is known not to say what the object gives next.

    It is enough to look for that in the first state of a pass.
    """
    state = holder.state_dict()
    if is_first and lacks_buffers(state):
        return None
    if len(text := user_state.to_text(state)) > _LONGEST_STATE:
        raise ValueError(f"it takes {len(text):,} bytes, and the limit is {_LONGEST_STATE:,}.")
    return text


class Calls(NamedTuple):
    """Some calls of `next` on a new iterator of the object."""

    times: int
    seed: int = 0
    """The global generators are seeded from this number and that of the call."""
    epoch: int = 0
    """The epoch that the object has been told."""


class Place(NamedTuple):
    """Where an object stands between two passes. It gets there from `earlier_state`, by the `passes`."""

    state: str
    earlier_state: str
    passes: tuple[Calls, ...] = ()
    last_opening: int = 0
    """A digest of the state after the first item of the pass that has led here, or 0 if it is unknown."""
    next_opening: int = 0
    """The same for the pass that starts here."""

    @classmethod
    def of(cls, state: str) -> Place:
        return cls(state, state)

    def is_at(self, other: Place | None) -> bool:
        return other is not None and self[:3] == other[:3]


class UsersObject:
    """A source of the user's, with what is known of where it stands. `begin` starts a pass over it."""

    def __init__(self, target: Any, begin: Callable[[Any], Iterable[Any]]) -> None:
        self.target = target
        self.begin = begin
        self.has_state = has_state(target)
        self.key = secrets.token_hex(8)
        """It names this object in all processes."""
        self.reader: object = None
        """A token of the stream that has moved the object last."""
        self.place: Place | None = None
        """Where the object is in this process, if that is known."""
        self.state_after_a_load: str | None = None
        """The state after the first item that followed a load, until the next pass has begun."""
        self.first_state: str | None = None
        self._left_at: Place | None = None
        self._latest_state: str | None = None
        self._epoch = 0
        self._pid = os.getpid()

    @classmethod
    def of(cls, target: Any, begin: Callable[[Any], Iterable[Any]]) -> Self:
        """Return the one wrapper that all pipes over this object share."""
        return _wrappers.setdefault((cls, id(target)), cls(target, begin))  # type: ignore[no-any-return]

    def state(self) -> str | None:
        """Return the object's state, or `None` if it has none now. Some have one only within a pass."""
        with suppress(Exception):
            return state_of(self.target) if self.has_state else None
        return None

    def note(self, place: Place | None, state: str | None) -> None:
        """Record what the library's own reading has done to the object."""
        self.place, self._latest_state = place, state

    def load(self, state: str) -> None:
        self.place = self.state_after_a_load = None
        self.target.load_state_dict(user_state.from_text(state))

    def tell(self, epoch: int) -> None:
        """Call any `set_epoch`, but only with a new number, since the user's program may call it too."""
        if epoch != self._epoch and callable(getattr(self.target, "set_epoch", None)):
            if self._pid != os.getpid() and self.state() is None:
                # Workers would race to set an epoch that is in shared memory, as that of `datasets` is.
                with suppress(TypeError, RuntimeError):
                    self._pid, self.target = os.getpid(), copy.deepcopy(self.target)
            self.target.set_epoch(epoch)
        self._epoch = epoch

    @property
    def epoch(self) -> int:
        return self._epoch

    def has_been_changed(self) -> bool:
        """Whether the user's program has changed the object since the library has left it."""
        return self.state() != self._latest_state

    def next_start(self) -> Place | None:
        """Return the place from which the next pass starts."""
        if self.has_been_changed():
            state = self.state()
            self.first_state = self.first_state or state
            self._left_at = None if state is None else Place.of(state)
            self.note(self._left_at, state)
        return self._left_at

    def leave(self, next_start: Place | None, *, runs_here: bool, visible: Place | None = None) -> None:
        """Say where the next pass starts, and take the object to the place that its user should find it in.

        If another process runs it, the object in this process is left alone.
        """
        self.next_start()  # the first call notes the object's first state
        self._left_at = next_start
        if runs_here:
            with globals_kept():
                self.move_to(visible)

    def move_to(self, place: Place | None) -> bool:
        """Take the object to a place, and return whether its state shows that it has got there."""
        if place is None or place.is_at(self.place):
            return True
        has_arrived, self.reader = False, None
        with suppress(Exception):  # the pass that follows checks whether the object begins as it should
            if not (place.passes and Place.of(place.earlier_state).is_at(self.place)):
                self.load(place.earlier_state)
            has_arrived = self._make_again(place)
            if not has_arrived and place.passes and (last := place.passes[-1]).times > 1:
                # An object that gives n items in each pass does not end its pass where it did before.
                self.load(place.earlier_state)
                shorter = (*place.passes[:-1], last._replace(times=last.times - 1))
                has_arrived = self._make_again(place._replace(passes=shorter))
        self.note(place if has_arrived else None, self.state())
        return has_arrived

    def _make_again(self, place: Place) -> bool:
        state = place.state
        for number, calls in enumerate(place.passes):
            self.tell(calls.epoch)
            seed_globals(mix(calls.seed + 1))
            values = iter(self.begin(self.target))
            for call in range(1, calls.times + 1):
                next(values, None)
                state = self.state() or ""
                if number == 0 and call == 1:
                    self.state_after_a_load = state
                seed_globals(mix(calls.seed + call + 1))
            del values
        return state == place.state

    def place_after(
        self, last: Place | None, earlier_state: str | None, state: str, calls: Calls
    ) -> Place | None:
        """Return the place after one more item. `earlier_state` is that after the pass's item before it."""
        if earlier_state is not None:
            return Place.of(state) if state == earlier_state else Place(state, earlier_state, (calls,))
        return last and Place(state, last.earlier_state, (*last.passes, calls))

    def place_at_end(self, last: Place, state: str) -> Place:
        """Return the place after the call that has ended the pass."""
        if not last.passes:
            return Place.of(state)
        *earlier, calls = last.passes
        return Place(state, last.earlier_state, (*earlier, calls._replace(times=calls.times + 1)))


class UsersStage(UsersObject):
    """An object that `compose` calls. It needs its input to make an item again, so it only loads states.

    `begin` starts a pass that fails when it asks for its first input.
    """

    def tell(self, epoch: int) -> None:
        """Do nothing. A stage asks for the epoch with a parameter."""

    def _make_again(self, place: Place) -> bool:
        with suppress(Exception):  # this uses up the load, if only the pass after a load starts from it
            deque(self.begin(self.target), maxlen=0)
        if self.state() != place.state:
            self.load(place.state)
        return True

    def place_after(self, last: Place | None, earlier_state: str | None, state: str, calls: Calls) -> Place:
        return Place.of(state)
