"""The planner's side of the workers, which hands out tasks, collects results and replaces dead workers."""

from __future__ import annotations

import pickle
import select
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardpipes._errors import WorkerError
from shardpipes._exec import calls
from shardpipes._exec.failures import MAX_DEATHS, describe_exit
from shardpipes._exec.processes.arena import Arena
from shardpipes._exec.processes.channel import Channel, FileChannel
from shardpipes._exec.processes.job import Job, PassInfo
from shardpipes._exec.processes.shared_values import InSharedMemory, SerialisedValue, SharedValue, size_of
from shardpipes._exec.processes.worker_activity import WorkerActivity
from shardpipes._exec.task_results import TaskResult, finish_task
from shardpipes._plan.planner import Plan
from shardpipes._tasks.tasks import Task

T = TypeVar("T")

_TASKS_PER_WORKER = 2  # one task to run and one at hand, so a worker never waits for the planner
_CHECK_SECONDS = 0.25


class PassInterrupted(BaseException):
    """Raised wherever the planner is waiting, to unwind the graph when the trainer has a new request.

    It is not an `Exception`, so no stage or user's function catches it.
    """


@dataclass
class _PendingTask:
    """A task that is queued or running, with its serialised items."""

    task: Task
    inputs: SharedValue
    deaths: Counter[object] = field(default_factory=Counter)
    """How many workers have died on this task, by the call that they were in."""
    error: WorkerError | None = None
    """If the task was cut short at a bad item, this error is raised after the items that remain."""


@dataclass
class _Worker:
    """What the planner knows about one worker process."""

    channel: Channel
    arena: Arena
    running: deque[_PendingTask] = field(default_factory=deque)
    job: Future[Any] | None = None
    """The result of the job that it is busy with in place of tasks."""
    released: list[int] = field(default_factory=list)
    """The offsets of the blocks that the worker may reuse, and has not been told of yet."""
    block_sizes: dict[int, int] = field(default_factory=dict)
    """The size of each block that the worker has sent, by offset."""
    lent: set[int] = field(default_factory=set)
    """The offsets of the worker's blocks that are still in use."""
    dead: bool = False
    call: calls.Call | None = None
    """The call that the worker was in at the last check for stalls."""
    call_seen_at: float = 0

    def release(self, offsets: list[int]) -> None:
        """Let the worker reuse these blocks or, if it has died, free their memory."""
        self.lent.difference_update(offsets)
        if self.dead:
            self.arena.abandon((offset, self.block_sizes[offset]) for offset in offsets)
        else:
            self.released += offsets


class WorkerPool:
    """The executor that runs tasks in worker processes.

    The planner waits for everything in `step`, which also serves the trainer's channel. It sets the three
    callbacks. The threads that open its shards call only `offer`.
    """

    def __init__(
        self,
        job: Job,
        plan: Plan,
        workers: list[Channel],
        supervisor: FileChannel,
        trainer: Channel,
        arena: Arena,
        activity: WorkerActivity,
    ) -> None:
        self._program_index = {program: index for index, program in enumerate(plan.programs)}
        self._workers = [_Worker(channel, arena) for channel in workers]
        self._supervisor = supervisor
        self._trainer = trainer
        self._arena = arena
        self._activity = activity
        self._stall_timeout = job.stall_timeout
        self._checked_at = 0.0
        self._queue: deque[_PendingTask] = deque()
        self._sending = threading.Lock()
        self.current_pass = PassInfo(0, 0, 0)
        self.before_waiting: Callable[[], None] = lambda: None
        self.on_trainer_messages: Callable[[], None] = lambda: None
        self.warn: Callable[[str], None] = lambda message: None

    def submit(self, task: Task) -> None:
        self._queue.append(_PendingTask(task, SharedValue.create(task.items, self._arena)))
        self.step(wait=False)

    def tick(self) -> bool:
        self.before_waiting()
        self.step(wait=False)
        return any(worker.running for worker in self._workers)

    def offer(self, job: Callable[[], T]) -> Future[T | None] | None:
        """Half of the workers stay free for tasks, so that a long job holds up no batch."""
        try:
            pickled = pickle.dumps(job)
        except (pickle.PicklingError, AttributeError, TypeError):  # it has a function of the user's
            return None
        with self._sending:
            free = [worker for worker in self._workers if worker.job is None]
            idle = next((worker for worker in reversed(free) if not worker.running), None)
            if idle is None or 2 * (len(free) - 1) < len(self._workers):
                return None
            idle.job = result = Future[T | None]()
            _send(idle, pickled)
        return result

    def clear_queue(self) -> None:
        self._queue.clear()

    def return_blocks(self) -> None:
        """Tell idle workers which blocks they may reuse. Busy workers are told with their next task."""
        with self._sending:
            for worker in self._workers:
                if worker.released and not worker.running:
                    _send(worker, None)

    def step(self, *, wait: bool = True) -> None:
        """Hand out tasks, and handle what has arrived or, with `wait`, what arrives next."""
        with self._sending:
            self._dispatch()
        if wait:
            self.before_waiting()
        channels = [self._trainer, *(worker.channel for worker in self._workers)]
        poll = select.poll()
        for channel in channels:
            poll.register(channel, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
        busy = any(worker.running for worker in self._workers)
        longest_wait_ms = 1000 * _CHECK_SECONDS if busy else None
        events = dict(poll.poll(longest_wait_ms if wait else 0))
        with self._sending:
            for number, worker in enumerate(self._workers):
                try:
                    _exchange(worker.channel, events)
                except EOFError:
                    self._replace(number, stalled=False)
                while worker.channel.inbox:
                    (_finish if worker.job is None else _finish_job)(worker, worker.channel.inbox.popleft())
            self._check_for_stalls()
            self._dispatch()
        _exchange(self._trainer, events)
        if self._trainer.inbox:
            self.on_trainer_messages()

    def _dispatch(self) -> None:
        """Send queued tasks to the workers that have the fewest."""
        while self._queue:
            worker = min(self._workers, key=lambda worker: (worker.job is not None, len(worker.running)))
            # When few tasks are queued, as at an epoch's end, each goes to the first worker that is free.
            if len(worker.running) >= (_TASKS_PER_WORKER if len(self._queue) >= len(self._workers) else 1):
                return
            pending = self._queue.popleft()
            if not pending.task.cancelled:
                worker.running.append(pending)
                index = self._program_index[pending.task.program]
                _send(worker, (index, pending.task.key, pending.inputs.packed, self.current_pass))

    def _check_for_stalls(self) -> None:
        """Replace each worker that has been in the same call for longer than the stall timeout."""
        now = time.monotonic()
        if now - self._checked_at < _CHECK_SECONDS:
            return
        # After a long gap the whole job may have been suspended, or a result may be waiting to be read.
        after_gap = now - self._checked_at > 8 * _CHECK_SECONDS
        self._checked_at = now
        for number, worker in enumerate(self._workers):
            call = self._activity.call(number) if worker.running else None
            if after_gap or call is None or call != worker.call:
                worker.call, worker.call_seen_at = call, now
            elif now - worker.call_seen_at > self._stall_timeout:
                self._replace(number, stalled=True)

    def _replace(self, number: int, *, stalled: bool) -> None:
        """Have the supervisor replace a worker, and queue that worker's tasks again.

        If an item has stalled or has killed too many workers, its task is cut short there and ends in an
        error.
        """
        old, call = self._workers[number], self._activity.call(number)
        self._supervisor.send(number)
        death = f"worker {number} {describe_exit(self._supervisor.receive())}"
        self._workers[number] = _Worker(Channel.from_fd(self._supervisor.files.popleft()), self._arena)
        old.channel.close()
        old.dead = True
        _finish_job(old, None)
        self._arena.abandon(block for block in list(old.block_sizes.items()) if block[0] not in old.lent)
        if not stalled:
            self.warn(f"{death}. It has been replaced, and its work is done again.")
        if old.running:
            pending = old.running[0]
            pending.deaths[call.seed] += 1
            if stalled or pending.deaths[call.seed] >= MAX_DEATHS:
                problem = calls.stall_message(self._stall_timeout) if stalled else calls.crash_message(death)
                pending.error = call.blame(pending.task, problem)
                pending.inputs = SharedValue.create(pending.task.items, self._arena)
        self._queue.extendleft(reversed(old.running))
        old.running.clear()


def _send(worker: _Worker, task: Any) -> None:
    """Send the worker its released blocks, and a task, a pickled job or `None`, without waiting."""
    released = worker.released[:]
    del worker.released[: len(released)]
    try:
        worker.channel.send((released, task), wait=False)
    except EOFError:
        worker.channel.unsent.clear()  # the next poll finds it dead


def _exchange(channel: Channel, events: dict[int, int]) -> None:
    """Read from the channel and write to it, as far as the poll's events allow."""
    event = events.get(channel.fileno(), 0)
    if event & ~select.POLLOUT:
        channel.fill()
    if event & select.POLLOUT:
        channel.flush(wait=False)


def _finish_job(worker: _Worker, result: Any) -> None:
    if (future := worker.job) is not None:
        worker.job = None
        future.set_result(result)


def _finish(worker: _Worker, result: TaskResult) -> None:
    """Complete the worker's oldest task with this result."""
    pending = worker.running.popleft()

    def hold(packed: SerialisedValue) -> SharedValue:
        pending.task.size += size_of(packed)
        for offset, size in packed[1]:
            worker.block_sizes[offset] = max(size, worker.block_sizes.get(offset, 0))
            worker.lent.add(offset)
        return SharedValue(packed, worker.release)

    finish_task(pending.task, result, InSharedMemory, hold, pending.error)
