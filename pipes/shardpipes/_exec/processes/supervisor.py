"""The supervisor process, which starts the planner and the workers, replaces them, and cleans up.

It has no threads, so it can fork safely. Over the control channel, the trainer sends `START` with a socket
and an arena to start a planner and its workers, `STOP` to end them, and `None` to end the supervisor. The
trainer is sent each planner's exit code. The planner sends the number of a worker to replace, and gets that
worker's exit code with a socket to the new one.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import cloudpickle
import torch

from shardpipes._exec import cores
from shardpipes._exec.failures import capture
from shardpipes._exec.processes import downloader, worker
from shardpipes._exec.processes.arena import Arena
from shardpipes._exec.processes.channel import Channel, FileChannel
from shardpipes._exec.processes.job import IN_PROCESSES, Job
from shardpipes._exec.processes.planner import Planner, ResultMessage
from shardpipes._exec.processes.shared_values import InSharedMemory
from shardpipes._exec.processes.worker_activity import WorkerActivity
from shardpipes._exec.processes.worker_pool import WorkerPool
from shardpipes._graph.pipe import info_of
from shardpipes._io import range_download, settings
from shardpipes._io.disk.spool import clear_abandoned
from shardpipes._plan.planner import make_plan

START, STOP = "start", "stop"

_CHECK_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def spawned(control_fd: int, trainer_pid: int) -> None:
    """Run the supervisor in a fresh interpreter, which gets its job over the control channel."""
    os.set_inheritable(control_fd, False)
    control = FileChannel.from_fd(control_fd)
    with contextlib.suppress(EOFError):
        main(partial(cloudpickle.loads, control.receive()), control, trainer_pid)


def main(get_job: Callable[[], Job], control: FileChannel, trainer_pid: int) -> None:
    """Serve the trainer and the planner until the trainer sends `None` or dies."""
    _prepare_process()
    children = _Children(control)
    try:
        # Another child of the trainer may hold the control channel open, so the parent's pid is checked too.
        while os.getppid() == trainer_pid:
            ready = wait([control.fileno(), *children.request_fds()], timeout=_CHECK_SECONDS)
            if control.inbox or control.fileno() in ready:
                if (command := control.receive()) is None:
                    return
                children.stop()
                if command == START:
                    children.start(get_job, Channel.from_fd(control.files.popleft()), control.files.popleft())
            elif ready:
                children.replace_worker()
            else:
                children.end_stalled_downloader()
    except EOFError:
        pass
    finally:
        with contextlib.suppress(EOFError):
            children.stop()


class _Children:
    """The supervisor's child processes: one planner with its workers and its downloader, or none."""

    def __init__(self, control: FileChannel) -> None:
        self._control = control
        self._workers: dict[int, BaseProcess] = {}
        self._planner: BaseProcess | None = None
        self._downloader: BaseProcess | None = None

    def start(self, get_job: Callable[[], Job], trainer: Channel, arena_fd: int) -> None:
        """Fork the workers and the planner. If the job cannot be loaded, send the trainer the error."""
        with contextlib.closing(trainer):
            try:
                self._job = job = get_job()
                plan = make_plan(job.pipe, IN_PROCESSES)
                self._programs = plan.programs
                self._pulse = downloader.Pulse(max(settings.timeout(), 1) / _CHECK_SECONDS)
                cores.limit_library_threads()  # after the job, which may have imported libraries
            except Exception as error:
                os.close(arena_fd)
                trainer.send(ResultMessage(None, failure=capture(error, "starting the workers")))
                self._control.send(None)
                return
            self._arena_fd, self._activity = arena_fd, WorkerActivity(job.workers)
            self._requests, supervisor = FileChannel.pair()
            channels: list[Channel] = []
            for number in range(job.workers):
                channels.append(self._start_worker(number, closing=[trainer, supervisor, *channels]))
            downloads = None
            if info_of(job.pipe).remote:
                downloads = self._start_downloader(closing=[trainer, supervisor, *channels])

            def run_planner(arena: Arena) -> None:
                if downloads is not None:
                    range_download.delegate.set(downloader.DownloaderClient(downloads))
                _tune_malloc(_M_ARENA_MAX, 1)  # or each thread that opens shards keeps its own heap
                workers = WorkerPool(job, plan, channels, supervisor, trainer, arena, self._activity)
                Planner(job, plan, workers, trainer, arena).serve()

            self._planner = self._fork("planner", run_planner, job.planner_cpus, closing=[])
            for channel in filter(None, [*channels, supervisor, downloads]):
                channel.close()

    def request_fds(self) -> list[int]:
        """Return the descriptor on which the planner's requests arrive, if there is a planner."""
        return [] if self._planner is None else [self._requests.fileno()]

    def replace_worker(self) -> None:
        """Replace the worker that the planner names, or stop everything if the planner has gone."""
        try:
            number = self._requests.receive()
            exit_code = _kill(self._workers[number])
            with contextlib.closing(self._start_worker(number, closing=[])) as channel:
                self._requests.send_with_files(exit_code, [channel.fileno()])
        except EOFError:
            self.stop()

    def end_stalled_downloader(self) -> None:
        """Kill a downloader that has not run for a whole timeout. The planner then takes over its work."""
        if self._downloader is not None and self._pulse.has_stopped():
            self._downloader.kill()

    def stop(self) -> None:
        """Kill all children, remove their spool files, and send the trainer the planner's exit code."""
        planner, self._planner = self._planner, None
        exit_code = planner and _kill(planner)  # first, or it would ask for new workers
        if self._downloader is not None:
            _kill(self._downloader)
            self._downloader = None
        for child in self._workers.values():
            child.kill()
        while self._workers:
            _kill(self._workers.popitem()[1])
        if planner is not None:
            self._requests.close()
            os.close(self._arena_fd)
            clear_abandoned()
            self._control.send(exit_code)

    def _start_worker(self, number: int, closing: list[Channel]) -> Channel:
        """Fork a worker, and return the planner's end of the channel to it."""
        ours, theirs = Channel.pair()
        work = partial(worker.serve, number, self._job, self._programs, theirs, self._activity)
        cpus = self._job.worker_cpus[number]
        self._workers[number] = self._fork(f"worker {number}", work, cpus, closing=[ours, *closing])
        theirs.close()
        return ours

    def _start_downloader(self, closing: list[Channel]) -> FileChannel:
        """Fork the downloader, and return the planner's end of the channel to it."""
        ours, theirs = FileChannel.pair()

        def serve(arena: Arena) -> None:
            _tune_malloc(_M_ARENA_MAX, 1)
            downloader.serve(theirs, self._pulse)

        self._downloader = self._fork("downloader", serve, self._job.planner_cpus, closing=[ours, *closing])
        theirs.close()
        return ours

    def _fork(
        self, name: str, target: Callable[[Arena], None], cpus: set[int], closing: list[Channel]
    ) -> BaseProcess:
        """Run `target` in a child, which first closes the supervisor's channels and those in `closing`."""
        parent = os.getpid()

        def run() -> None:
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
            cores.set_affinity(cpus)
            cores.use_batch_scheduling()
            for channel in (self._control, self._requests, *closing):
                channel.close()
            if os.getppid() == parent:
                InSharedMemory.arena = Arena(self._arena_fd)
                with contextlib.suppress(EOFError):
                    target(InSharedMemory.arena)

        # `os.fork` would not do, as users' queues, locks and manager proxies rely on multiprocessing's hooks.
        process = multiprocessing.get_context("fork").Process(target=run, name=f"shardpipes {name}")
        process.start()
        return process


def _kill(child: BaseProcess) -> int | None:
    """Kill a child, wait for it, and return its exit code."""
    child.kill()  # a child that is already exiting keeps its own exit code
    child.join()
    exit_code = child.exitcode
    child.close()
    return exit_code


def _prepare_process() -> None:
    """Set up the garbage collector, the signal handlers and malloc, which the children inherit."""
    gc.freeze()  # the trainer's objects are not ours to collect, and visiting them would copy their pages
    torch.set_num_threads(1)
    multiprocessing.current_process().daemon = False  # a daemon process may not have children
    # Only the trainer acts on signals that are sent to the whole job. If it dies, the supervisor exits.
    signal.set_wakeup_fd(-1)
    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    for number in (*handled, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    # By default glibc returns a batch's worth of images to the kernel after each batch, and then faults the
    # same pages in again.
    _tune_malloc(_M_MMAP_THRESHOLD, 32 << 20)
    _tune_malloc(_M_TRIM_THRESHOLD, 256 << 20)


def _tune_malloc(option: int, value: int) -> None:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(option, value)
