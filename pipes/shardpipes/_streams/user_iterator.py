"""Running a user's iterator as a stream, which is seeded at every step and can be resumed."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardpipes._errors import PipeError, SampleError, StateError, summary
from shardpipes._model import user_state
from shardpipes._model.digests import extend_digest, value_identity
from shardpipes._model.global_generators import seed_globals
from shardpipes._model.item import Copied, Item, Origin, State, Stream, locate, snapshot
from shardpipes._model.keyed_random import digest, mix
from shardpipes._model.state import Count, load_state
from shardpipes._model.state_notes import IDENTITY, POSITION, note_name, take_notes
from shardpipes._runtime.context import Context, ObjectMoved, SharedByRanks
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._runtime.users_object import Calls, Place, UsersObject, has_state, state_of


class UserCode:
    """It marks the times when the user's code runs, and seeds the global generators at the start of each.

    In between, other stages may or may not have drawn from them, depending on the reading service.
    """

    def __init__(self, node: Node, context: Context) -> None:
        self.seed = context.order_seed(node.salt)
        self.label = node.label
        self.origin: Origin = None, None
        """The origin of the input that the user's code took last."""
        self.taken = 0
        """A digest of all the inputs that the user's code has taken."""
        self.inputs = 0
        """The number of those inputs, with the placeholders of excluded samples."""
        self.input_state: State = None
        """The state of the input after the last of those."""
        self.is_replaying = False
        """Whether the user's code is making values again that were given before a resume."""
        self.rng: np.random.Generator | None = None
        """The generator that the user's code has been given, if it has asked for one."""
        self.context = context
        self.salt = node.salt
        self.is_source = not node.inputs
        self.users_object: UsersObject | None = node.stage.users_object
        self.can_run_twice = node.stage.behaviour.can_run_twice
        self.token = object()
        """It stands for this stream in the object, which must not keep the stream alive."""
        self.place: Place | None = None
        """Where this stream has taken the object."""
        self._run = context.run
        self._seeded = node.stage.behaviour.seeds_globals
        self._calls = 0

    def begin(self) -> None:
        if self._seeded:
            self._calls += 1
            seed_globals(mix(self.seed + self._calls))
        self._run.inside = self.label, self.origin

    def end(self) -> None:
        self._run.inside = None

    def next_call(self) -> Calls:
        """Describe the call of `next` that has just been made, so that it can be made again."""
        return Calls(1, self.seed + self._calls - 1, self.users_object.epoch if self.users_object else 0)

    def checkpoint(self, count: int, so_far: int, own: str) -> Checkpoint:
        rng = None if self.rng is None else user_state.to_text(self.rng.bit_generator.state)
        return Checkpoint(
            count, so_far, own, self._calls, self.taken, self.input_state, rng, inputs=self.inputs
        )

    def restore(self, at: Checkpoint) -> None:
        self._calls, self.taken, self.input_state, self.inputs = at.calls, at.taken, at.input_state, at.inputs
        if self.rng is not None:
            self.rng = np.random.default_rng(self.seed)
            if at.rng is not None:
                self.rng.bit_generator.state = user_state.from_text(at.rng)


class Checkpoint(NamedTuple):
    """A place in a user's iterator from which it can start again, by the state of the user's own object."""

    given: Count = 0
    """How many values came before this place."""
    digest: int = 0
    own: str | None = None
    calls: Count = 0
    taken: int = 0
    input_state: State = None
    rng: str | None = None
    following: int = 0
    """A digest of the last value that was given, and of the object's state after it."""
    inputs: Count = 0


OWN = "own"
"""The kind of note that holds a `Checkpoint`."""

StartIterator: TypeAlias = Callable[[Callable[[Any], None]], Iterable[Any]]
"""It starts the user's iterator. It may call its argument with an object that it has made for this pass."""

_Values: TypeAlias = Iterator[tuple[Any, str | None]]
"""The user's values, each with the state of the user's object after it."""


def replay(start: StartIterator, user_code: UserCode, state: State) -> Stream:
    """Give the values of `start` but for the first `state` of them. An item's data is the user's object.

    An object has one position. So if another stream has read it in the meantime, this one takes it back.
    """
    shared = user_code.users_object
    while True:
        stream = _resumed(start, user_code, state)
        for item, state in stream:
            yield item, state
            if shared is not None and shared.reader is not user_code.token:
                if _holds_the_position(user_code, state):
                    break
                shared.move_to(user_code.place)
        else:
            return
        stream.close()


def _holds_the_position(user_code: UserCode, state: State) -> bool:
    """Whether the position is in an object that all streams share, and not in the iterator alone."""
    is_in_state = note_name(OWN, user_code.salt) in take_notes(state)[0]
    return not user_code.can_run_twice or is_in_state or bool(user_code.place and user_code.place.passes)


def _resumed(
    start: StartIterator, user_code: UserCode, state: State
) -> Generator[tuple[Item, State], None, None]:
    """Start the user's iterator, and take it to a state.

    If the user's object has a state of its own, a resume starts from that state one value early. The last
    value that was given must come again, and leave the object in the same state as it did then. Otherwise the
    state does not say what the object gives next, and the pass is read again from its start.
    """
    context, state = user_code.context.with_notes_of(state)
    given = load_state(state, 0, user_code.label)
    at = load_state(context.notes.get(note_name(OWN, user_code.salt)), Checkpoint(), user_code.label)
    stream = None
    if at.given:
        with suppress(PipeError):
            next(attempt := _values_after(given, _values(start, user_code, at), user_code, context, at))
            stream = attempt
    if stream is None:
        values = _from_the_start(start, user_code)
        next(stream := _values_after(given, values, user_code, context, Checkpoint()))
        if at.given:
            context.run.report_warning(
                user_code.label,
                "after load_state_dict() it did not go on where it was, so the resume has read the epoch "
                "again up to that place. For a quicker one, its state must hold its position and any buffer.",
            )
    yield from stream


def _from_the_start(start: StartIterator, user_code: UserCode) -> _Values:
    """Give the values of a whole pass, after checking as far as possible that it begins as it should."""
    shared, context = user_code.users_object, user_code.context
    if shared is None or not shared.has_state:
        yield from _values(start, user_code, Checkpoint())
        return
    place = context.objects.get(shared.key)
    # An object that cannot be moved does no harm if each of its passes begins alike.
    has_arrived = shared.move_to(place)
    expected = place and (place.next_opening or (0 if has_arrived else place.last_opening))
    after_a_load = shared.state_after_a_load
    for _ in range(2):
        first = list(islice(values := _values(start, user_code, Checkpoint()), 1))
        value, own = first[0] if first else (None, None)
        keeps_the_load = own is not None and own == after_a_load
        # States of format version 2 have a digest of the value too.
        if not keeps_the_load and (
            not expected or expected in (digest(own), _following(own, value, context))
        ):
            shared.state_after_a_load = None
            yield from chain(first, values)
            return
        del values
        # A load may have made this pass finish the one before it. Some objects start every pass there.
        if keeps_the_load and shared.first_state is not None:
            shared.load(shared.first_state)
            after_a_load = None
    raise StateError(
        "it was read ahead or resumed, and load_state_dict() has not taken it to where its pass begins. "
        "Its state must say what it gives next, so count an item as given before it is yielded, and save any "
        "buffer. If every pass starts afresh, you may remove the two methods instead.",
        stage=user_code.label,
    )


def _values_after(
    given: int, values: _Values, user_code: UserCode, context: Context, at: Checkpoint
) -> Generator[Any, None, None]:
    """Go through the values after a checkpoint. Yield `None` when `given` have gone by, and then the rest."""
    check = ReplayCheck(user_code.label, user_code.salt, context, IDENTITY)
    count, so_far, note, expected = at.given, at.digest, note_name(OWN, user_code.salt), at.following
    is_compared = user_code.is_source and context.is_shared_by_ranks and not context.laps
    moves, usable = _Moves(user_code, at), None
    user_code.is_replaying = given > 0
    if not given:
        yield None
    for count, (value, own) in enumerate(values, at.given + 1):
        # What a generator makes of its inputs may change with a map ahead of it, which a resume allows.
        identity = (
            _identity(value, context) if user_code.is_source else user_code.taken + _key_of(value, context)
        )
        so_far = extend_digest(so_far, identity)
        before, at = at, Checkpoint() if own is None else user_code.checkpoint(count, so_far, own)
        following = 0 if own is None else _following(own, value, context)
        # The state of a source that stays the same from one value to the next is no position.
        if own is None:
            usable = None
        elif before.own is not None and (own != before.own or not user_code.is_source):
            usable = before
        noted = count if usable is None else {POSITION: count, note: usable._replace(following=following)}
        moves.note_value(own)
        if count == given:
            check.verify(so_far)
            if expected and expected != following:
                raise check.failure()
            user_code.is_replaying = False
            yield None
        elif count > given:
            if is_compared and count.bit_count() == 1:
                context.run.report(
                    SharedByRanks(user_code.label, f"{context.scope(user_code.salt)}/{count}", so_far)
                )
            yield (user_code.seed + count, (None, count - 1), Copied, value), check.record(noted, so_far)
    if count < given:
        raise StateError(
            f"it ends after {count} items, but the state was saved after {given}.", stage=user_code.label
        )
    if is_compared:
        context.run.report(SharedByRanks(user_code.label, f"{context.scope(user_code.salt)}/end", so_far))
    moves.note_end()


class _Moves:
    """Works out and reports the places that the user's object reaches in one run of its iterator."""

    def __init__(self, user_code: UserCode, at: Checkpoint) -> None:
        self._user_code = user_code
        shared = user_code.users_object
        self._shared = shared if shared is not None and shared.has_state else None
        self._start: Place | None = None if shared is None else user_code.context.objects.get(shared.key)
        self._place = self._start
        self._state, self._count = at.own, at.given
        self._opening = self._start.next_opening if self._start else 0

    def note_value(self, state: str | None) -> None:
        if self._shared is None:
            return
        self._count += 1
        calls = self._user_code.next_call()
        self._place = (
            None if state is None else self._shared.place_after(self._place, self._state, state, calls)
        )
        self._state, start = state, None
        if self._count == 1 and self._user_code.is_source:
            self._opening = digest(state)
            start = self._start and self._start._replace(next_opening=self._opening)
            self._user_code.context.objects[self._shared.key] = start  # for another branch that reads it
        self._report(self._shared, start)

    def note_end(self) -> None:
        if self._shared is None or (state := self._shared.state()) is None:
            return
        if self._count:
            self._place = self._place and self._shared.place_at_end(self._place, state)
        else:
            self._place = self._shared.place_after(self._place, None, state, self._user_code.next_call())
        self._state = state
        self._report(self._shared, None)

    def _report(self, shared: UsersObject, start: Place | None) -> None:
        place = self._place
        if place and self._start and self._count <= 1 and place.state == self._start.state:
            place = self._start  # otherwise the way to it would grow with every such pass
        place = self._user_code.place = place and place._replace(last_opening=self._opening, next_opening=0)
        shared.note(place, self._state)
        self._user_code.context.run.report(ObjectMoved(shared.key, place, start))


def _values(start: StartIterator, user_code: UserCode, at: Checkpoint) -> _Values:
    """Run the user's iterator from a checkpoint."""
    shared, context = user_code.users_object, user_code.context
    holder = shared.target if shared is not None and shared.has_state else None

    def offer(made: Any) -> None:
        nonlocal holder
        if holder is None and has_state(made):
            holder = made
            if at.own is not None:
                made.load_state_dict(user_state.from_text(at.own))

    user_code.restore(at)
    try:
        user_code.begin()
        if shared is not None:
            shared.place, shared.reader = None, user_code.token
            if not context.is_from_an_earlier_format:
                shared.tell(context.pass_number)
            if at.own is not None and holder is not None:
                shared.load(at.own)
        for number, value in enumerate(start(offer)):
            user_code.end()
            own = None if holder is None else _captured(holder, user_code, is_first=not number)
            if own is None:
                holder = None
            if shared is not None:
                shared.reader = user_code.token
                if not number and at.own is not None and user_code.is_source:
                    shared.state_after_a_load = own
            yield value, own
            user_code.begin()
    except PipeError:
        raise
    except Exception as error:
        raise locate(SampleError(summary(error)), user_code.label, user_code.origin) from error
    finally:
        user_code.end()
        if shared is not None and shared.reader is user_code.token:
            shared.note(shared.place, shared.state())  # an iterator may change its object when it is dropped


def _captured(holder: Any, user_code: UserCode, *, is_first: bool) -> str | None:
    try:
        return state_of(holder, is_first=is_first)
    except Exception as error:
        user_code.context.run.report_warning(
            user_code.label,
            f"its state_dict() is not saved, so a resume will read the epoch again from its start. "
            f"{summary(error)}",
        )
        return None


def with_snapshots(stream: Stream) -> Stream:
    """Copy each value, since a user's iterator may change it later, while it still waits in a buffer."""
    return (((uid, origin, form, snapshot(value)), state) for (uid, origin, form, value), state in stream)


def _identity(value: Any, context: Context) -> int:
    return value_identity(value, with_folder=not context.is_from_an_earlier_format)


def _following(own: str | None, value: Any, context: Context) -> int:
    """Return the digest of a value, and of the object's state after it."""
    return digest(own, _identity(value, context))


def _key_of(value: Any, context: Context) -> int:
    return _identity(value.get("__key__"), context) if type(value) is dict else 0
