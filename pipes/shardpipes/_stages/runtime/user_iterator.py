"""Running a user's iterator as a stream, which is seeded at every step and can be resumed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardpipes._errors import PipeError, SampleError, StateError, summary
from shardpipes._model import user_state
from shardpipes._model.digests import extend_digest, value_identity
from shardpipes._model.global_generators import seed_globals
from shardpipes._model.item import Copied, Origin, State, Stream, locate, snapshot
from shardpipes._model.keyed_random import digest, mix
from shardpipes._model.state import Count, load_state
from shardpipes._model.state_notes import IDENTITY, POSITION, note_name, notes_in
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node
from shardpipes._stages.runtime.own_state import LastLoad, OwnState
from shardpipes._stages.runtime.replay_check import ReplayCheck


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
        self.state_hidden_by = node.state_hidden_by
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


class Start(NamedTuple):
    """The state of the user's object ahead of a pass, for a later stage that resumes from the very start."""

    seed: int
    """The seed of the user's code, which tells this pass from those of other stages, laps and ranks."""
    own: str
    following: int
    """A digest of the first value, and of the object's state after it."""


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
    start: Start | None = None


OWN = "own"
"""The kind of note that holds a `Checkpoint`."""

StartIterator: TypeAlias = Callable[[OwnState], Iterable[Any]]
"""It starts the user's iterator, and offers `OwnState.attach` the objects that may have a state."""


def replay(start: StartIterator, user_code: UserCode, state: State, last_load: LastLoad) -> Stream:
    """Give the values of `start` but for the first `state` of them. An item's data is the user's object.

    If the user's object has a state of its own, a resume starts from that state one value early. The last
    value that was given must come again, and leave the object in the same state as it did then. Otherwise the
    state is of no use, perhaps because the object updates it only after its `yield`, and the iterator runs
    from its start as any other does. A source whose state says nothing of a position runs from its start too,
    but with the state that it had there.
    """
    context, state = user_code.context.with_notes_of(state)
    given = load_state(state, 0, user_code.label)
    checkpoint = load_state(context.notes.get(note_name(OWN, user_code.salt)), Checkpoint(), user_code.label)
    if state is None and (first := context.first_own_states.get(user_code.seed)) is not None:
        checkpoint = Checkpoint(own=first.own, following=first.following)
    attempts = [] if checkpoint.own is None else [checkpoint]
    if attempts and not checkpoint.given:
        # The state ahead of a pass may be left over from the one before it, so it is loaded only if need be.
        attempts.insert(0, checkpoint._replace(own=None))
    for attempt in attempts:
        with suppress(PipeError):
            next(stream := _values_after(given, start, user_code, context, last_load, attempt))
            break
    else:
        if checkpoint.given:
            context.run.report_warning(
                user_code.label,
                "after load_state_dict() it did not go on where it was, so the epoch is read again up to "
                "that place. Its state_dict() must hold its position and any buffer as they are at each "
                "yield, and __iter__ must go on from a loaded state.",
            )
        if attempts:
            last_load.undo()
        next(stream := _values_after(given, start, user_code, context, last_load, Checkpoint()))
    yield from stream


def _values_after(
    given: int,
    start: StartIterator,
    user_code: UserCode,
    context: Context,
    last_load: LastLoad,
    at: Checkpoint,
) -> Iterator[Any]:
    """Run the iterator from a checkpoint. Yield `None` when `given` values have gone by, then the rest."""
    check = ReplayCheck(user_code.label, user_code.salt, context, IDENTITY)
    count, so_far, note = at.given, at.digest, note_name(OWN, user_code.salt)
    user_code.is_replaying = given > 0
    checked_at = given or int(bool(at.following))
    if not checked_at:
        yield None
    usable, expected, first = at, at.following, at.start
    for count, (value, own, first_own) in enumerate(_values(start, user_code, last_load, at), at.given + 1):
        # What a generator makes of its inputs may change with a map ahead of it, which a resume allows.
        identity = value_identity(value) if user_code.is_source else user_code.taken + _key_of(value)
        so_far = extend_digest(so_far, identity)
        before, at = at, Checkpoint() if own is None else user_code.checkpoint(count, so_far, own)
        following = 0 if own is None else digest(own, value_identity(value))
        # The state of a source that stays the same from one value to the next is no position.
        if count == 1 or own is None:
            usable = Checkpoint(own=own and first_own)
            first = None if usable.own is None else Start(user_code.seed, usable.own, following)
        elif before.own is not None and (own != before.own or not user_code.is_source):
            usable = before
        if count == 1 and own is not None and user_code.state_hidden_by and not context.laps:
            _warn_if_state_lasts(user_code, last_load, own)
        if count == checked_at:
            check.verify(so_far)
            if expected and expected != following:
                raise check.failure()
            user_code.is_replaying = False
            yield None
        if count > given:
            notes = {note: usable._replace(following=following, start=first)}
            position = count if usable.own is None else {POSITION: count, **notes}
            yield (user_code.seed + count, (None, count - 1), Copied, value), check.record(position, so_far)
    if count < checked_at:
        raise StateError(
            f"it ends after {count} items, but the state was saved after {given}.", stage=user_code.label
        )


def _warn_if_state_lasts(user_code: UserCode, last_load: LastLoad, own: str) -> None:
    """`own` is the state after an epoch's first value, which is the same each time unless something lasts."""
    epoch, earlier = user_code.context.epoch, last_load.latest_start
    last_load.latest_start = epoch, own
    if earlier is not None and earlier[0] != epoch and earlier[1] != own:
        user_code.context.run.report_warning(
            user_code.label,
            f"its state_dict() differs from one epoch to the next, and {user_code.state_hidden_by} after it "
            "cannot save that. A resumed run would start it as a new object. Make it depend on nothing but "
            "the global random generators, which are seeded for each epoch.",
        )


def _values(
    start: StartIterator, user_code: UserCode, last_load: LastLoad, at: Checkpoint
) -> Iterator[tuple[Any, str | None, str | None]]:
    """Give the user's values from a checkpoint on, with its object's state after each and at the start."""
    own_state = OwnState(user_code.label, user_code.context.run, last_load, at.own)
    user_code.restore(at)
    is_first = True
    try:
        user_code.begin()
        for value in start(own_state):
            user_code.end()
            own = own_state.capture()
            if is_first and at.own is not None:
                last_load.first_state_after = own if at.given else None
            elif is_first and last_load.holder is not None and own and own == last_load.first_state_after:
                # Some objects, such as Hugging Face's datasets, start every later pass at a loaded state too.
                last_load.undo()
                yield from _values(start, user_code, last_load, at)
                return
            is_first = False
            yield value, own, own_state.at_start
            user_code.begin()
    except PipeError:
        raise
    except Exception as error:
        raise locate(SampleError(summary(error)), user_code.label, user_code.origin) from error
    finally:
        user_code.end()


def checkpoints_in(state: State) -> Iterator[Checkpoint]:
    """Give the checkpoints of users' objects that are in a state, or in a collection of states."""
    return (load_state(note, Checkpoint(), "of your own") for _, note in notes_in(state, OWN))


def with_snapshots(stream: Stream) -> Stream:
    """Copy each value, since a user's iterator may change it later, while it still waits in a buffer."""
    return (((uid, origin, form, snapshot(value)), state) for (uid, origin, form, value), state in stream)


def _key_of(value: Any) -> int:
    return value_identity(value.get("__key__")) if type(value) is dict else 0
