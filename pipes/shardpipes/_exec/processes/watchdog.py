"""Noticing a user's iterator that has stalled in the planner."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable

from shardpipes._errors import PipeError, WorkerError
from shardpipes._exec.calls import stall_message
from shardpipes._model.item import locate
from shardpipes._stages.runtime.context import Run

_CHECK_SECONDS = 0.25
_CHECKS_BEFORE_GIVING_UP = 40
_SIGNAL = signal.SIGURG if hasattr(signal, "SIGURG") else signal.SIGINT  # one that nobody else sends


class Watchdog:
    """Raises inside the iterator, so that the error comes in its place and shows the line that waits.

    If the iterator is deaf to that, as C code may be, `give_up` is called from another thread.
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
        seen, checks = None, 0  # counted, so that time spent suspended is not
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
        inside = self.run.inside
        if inside is None or inside is not self._overdue_call:
            return None
        return locate(WorkerError(stall_message(self._timeout)), *inside)
