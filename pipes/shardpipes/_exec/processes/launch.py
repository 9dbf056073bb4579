"""Starting the nursery, as a fork of the trainer or as a fresh interpreter."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import traceback

import cloudpickle

from shardpipes._errors import WorkerError, summary
from shardpipes._exec.processes import supervisor
from shardpipes._exec.processes.channel import Channel, FileChannel
from shardpipes._exec.processes.job import Job

_BOOTSTRAP = """\
import json, os, sys
sys.path[:], arguments = json.loads(sys.argv.pop())
from shardpipes._exec.processes.supervisor import spawned
spawned(*arguments)
os._exit(0)
"""


class Supervisor:
    """The trainer's hold on it. It is made once, before the trainer has many threads."""

    def __init__(self, job: Job, fork: bool) -> None:
        payload = None if fork else _pickled(job)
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
        """A fork of the trainer has a copy of this object, but the processes are not its own."""
        return self._owner_pid == os.getpid()

    def start(self, planner: Channel, arena_fd: int) -> None:
        with contextlib.suppress(EOFError):  # it shows as the planner's death
            self._channel.send_with_files(supervisor.START, [planner.fileno(), arena_fd])

    def stop(self) -> int | None:
        """End the planner and the workers. Returns the planner's exit code."""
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
        if not self.usable:
            return
        self._owner_pid = 0
        with contextlib.suppress(EOFError):
            self._channel.send(None, wait=False)
        self._channel.close()
        if self._pid is not None:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)


def _pickled(job: Job) -> bytes:
    try:
        return cloudpickle.dumps(job)  # type: ignore[no-any-return]
    except Exception as error:
        raise WorkerError(
            f"the graph cannot be sent to spawned workers: {summary(error)}. Make that object inside the "
            'function that uses it, or use multiprocessing_context="fork".'
        ) from error


def _fork(job: Job, channel: FileChannel, trainer_end: FileChannel) -> int:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # or the children would print it again
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        trainer_end.close()
        supervisor.main(lambda: job, channel, parent)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _spawn(channel: FileChannel) -> int:
    """The trainer's main module is not imported again: the job arrives by value, on the lifeline."""
    settings = json.dumps([[os.fspath(path) for path in sys.path], [channel.fileno(), os.getpid()]])
    os.set_inheritable(channel.fileno(), True)
    return os.posix_spawn(sys.executable, [sys.executable, "-P", "-c", _BOOTSTRAP, settings], os.environ)
