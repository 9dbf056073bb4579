"""Which failures are worth another try, and how often."""

from __future__ import annotations

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, wait
from typing import TypeVar

from shardpipes._errors import ShardError, redact, shown
from shardpipes._storage import settings
from shardpipes._storage.crew import Crew
from shardpipes._traffic import traffic

T = TypeVar("T")

_log = logging.getLogger("shardpipes")
_jitter = random.SystemRandom()  # the global generator belongs to the user's functions
_LONGEST_PAUSE = 10
_TIMEOUTS = 4
_WORTH_A_WARNING = 4


class Transient(Exception):
    """A failure that may pass. `retries` lowers the number of further tries."""

    def __init__(self, problem: str, retries: int | None = None) -> None:
        super().__init__(redact(problem))
        self.retries = retries


class Missing(ShardError):
    """There is no such object."""


class Denied(ShardError):
    """The store refuses these credentials or this request."""


def changed() -> ShardError:
    return ShardError("it changed while it was being read. Let the job that writes it finish first.")


class Patience:
    """Counts the failures in a row of one request."""

    _quiet_until = 0.0
    """When a store is down, dozens of requests fail at once."""

    def __init__(self, url: str, cancel: threading.Event | None = None) -> None:
        self._url = url
        self._cancel = cancel or threading.Event()
        self._failures = 0
        self._since = 0.0

    def progress(self) -> None:
        if self._cancel.is_set():
            raise CancelledError
        self._failures = 0

    def pause(self, failure: Transient) -> None:
        """Wait before the next try, or give up."""
        if not self._failures:
            self._since = time.monotonic()
        self._failures += 1
        waited = time.monotonic() - self._since
        allowed = settings.retries() if failure.retries is None else min(failure.retries, settings.retries())
        # Stalls take a whole timeout each, so they get fewer tries.
        if self._failures > allowed or waited > _TIMEOUTS * settings.timeout() + _LONGEST_PAUSE * allowed / 2:
            raise ShardError(f"gave up after {self._failures} tries: {failure}", url=self._url) from None
        traffic.get().retries += 1
        level = logging.INFO
        if self._failures >= _WORTH_A_WARNING and time.monotonic() > Patience._quiet_until:
            level, Patience._quiet_until = logging.WARNING, time.monotonic() + _LONGEST_PAUSE
        _log.log(level, "%r: try %d failed: %s", shown(self._url), self._failures, failure)
        if self._cancel.wait(min(0.05 * 2**self._failures, _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)):
            raise CancelledError


def retried(url: str, attempt: Callable[[], T], cancel: threading.Event | None = None) -> T:
    patience = Patience(url, cancel)
    while True:
        try:
            return attempt()
        except Transient as failure:
            patience.pause(failure)


def stalled(seconds: float) -> Transient:
    return Transient(f"nothing arrived for {seconds:g} s (see SHARDPIPES_TIMEOUT).")


def within(seconds: float, job: Callable[[], T]) -> T:
    """A deadline for a call that has none. If it passes, the call is left behind on its thread."""
    future = Crew(1).submit(job)
    if not wait([future], seconds).done:
        raise stalled(seconds)
    return future.result()
