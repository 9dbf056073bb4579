"""The parent of the planner and the workers. It has no threads, so forking it is safe, and it cleans up."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import cloudpickle
import torch

from shardpipes._services.processes import worker
from shardpipes._services.processes.arena import Arena
from shardpipes._services.processes.channel import Channel
from shardpipes._services.processes.failures import capture
from shardpipes._services.processes.job import Job
from shardpipes._services.processes.parcels import Parcelled
from shardpipes._services.processes.planner import Bundle, Planner
from shardpipes._services.processes.pool import Workers
from shardpipes._storage.disk.spool import clear_abandoned

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def spawned(lifeline_fd: int, trainer_fd: int, arena_fd: int, trainer_pid: int) -> None:
    """The entry point in a fresh interpreter, which is sent its job."""
    lifeline, trainer = (Channel(socket.socket(fileno=fd)) for fd in (lifeline_fd, trainer_fd))
    for fd in (lifeline_fd, trainer_fd, arena_fd):
        os.set_inheritable(fd, False)
    main(lambda: cloudpickle.loads(lifeline.receive()), lifeline, trainer, arena_fd, trainer_pid)


def main(
    get_job: Callable[[], Job], lifeline: Channel, trainer: Channel, arena_fd: int, trainer_pid: int
) -> None:
    """Returns once the trainer says so or dies, or the planner ends."""
    children: list[BaseProcess] = []
    try:
        _prepare_process()
        try:
            reports = _start(get_job(), children, lifeline, trainer, arena_fd)
        except Exception as error:
            trainer.send(Bundle(None, failure=capture(error, "starting the workers")))
            return
        trainer.close()
        watched = {child.sentinel: number for number, child in enumerate(children)}
        # Another child of the trainer may hold the lifeline open, hence the look at the parent's pid.
        while os.getppid() == trainer_pid:
            for ready in wait([lifeline.fileno(), *watched], timeout=0.5):
                if ready not in watched:
                    return
                number = watched.pop(ready)
                children[number].join()
                if children[number] is children[-1]:
                    lifeline.send(children[number].exitcode)
                    return
                with contextlib.suppress(EOFError):
                    reports.send((number, children[number].exitcode))
    except EOFError:
        pass
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.join()
        clear_abandoned()


def _prepare_process() -> None:
    gc.freeze()  # the trainer's objects are not ours to collect, and visiting them would copy their pages
    torch.set_num_threads(1)
    multiprocessing.current_process().daemon = False  # or it may have no children
    # Signals for the whole job are the trainer's to act on. If it dies of one, we follow.
    signal.set_wakeup_fd(-1)
    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    for number in (*handled, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # By default glibc returns a batch's worth of images to the kernel after each batch, and then
        # faults the same pages in again.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _start(
    job: Job, children: list[BaseProcess], lifeline: Channel, trainer: Channel, arena_fd: int
) -> Channel:
    """Start the workers and then the planner. Returns the channel on which to tell it of their deaths."""
    root, programs = job.compile()
    ends: list[Channel] = []
    for number in range(job.workers):
        ours, theirs = Channel.pair()
        ends.append(ours)
        name = f"worker {number}"

        def work(arena: Arena, name: str = name, planner: Channel = theirs) -> None:
            worker.serve(name, programs, planner, arena)

        children.append(_fork(name, work, arena_fd, closing=[lifeline, trainer, *ends]))
        theirs.close()
    reports, nursery = Channel.pair()

    def plan(arena: Arena) -> None:
        Planner(job, root, Workers(programs, ends, nursery, trainer, arena), trainer, arena).serve()

    children.append(_fork("planner", plan, arena_fd, closing=[lifeline, reports]))
    for channel in (*ends, nursery):
        channel.close()
    return reports


def _fork(name: str, target: Callable[[Arena], None], arena_fd: int, closing: list[Channel]) -> BaseProcess:
    parent = os.getpid()

    def run() -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        for channel in closing:
            channel.close()
        if os.getppid() == parent:
            Parcelled.arena = Arena(arena_fd)
            with contextlib.suppress(EOFError):
                target(Parcelled.arena)

    # Not a bare fork: users' queues, locks and manager proxies rely on multiprocessing's hooks.
    process = multiprocessing.get_context("fork").Process(target=run, name=f"shardpipes {name}")
    process.start()
    return process
