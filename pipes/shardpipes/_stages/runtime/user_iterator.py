"""Running a user's iterator as a stream, which is seeded at every step and resumed by running it again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from shardpipes._errors import PipeError, SampleError, StateError, summary
from shardpipes._model.digests import extend_digest, value_identity
from shardpipes._model.global_generators import seed_globals
from shardpipes._model.item import Copied, Origin, State, Stream, locate, snapshot
from shardpipes._model.keyed_random import mix
from shardpipes._model.state import load_state
from shardpipes._model.state_notes import IDENTITY
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node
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
        self.context = context
        self.salt = node.salt
        self.is_source = not node.inputs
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


def replay(start: Callable[[], Iterable[Any]], user_code: UserCode, state: State) -> Stream:
    """Give the values of `start()` but for the first `state` of them. An item's data is the user's object."""
    context, state = user_code.context.with_notes_of(state)
    check = ReplayCheck(user_code.label, user_code.salt, context, IDENTITY)
    given, count, so_far = load_state(state, 0, user_code.label), 0, 0
    try:
        user_code.begin()
        for count, value in enumerate(start(), 1):
            user_code.end()
            # What a generator makes of its inputs may change with a map ahead of it, which a resume allows.
            so_far = extend_digest(
                so_far, value_identity(value) if user_code.is_source else user_code.taken + _key_of(value)
            )
            if count == given:
                check.verify(so_far)
            elif count > given:
                yield (user_code.seed + count, (None, count - 1), Copied, value), check.record(count, so_far)
            user_code.begin()
    except PipeError:
        raise
    except Exception as error:
        raise locate(SampleError(summary(error)), user_code.label, user_code.origin) from error
    finally:
        user_code.end()
    if count < given:
        raise StateError(
            f"it ends after {count} items, but the state was saved after {given}.", stage=user_code.label
        )


def with_snapshots(stream: Stream) -> Stream:
    """Copy each value, since a user's iterator may change it later, while it still waits in a buffer."""
    return (((uid, origin, form, snapshot(value)), state) for (uid, origin, form, value), state in stream)


def _key_of(value: Any) -> int:
    return value_identity(value.get("__key__")) if type(value) is dict else 0
