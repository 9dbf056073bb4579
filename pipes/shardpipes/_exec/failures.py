"""Errors between processes. Pickle alone would lose their cause and their traceback."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import traceback
from typing import NamedTuple

from shardpipes._errors import PipeError, Unfetched, WorkerError, summary

MAX_DEATHS = 3
"""In one place, before it is taken for the cause and not for chance."""

_TRACEBACK_PREFIX = "\nIn "


class Failure(NamedTuple):
    error: PipeError | Unfetched
    cause: bytes | None

    def rebuild(self) -> PipeError | Unfetched:
        if self.cause is not None:
            with contextlib.suppress(Exception):  # many exception classes do not unpickle; the note remains
                self.error.__cause__ = pickle.loads(self.cause)
        return self.error


def capture(error: BaseException, process: str) -> Failure:
    if isinstance(error, Unfetched):
        return Failure(error, None)
    original = error.__cause__ if isinstance(error, PipeError) else error
    sent = error if isinstance(error, PipeError) else WorkerError(f"{process} failed: {summary(error)}")
    has_traceback = any(note.startswith(_TRACEBACK_PREFIX) for note in getattr(sent, "__notes__", ()))
    if not has_traceback:
        lines = traceback.format_exception(original or error)
        sent.add_note(f"{_TRACEBACK_PREFIX}{process} (pid {os.getpid()}):\n{''.join(lines).rstrip()}")
    try:
        return Failure(sent, None if original is None else pickle.dumps(original))
    except Exception:
        return Failure(sent, None)


def describe_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "died"
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    is_sigkill = exit_code == -signal.SIGKILL
    hint = ", which is how the kernel ends a process when memory runs out" if is_sigkill else ""
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"
