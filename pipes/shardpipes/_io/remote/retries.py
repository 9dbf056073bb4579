"""Decides which failures are retried, how often, and after what pause."""

from __future__ import annotations

import contextlib
import logging
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from time import monotonic
from typing import TypeVar

from shardpipes._errors import PipeError, ShardError, shown, summary
from shardpipes._errors.masking import scrubbed
from shardpipes._io import settings
from shardpipes._io.remote import hosts
from shardpipes._io.urls import Options
from shardpipes._traffic import traffic

T = TypeVar("T")

MIN_PROGRESS = 4 << 10
"""A download that brings fewer bytes than this in one timeout, or in one try, counts as stalled."""

_log = logging.getLogger("shardpipes")
_jitter = random.SystemRandom()  # the global generator belongs to the user's functions
_MAX_PAUSE = 10
_MAX_TIMEOUTS = 4
_WARN_AFTER_FAILURES = 4

_quiet_until: dict[str, float] = {}
"""The time before which no further warning is logged about each store.

When a store is down, dozens of requests fail at once.
"""


class Transient(Exception):
    """A failure that may not happen again on another try.

    `retries` lowers the number of further tries, and `wait` is the pause in seconds that the store asks for.
    """

    def __init__(self, problem: str, retries: int | None = None, wait: float | None = None) -> None:
        super().__init__(problem + (f" It asks for a pause of {wait:,.0f} s." if wait else ""))
        self.retries = retries
        self.wait = wait


class Missing(ShardError):
    """There is no such object."""


class Denied(ShardError):
    """The store refuses these credentials or this request."""

    code: str | None = None
    """S3's name for the reason, such as `ExpiredToken`."""
    region: str | None = None
    """The region that S3 says the bucket is in."""


def changed() -> ShardError:
    """Return the error for a remote object that changed while it was being read."""
    return ShardError("it changed while it was being read. Let the job that writes it finish first.")


def is_transient_status(status: int) -> bool:
    """Whether a response with this HTTP status is worth another try."""
    return status >= 500 or status in (408, 429)


class Backoff:
    """Counts a request's consecutive failures, pauses between tries, and decides when to give up."""

    def __init__(self, url: str, options: Options, cancel: threading.Event | None = None) -> None:
        self._url = url
        self._options = options
        self._cancel = cancel or threading.Event()
        self._failures = 0
        self._outage_start = 0.0
        self._waited_as_asked = 0.0
        self._received = 0
        """The number of new bytes that the current try has brought."""

    def deliver(self, chunk: bytes) -> Iterator[bytes]:
        """Yield a chunk and count it as progress. The time that its reader takes does not count as outage."""
        if self._cancel.is_set():
            raise CancelledError
        self._received += len(chunk)
        if self._received >= MIN_PROGRESS:
            self._failures = 0
        yielded_at = monotonic()
        yield chunk
        self._outage_start += monotonic() - yielded_at

    def pause(self, failure: Transient) -> None:
        """Wait before the next try, or raise a `ShardError` if no try is left."""
        if not self._failures:
            self._outage_start, self._waited_as_asked = monotonic(), 0.0
        self._failures += 1
        received, self._received = self._received, 0
        waited = monotonic() - self._outage_start
        # Maintenance pages often ask for an hour, whatever the outage takes. Those get the usual pauses.
        asked = failure.wait if failure.wait and failure.wait <= settings.outage_timeout() else 0.0
        outage_left = self._longest_outage(failure, bool(asked)) - waited
        if outage_left <= 0 and not self._has_tries_left(failure, waited, asked):
            raise self._final_error(failure, waited, received) from None
        traffic.get().retries += 1
        self._report(failure, asked, outage_left)
        self._waited_as_asked += asked
        backoff = min(0.05 * 2 ** min(self._failures, 16), _MAX_PAUSE) * _jitter.uniform(0.5, 1)
        _sleep(max(backoff, asked + _jitter.uniform(0, min(asked / 10, 1))), self._cancel)

    def _longest_outage(self, failure: Transient, asked_to_wait: bool) -> float:
        """Return the seconds for which to keep trying however many tries fail, or 0 if tries are counted.

        A store gets this time if it has worked before or says when to come back, unless the user or the
        failure has set a number of retries.
        """
        if settings.retries_are_set() or failure.retries is not None:
            return 0
        expected_back = asked_to_wait or hosts.has_worked(self._url, self._options)
        return settings.outage_timeout() if expected_back else 0

    def _has_tries_left(self, failure: Transient, waited: float, asked: float) -> bool:
        allowed = settings.retries() if failure.retries is None else min(failure.retries, settings.retries())
        # Stalls take a whole timeout each, so they get fewer tries.
        longest = _MAX_TIMEOUTS * settings.timeout() + _MAX_PAUSE * allowed / 2
        return (
            self._failures <= allowed
            and waited - self._waited_as_asked <= longest
            and self._waited_as_asked + asked <= settings.outage_timeout()
        )

    def _report(self, failure: Transient, asked: float, outage_left: float) -> None:
        """Log a failed try. Repeated failures and long pauses are warnings, rate-limited per store."""
        level, store = logging.INFO, hosts.store_name(self._url) if "://" in self._url else ""
        serious = self._failures >= _WARN_AFTER_FAILURES or asked >= 1
        if serious and monotonic() >= _quiet_until.get(store, 0):
            level, _quiet_until[store] = logging.WARNING, monotonic() + _MAX_PAUSE
        outlook = f" Trying again for up to {outage_left:,.0f} s." if outage_left > 0 else ""
        problem = scrubbed(str(failure), self._url, self._options)
        _log.log(level, "%r: try %d failed: %s%s", shown(self._url), self._failures, problem, outlook)

    def _final_error(self, failure: Transient, waited: float, received: int) -> ShardError:
        problem = f"gave up after {self._failures} tries: {failure}"
        if 0 < received < MIN_PROGRESS:
            problem += f" The last try brought only {received:,} new bytes, which counts as stalled."
        if self._longest_outage(failure, bool(failure.wait)):
            problem += f" That took {waited:,.0f} s. Raise SHARDPIPES_OUTAGE_TIMEOUT to wait longer."
        return ShardError(problem, url=self._url)


@contextlib.contextmanager
def keeping_secrets(url: str, options: Options) -> Iterator[None]:
    """Let an error leave the block only as one of the library's, with no secret and with nothing chained.

    Every request is made within this block. The exceptions of clients quote signed URLs and headers, and
    `raise ... from None` would only keep them from being printed.
    """
    try:
        try:
            yield
        except (PipeError, CancelledError):
            raise
        except Exception as error:
            raise ShardError(summary(error), url=url) from None
    except PipeError as error:
        error.args = (scrubbed(error.args[0], url, options),)
        error.__cause__ = error.__context__ = None
        raise


def retrying(
    url: str, options: Options, attempt: Callable[[], T], cancel: threading.Event | None = None
) -> T:
    """Call `attempt` until it stops raising `Transient`, or until `Backoff` gives up."""
    backoff = Backoff(url, options, cancel)
    with keeping_secrets(url, options):
        while True:
            try:
                result = attempt()
            except Transient as failure:
                backoff.pause(failure)
            except Missing:
                hosts.note_working(url, options)  # the store did answer. A writer's first request gets this.
                raise
            else:
                hosts.note_working(url, options)
                return result


def _sleep(seconds: float, cancel: threading.Event) -> None:
    if cancel.wait(seconds):
        raise CancelledError
