"""Running a user's iterator as a stream, which is seeded at every step and can be resumed."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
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
from shardpipes._stages.runtime.context import Context, ObjectMoved
from shardpipes._stages.runtime.node import Node
from shardpipes._stages.runtime.own_state import ObjectMemory, OwnState, Place, Start, state_if_any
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
        self.stateful_object = node.stage.stateful_object
        self.can_run_twice = node.stage.behaviour.can_run_twice
        self.token = object()
        """It stands for this stream in the object's memory, which must not keep the stream alive."""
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

StartIterator: TypeAlias = Callable[[OwnState], Iterable[Any]]
"""It starts the user's iterator, and offers `OwnState.attach` the objects that may have a state."""


def replay(start: StartIterator, user_code: UserCode, state: State, memory: ObjectMemory) -> Stream:
    """Give the values of `start` but for the first `state` of them. An item's data is the user's object.

    An object has one position. So if another stream has read it in the meantime, this one resumes it.
    """
    while True:
        memory.reader, stream = user_code.token, _resumed(start, user_code, state, memory)
        for item, state in stream:
            yield item, state
            if memory.reader is not user_code.token and _holds_the_position(user_code, state):
                break
        else:
            return
        stream.close()


def _holds_the_position(user_code: UserCode, state: State) -> bool:
    """Whether the position is in an object that all streams share, and not in the iterator alone."""
    notes, given = take_notes(state)
    checkpoint = notes.get(note_name(OWN, user_code.salt))
    is_in_state = checkpoint is not None and (checkpoint.given or given == 1)
    return not user_code.can_run_twice or (user_code.stateful_object is not None and bool(is_in_state))


def _resumed(
    start: StartIterator, user_code: UserCode, state: State, memory: ObjectMemory
) -> Generator[tuple[Item, State], None, None]:
    """Start the user's iterator, and take it to a state.

    If the user's object has a state of its own, a resume starts from that state one value early. The last
    value that was given must come again, and leave the object in the same state as it did then. Otherwise the
    state is of no use, perhaps because the object updates it only after its `yield`, and the iterator runs
    from its start as any other does. A source whose state says nothing of a position runs from its start too,
    but with the state that it had there.
    """
    context, state = user_code.context.with_notes_of(state)
    given = load_state(state, 0, user_code.label)
    checkpoint = load_state(context.notes.get(note_name(OWN, user_code.salt)), Checkpoint(), user_code.label)
    if state is None and (first := known_start(context, memory, user_code.seed)) is not None:
        checkpoint = Checkpoint(own=first.own, following=first.following)
    memory.is_in_place = True
    for attempt in _attempts(checkpoint, user_code.stateful_object, memory):
        with suppress(PipeError):
            next(stream := _values_after(given, start, user_code, context, memory, attempt))
            break
    else:
        if checkpoint.given:
            context.run.report_warning(
                user_code.label,
                "after load_state_dict() it did not go on where it was, so the epoch is read again up to "
                "that place. Its state_dict() must hold its position and any buffer as they are at each "
                "yield, and __iter__ must go on from a loaded state.",
            )
        if checkpoint.own is not None:
            memory.undo()
        next(stream := _values_after(given, start, user_code, context, memory, Checkpoint()))
    yield from stream


def _attempts(checkpoint: Checkpoint, holder: Any, memory: ObjectMemory) -> Iterator[Checkpoint]:
    """Give the ways in which an object may be brought to a checkpoint, in the order in which to try them.

    The state ahead of a pass is left over from the one before it, so it is loaded only if need be. Some
    objects then go on with that earlier pass, and begin the wanted one when they are next iterated.
    """
    if checkpoint.own is None:
        return
    if checkpoint.given:
        yield checkpoint
        return
    as_it_is, before = checkpoint._replace(own=None), state_if_any(holder)
    yield as_it_is
    if before is not None and memory.holder is not holder:
        # That attempt has taken a value, which an undo must give back too.
        memory.holder, memory.state_before = holder, user_state.from_text(before)
    yield checkpoint
    yield as_it_is


def known_start(context: Context, memory: ObjectMemory, seed: int) -> Start | None:
    """Return how the object began the pass with this seed, if it had begun it before a resume."""
    starts = (of_pass.get((memory, context.concat_part)) for of_pass in context.object_starts)
    return next((start for start in starts if start is not None and start.seed == seed), None)


def run_to_place(start: StartIterator, user_code: UserCode, memory: ObjectMemory, place: Place) -> None:
    """Take a source to where an earlier run left it, by running it through its last value again.

    To load its state would not do, since its next pass might then start at the end of the last one.
    """
    context, given = user_code.context.with_notes_of(place.last)
    checkpoint = load_state(context.notes.get(note_name(OWN, user_code.salt)), Checkpoint(), user_code.label)
    if not checkpoint.given and given != 1:  # its state holds no position
        user_code.stateful_object.load_state_dict(user_state.from_text(place.own))
        return
    user_code.seed = place.seed
    for attempt in _attempts(checkpoint, user_code.stateful_object, memory):
        rest = _values_after(given, start, user_code, context, memory, attempt)
        with suppress(PipeError), closing(rest):
            next(rest)
            if place.has_ended:
                next(rest, None)
            return
    memory.undo()
    raise StateError("after load_state_dict() it did not go on where it was.")


def opening_of_a_pass(start: StartIterator, user_code: UserCode, memory: ObjectMemory) -> int:
    """Begin a pass and drop it. Return a digest of its first value and state, as `Start.following` has."""
    with suppress(PipeError), closing(_values(start, user_code, memory, Checkpoint())) as values:
        for value, own, _ in values:
            return _following(own, value)
    return 0


def _values_after(
    given: int,
    start: StartIterator,
    user_code: UserCode,
    context: Context,
    memory: ObjectMemory,
    at: Checkpoint,
) -> Generator[Any, None, None]:
    """Run the iterator from a checkpoint. Yield `None` when `given` values have gone by, then the rest."""
    check = ReplayCheck(user_code.label, user_code.salt, context, IDENTITY)
    count, so_far, note = at.given, at.digest, note_name(OWN, user_code.salt)
    user_code.is_replaying = given > 0
    checked_at = given or int(bool(at.following))
    if not checked_at:
        yield None
    usable, expected = at, at.following
    # A pass that is made again keeps its first start, since another branch may have moved the object since.
    known = known_start(context, memory, user_code.seed) if expected else None
    for count, (value, own, first_own) in enumerate(_values(start, user_code, memory, at), at.given + 1):
        # What a generator makes of its inputs may change with a map ahead of it, which a resume allows.
        identity = value_identity(value) if user_code.is_source else user_code.taken + _key_of(value)
        so_far = extend_digest(so_far, identity)
        before, at = at, Checkpoint() if own is None else user_code.checkpoint(count, so_far, own)
        following = 0 if own is None else _following(own, value)
        # The state of a source that stays the same from one value to the next is no position.
        if count == 1 or own is None:
            usable = Checkpoint(own=own and (first_own if known is None else known.own))
        elif before.own is not None and (own != before.own or not user_code.is_source):
            usable = before
        notes = usable.own and {POSITION: count, note: usable._replace(following=following)}
        state = check.record(notes or count, so_far)
        if user_code.stateful_object is not None:
            # Only a source is taken to its place by running it, for which it needs the stream's state.
            last = state if user_code.is_source else count
            memory.place = None if own is None else Place(own, user_code.seed, last)
            first = None
            if count == 1 and usable.own:
                first = Start(user_code.seed, usable.own, following, context.concat_part)
                # Another branch may begin before the report arrives, which workers hold back.
                for of_pass in context.object_starts if context.run.trial is None else ():
                    of_pass.setdefault((memory, context.concat_part), first)
            context.run.report(ObjectMoved(memory, first, memory.place))
        if count == checked_at:
            check.verify(so_far)
            if expected and expected != following:
                raise check.failure()
            user_code.is_replaying = False
            yield None
        if count > given:
            yield (user_code.seed + count, (None, count - 1), Copied, value), state
    if count < checked_at:
        raise StateError(
            f"it ends after {count} items, but the state was saved after {given}.", stage=user_code.label
        )


def _values(
    start: StartIterator, user_code: UserCode, memory: ObjectMemory, at: Checkpoint
) -> Generator[tuple[Any, str | None, str | None], None, None]:
    """Give the user's values from a checkpoint on, with its object's state after each and at the start."""
    own_state = OwnState(user_code.label, user_code.context.run, memory, at.own)
    user_code.restore(at)
    is_first, has_ended = True, False
    try:
        user_code.begin()
        for value in start(own_state):
            user_code.end()
            own = own_state.capture()
            if is_first and at.own is not None:
                memory.first_state_after = own if at.given else None
            elif is_first and memory.holder is not None and own and own == memory.first_state_after:
                # Some objects, such as Hugging Face's datasets, start every later pass at a loaded state too.
                memory.undo()
                yield from _values(start, user_code, memory, at)
                return
            is_first = False
            yield value, own, own_state.at_start
            user_code.begin()
        has_ended = True
    except PipeError:
        raise
    except Exception as error:
        raise locate(SampleError(summary(error)), user_code.label, user_code.origin) from error
    finally:
        user_code.end()
        if memory.reader is user_code.token and user_code.stateful_object is not None:
            # An iterator may change its object once more when it ends or is dropped.
            memory.state_at_rest = own = state_if_any(user_code.stateful_object)
            if has_ended and own is not None:
                memory.place = (memory.place or Place(own))._replace(own=own, has_ended=True)
                user_code.context.run.report(ObjectMoved(memory, None, memory.place))


def with_snapshots(stream: Stream) -> Stream:
    """Copy each value, since a user's iterator may change it later, while it still waits in a buffer."""
    return (((uid, origin, form, snapshot(value)), state) for (uid, origin, form, value), state in stream)


def _following(own: str | None, value: Any) -> int:
    """Return the digest of a value, and of the object's state after it."""
    return digest(own, value_identity(value))


def _key_of(value: Any) -> int:
    return value_identity(value.get("__key__")) if type(value) is dict else 0
