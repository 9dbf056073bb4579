"""Finishing the writers that a program has left open, as Python does with files."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import weakref
from typing import Self

from shardpipes._errors import printable, summary
from shardpipes._writing.counts_file import write_waiting_counts

_open: weakref.WeakSet[Writer] = weakref.WeakSet()
_failures: list[str] = []
_hooked_pid = 0


class Writer:
    """A context manager that closes the writer, or abandons the current shard if the block raises.

    A writer that is left open is closed when it is dropped or the program ends. If that fails, so does the
    program.
    """

    _owner_pid = 0

    def close(self) -> None:
        """Finish the current shard and write the index. Leaving a `with` block does this too."""
        raise NotImplementedError

    def _abandon(self) -> None:
        raise NotImplementedError

    def _close_at_the_latest(self) -> None:
        global _hooked_pid
        self._owner_pid = os.getpid()
        _open.add(self)
        if _hooked_pid != os.getpid():
            _hooked_pid = os.getpid()
            atexit.register(_at_exit)
            multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)  # its children skip `atexit`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    def __del__(self) -> None:
        if self._owner_pid == os.getpid():  # a forked child must leave its parent's shard alone
            self._owner_pid = 0
            try:
                self.close()
            except Exception as error:
                _failures.append(summary(error))


def _at_exit() -> None:
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for writer in list(_open):
        if has_crashed and writer._owner_pid == os.getpid():
            writer._abandon()
        writer.__del__()
    try:
        write_waiting_counts()
    except Exception as error:
        _failures.append(summary(error))
    if _failures:
        print(
            printable(f"A writer that was left open has failed: {_failures[0]}"), file=sys.stderr, flush=True
        )
        sys.stdout.flush()
        os._exit(1)  # an exception would leave the exit status at 0
