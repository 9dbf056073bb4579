"""Detects stalled downloads, in which nothing arrives, or so little that they would never end."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from shardpipes._io import settings
from shardpipes._io.remote.retries import MIN_PROGRESS, Transient
from shardpipes._io.thread_pool import ThreadPool

T = TypeVar("T")


class Stalled(Transient):
    """A request made too little progress within the timeout."""

    def __init__(self, seconds: float, received: int = 0) -> None:
        problem = f"nothing arrived for {seconds:g} s"
        if received:
            problem = (
                f"the download has stalled: only {received:,} of the {MIN_PROGRESS:,} bytes that are "
                f"expected every {seconds:g} s arrived"
            )
        super().__init__(f"{problem} (see SHARDPIPES_TIMEOUT).")


class StallDetector:
    """Allows one timeout for the first byte of a response, and one for every `MIN_PROGRESS` bytes after it.

    The reader reports how long it waited, so the time that it spends on other things does not count.
    """

    def __init__(self) -> None:
        self.timeout = settings.timeout()
        self._started = False
        self._received = 0
        self._waited = 0.0

    def record(self, size: int, seconds: float) -> None:
        """Note a wait of `seconds` that brought `size` bytes."""
        self._received += size
        self._waited += seconds
        if self._received >= MIN_PROGRESS or (size and not self._started):
            self._started, self._received, self._waited = True, 0, 0.0

    def check(self) -> None:
        """Raise `Stalled` if the timeout is used up.

        Call this before waiting for more bytes, so that a complete response is never rejected.
        """
        if self._waited >= self.timeout:
            raise Stalled(self.timeout, self._received)


def run_with_timeout(seconds: float, job: Callable[[], T]) -> T:
    """Run a call that has no timeout of its own, and raise `Stalled` if it takes longer than `seconds`.

    A call that times out is left running on its thread.
    """
    future = ThreadPool(1).submit(job)
    if not wait([future], seconds).done:
        raise Stalled(seconds)
    return future.result()
