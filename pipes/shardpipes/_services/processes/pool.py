"""The planner's side of the workers: hands out tasks and takes in their results."""

from __future__ import annotations

import select
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardpipes._core.item import Item, locate
from shardpipes._core.program import Program
from shardpipes._errors import WorkerError
from shardpipes._services.processes.arena import Arena
from shardpipes._services.processes.channel import Channel
from shardpipes._services.processes.failures import how_it_ended
from shardpipes._services.processes.parcels import Parcel, Parcelled, pack, size_of
from shardpipes._services.tasks import Task

_DEPTH = 2  # one task to run and one at hand, so a worker never waits for the planner


class Halt(BaseException):
    """Unwinds the graph from wherever the planner was waiting. No stage or user's function catches it."""

    def __init__(self, error: WorkerError | None = None) -> None:
        self.error = error


@dataclass
class _Worker:
    channel: Channel
    running: deque[tuple[Task, Parcel]] = field(default_factory=deque)
    released: list[int] = field(default_factory=list)


class Workers:
    """The planner has one thread, so whatever it waits for, it waits in `step`."""

    def __init__(
        self,
        programs: list[Program],
        workers: list[Channel],
        nursery: Channel,
        trainer: Channel,
        arena: Arena,
    ) -> None:
        self._index = {program: index for index, program in enumerate(programs)}
        self._workers = [_Worker(channel) for channel in workers]
        self._nursery = nursery
        self._trainer = trainer
        self._arena = arena
        self._queue: deque[tuple[Task, Parcel]] = deque()
        self.before_waiting: Callable[[], None] = lambda: None
        self.on_trainer_messages: Callable[[], None] = lambda: None

    def submit(self, task: Task) -> None:
        self._queue.append((task, Parcel(pack(task.items, self._arena), self._arena.release)))
        self.step(wait=False)

    def tick(self) -> bool:
        self.before_waiting()
        self.step(wait=False)
        return any(worker.running for worker in self._workers)

    def forget_queue(self) -> None:
        self._queue.clear()

    def return_blocks(self) -> None:
        """Tell idle workers what they may reuse. Busy ones hear it with their next task."""
        for worker in self._workers:
            if worker.released and not worker.running:
                self._send(worker, None, 0, None)

    def step(self, *, wait: bool = True) -> None:
        """Hand out tasks, and handle what has arrived or, with `wait`, what arrives next."""
        self._dispatch()
        if wait:
            self.before_waiting()
        channels = [self._trainer, *(worker.channel for worker in self._workers)]
        poll = select.poll()
        for channel in channels:
            poll.register(channel, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
        events = dict(poll.poll(None if wait else 0))
        for worker in self._workers:
            try:
                _exchange(worker.channel, events)
            except EOFError:
                raise Halt(self._death(worker)) from None
            while worker.channel.inbox:
                _finish(worker, *worker.channel.inbox.popleft())
        self._dispatch()
        _exchange(self._trainer, events)
        if self._trainer.inbox:
            self.on_trainer_messages()

    def _dispatch(self) -> None:
        while self._queue:
            worker = min(self._workers, key=lambda worker: len(worker.running))
            if len(worker.running) >= _DEPTH:
                return
            task, parcel = self._queue.popleft()
            if not task.cancelled:
                worker.running.append((task, parcel))
                self._send(worker, self._index[task.program], task.key, parcel.packed)

    def _send(self, worker: _Worker, *task: Any) -> None:
        released = worker.released[:]
        del worker.released[: len(released)]
        try:
            worker.channel.send((released, *task), wait=False)
        except EOFError:
            raise Halt(self._death(worker)) from None

    def _death(self, worker: _Worker) -> WorkerError:
        number = self._workers.index(worker)
        while (report := self._nursery.receive())[0] != number:
            pass
        problem = f"worker {number} {how_it_ended(report[1])}."
        if not worker.running:
            return WorkerError(problem)
        task = worker.running[0][0]
        error = WorkerError(f"{problem} Its task had {len(task.items)} item(s), starting with this one.")
        locate(error, task.program.label, task.items[0][1])
        return error


def _exchange(channel: Channel, events: dict[int, int]) -> None:
    event = events.get(channel.fileno(), 0)
    if event & ~select.POLLOUT:
        channel.fill()
    if event & select.POLLOUT:
        channel.flush(wait=False)


def _finish(worker: _Worker, outcomes: list[Any], seconds: float) -> None:
    task, _ = worker.running.popleft()
    release = worker.released.extend
    task.seconds, task.outcomes = seconds, []
    for item, (sent, trials, failure) in zip(task.items, outcomes, strict=False):
        outputs: list[Item] = []
        for uid, packed in sent:
            outputs.append(item if packed is None else (uid, item[1], Parcelled, Parcel(packed, release)))
            task.size += 0 if packed is None else size_of(packed)
        tried = [(step, skipped and skipped.rebuild()) for step, skipped in trials]
        task.outcomes.append((outputs, tried, failure and failure.rebuild()))
    task.items = []  # their bytes may leave the spool
