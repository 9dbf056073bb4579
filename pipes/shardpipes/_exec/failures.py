"""Sends errors between processes with their cause and their traceback, which pickle alone would lose."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import traceback
from typing import NamedTuple

from shardpipes._errors import PipeError, Unfetched, WorkerError, summary

MAX_DEATHS = 3
"""Once this many processes have died at the same place in a stream, that is an error and not chance."""

_TRACEBACK_PREFIX = "\nIn "


class Failure(NamedTuple):
    """An error in a form that can be sent to another process. Its traceback is in a note on the error."""

    error: PipeError | Unfetched
    cause: bytes | None
    """The pickle of the error's cause, if it has a cause that can be pickled."""

    def rebuild(self) -> PipeError | Unfetched:
        """Return the error, with its cause attached if that can be unpickled."""
        if self.cause is not None:
            with contextlib.suppress(Exception):  # many exception classes do not unpickle; the note remains
                self.error.__cause__ = pickle.loads(self.cause)
        return self.error


def capture(error: BaseException, process: str) -> Failure:
    """Prepare an error to be sent. `process` is how the message and the traceback name this process.

    An error that has come from yet another process keeps the traceback that it got there.
    """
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
    """Return the words that complete a sentence such as "worker 2 ..."."""
    if exit_code is None:
        return "died"
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    is_sigkill = exit_code == -signal.SIGKILL
    hint = ", which is how the kernel ends a process when memory runs out" if is_sigkill else ""
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"
