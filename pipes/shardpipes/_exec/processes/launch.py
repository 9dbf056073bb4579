"""Starts the supervisor process, as a fork of the trainer or as a fresh interpreter."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import traceback

from shardpipes._exec.processes import supervisor
from shardpipes._exec.processes.channel import Channel, FileChannel
from shardpipes._exec.processes.job import Job
from shardpipes._exec.processes.worker import flush_output
from shardpipes._exec.serialisation import dump_graph

_BOOTSTRAP = """\
import json, os, sys
sys.path[:], arguments = json.loads(sys.argv.pop())
from shardpipes._exec.processes.supervisor import spawned
spawned(*arguments)
os._exit(0)
"""


class Supervisor:
    """The trainer's handle on the supervisor, which starts once, before the trainer has many threads."""

    def __init__(self, job: Job, fork: bool) -> None:
        advice = ', or use multiprocessing_context="fork"'
        payload = None if fork else dump_graph(job, "spawned workers", advice)
        self._channel, child_end = FileChannel.pair()
        self._owner_pid = os.getpid()
        self._pid: int | None = None
        # Children inherit the mask, so Ctrl-C cannot reach one before it has set its own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            try:
                self._pid = _fork(job, child_end, self._channel) if fork else _spawn(child_end)
            finally:
                child_end.close()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if payload is not None:
                with contextlib.suppress(EOFError):
                    self._channel.send(payload)
        except BaseException:
            self.close()
            raise

    @property
    def usable(self) -> bool:
        """Whether the supervisor has not been closed, and belongs to this process.

        A fork of the trainer has a copy of this object, but the processes are not its own.
        """
        return self._owner_pid == os.getpid()

    def start(self, planner: Channel, arena_fd: int) -> None:
        """Start a planner and its workers. The planner talks to the trainer over the given channel."""
        with contextlib.suppress(EOFError):  # the caller will see a dead supervisor as a dead planner
            self._channel.send_with_files(supervisor.START, [planner.fileno(), arena_fd])

    def stop(self) -> int | None:
        """End the planner and the workers, and return the planner's exit code."""
        try:
            if self.usable:
                self._channel.send(supervisor.STOP)
                return self._channel.receive()  # type: ignore[no-any-return]
        except BaseException as error:
            self.close()
            if not isinstance(error, EOFError):
                raise
        return None

    def close(self) -> None:
        """End the supervisor itself, and wait for it to exit."""
        if not self.usable:
            return
        self._owner_pid = 0
        with contextlib.suppress(EOFError):
            self._channel.send(None, wait=False)
        self._channel.close()
        if self._pid is not None:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)


def _fork(job: Job, child_end: FileChannel, trainer_end: FileChannel) -> int:
    """Fork the supervisor, which inherits the job, and return its pid."""
    flush_output()  # or the children would print the buffered text again
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        trainer_end.close()
        supervisor.main(lambda: job, child_end, parent)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _spawn(child_end: FileChannel) -> int:
    """Start the supervisor in a fresh interpreter, and return its pid.

    The trainer's main module is not imported again, because the job is sent by value over the channel.
    """
    settings = json.dumps([[os.fspath(path) for path in sys.path], [child_end.fileno(), os.getpid()]])
    os.set_inheritable(child_end.fileno(), True)
    return os.posix_spawn(sys.executable, [sys.executable, "-P", "-c", _BOOTSTRAP, settings], os.environ)
