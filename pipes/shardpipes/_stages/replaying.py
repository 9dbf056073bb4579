"""Running a user's iterator as a stream: seeded at every step, and resumed by running it again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from shardpipes._core.item import Copied, Origin, State, Stream, locate
from shardpipes._core.keys import mix
from shardpipes._core.seeding import seed_globals
from shardpipes._errors import PipeError, SampleError, StateError, summary


class Seeder:
    """Seeds the global generators whenever the user's code is about to go on.

    In between, other stages may have drawn from them or not, depending on the reading service.
    """

    def __init__(self, key: int, enabled: bool = True) -> None:
        self.key = key
        self.origin: Origin = None, None
        """Of the input that the user's code took last."""
        self._enabled = enabled
        self._calls = 0

    def __call__(self) -> None:
        if self._enabled:
            self._calls += 1
            seed_globals(mix(self.key + self._calls))


def replay(start: Callable[[], Iterable[Any]], seed: Seeder, label: str, state: State) -> Stream:
    given, count = state or 0, 0
    try:
        seed()
        for count, value in enumerate(start(), 1):
            if count > given:
                yield (seed.key + count, (None, count - 1), Copied, value), count
            seed()
    except PipeError:
        raise
    except Exception as error:
        raise locate(SampleError(summary(error)), label, seed.origin) from error
    if count < given:
        raise StateError(f"it ends after {count} items, but the state was saved after {given}.", stage=label)
