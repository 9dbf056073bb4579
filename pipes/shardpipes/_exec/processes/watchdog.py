"""Notices when a user's iterator has stalled in the planner process."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable

from shardpipes._errors import PipeError, WorkerError
from shardpipes._exec.calls import stall_message
from shardpipes._model.item import locate
from shardpipes._runtime.context import Run

_CHECK_SECONDS = 0.25
_CHECKS_BEFORE_GIVING_UP = 40
_SIGNAL = signal.SIGURG if hasattr(signal, "SIGURG") else signal.SIGINT  # a signal that nobody else sends


class Watchdog:
    """A thread that interrupts a stalled iterator with a signal, whose handler raises the error.

    The error then comes at its place in the stream, and its traceback shows the line that was waiting. If the
    iterator does not react to the signal, as C code may not, the thread calls `give_up`.
    """

    def __init__(self, timeout: float, give_up: Callable[[PipeError], None]) -> None:
        self.run = Run()
        self._timeout = timeout
        self._give_up = give_up
        self._overdue_call: object = None

    def start(self) -> None:
        signal.signal(_SIGNAL, self._interrupt)
        threading.Thread(target=self._watch, name="shardpipes watchdog", daemon=True).start()

    def _watch(self) -> None:
        seen, checks = None, 0  # counting checks, and not seconds, leaves out time spent suspended
        while True:
            time.sleep(_CHECK_SECONDS)
            inside = self.run.inside
            checks = checks + 1 if inside is seen and inside is not None else 0
            seen = inside
            overdue = checks - self._timeout / _CHECK_SECONDS
            if overdue > _CHECKS_BEFORE_GIVING_UP and (error := self._error()):
                return self._give_up(error)
            if overdue > 0:
                self._overdue_call = inside
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _interrupt(self, number: int, frame: object) -> None:
        if error := self._error():
            raise error

    def _error(self) -> PipeError | None:
        """Return the error for the overdue call, or `None` if the iterator has moved on meanwhile."""
        inside = self.run.inside
        if inside is None or inside is not self._overdue_call:
            return None
        return locate(WorkerError(stall_message(self._timeout)), *inside)
