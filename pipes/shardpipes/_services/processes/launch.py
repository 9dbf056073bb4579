"""Starting the nursery, as a fork of the trainer or as a fresh interpreter."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator

import cloudpickle

from shardpipes._errors import WorkerError, summary
from shardpipes._services.processes import nursery
from shardpipes._services.processes.channel import Channel
from shardpipes._services.processes.job import Job

_BOOTSTRAP = """\
import json, os, sys
sys.path[:], arguments = json.loads(sys.argv.pop())
from shardpipes._services.processes.nursery import spawned
spawned(*arguments)
os._exit(0)
"""


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
    """Children inherit the mask, so Ctrl-C cannot reach one before it has set its own handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def pickled(job: Job) -> bytes:
    try:
        return cloudpickle.dumps(job)  # type: ignore[no-any-return]
    except Exception as error:
        raise WorkerError(
            f"the graph cannot be sent to spawned workers: {summary(error)}. Make that object inside the "
            'function that uses it, or use multiprocessing_context="fork".'
        ) from error


def fork(job: Job, lifeline: Channel, trainer: Channel, arena_fd: int, closing: list[Channel]) -> int:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # or the children would print it again
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        for channel in closing:
            channel.close()
        nursery.main(lambda: job, lifeline, trainer, arena_fd, parent)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def spawn(lifeline: Channel, trainer: Channel, arena_fd: int) -> int:
    """The trainer's main module is not imported again: the job arrives by value, on the lifeline."""
    fds = [lifeline.fileno(), trainer.fileno(), arena_fd]
    settings = json.dumps([[os.fspath(path) for path in sys.path], [*fds, os.getpid()]])
    for fd in fds:
        os.set_inheritable(fd, True)
    try:
        return os.posix_spawn(sys.executable, [sys.executable, "-P", "-c", _BOOTSTRAP, settings], os.environ)
    finally:
        os.set_inheritable(arena_fd, False)
