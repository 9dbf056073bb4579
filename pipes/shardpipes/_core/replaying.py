"""Running a user's iterator as a stream: seeded at every step, and resumed by running it again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from shardpipes._core.context import Context
from shardpipes._core.item import Copied, Origin, State, Stream, locate
from shardpipes._core.keys import mix
from shardpipes._core.plan import Node
from shardpipes._core.seeding import seed_globals
from shardpipes._errors import PipeError, SampleError, StateError, summary


class Turn:
    """The times when the user's code runs. The global generators are seeded at the start of each.

    In between, other stages may have drawn from them or not, depending on the reading service.
    """

    def __init__(self, node: Node, context: Context) -> None:
        self.key = context.order_key(node.salt)
        self.label = node.label
        self.origin: Origin = None, None
        """Of the input that the user's code took last."""
        self._run = context.run
        self._seeded = node.stage.seeded
        self._calls = 0

    def begin(self) -> None:
        if self._seeded:
            self._calls += 1
            seed_globals(mix(self.key + self._calls))
        self._run.inside = self.label, self.origin

    def end(self) -> None:
        self._run.inside = None


def replay(start: Callable[[], Iterable[Any]], turn: Turn, state: State) -> Stream:
    given, count = state or 0, 0
    try:
        turn.begin()
        for count, value in enumerate(start(), 1):
            turn.end()
            if count > given:
                yield (turn.key + count, (None, count - 1), Copied, value), count
            turn.begin()
    except PipeError:
        raise
    except Exception as error:
        raise locate(SampleError(summary(error)), turn.label, turn.origin) from error
    finally:
        turn.end()
    if count < given:
        raise StateError(
            f"it ends after {count} items, but the state was saved after {given}.", stage=turn.label
        )
