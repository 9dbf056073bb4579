"""The trainer's side of the processes: a stage whose items come from the planner process."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections import Counter, deque
from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import PipeError, WorkerError
from shardpipes._exec.failures import MAX_DEATHS, describe_exit
from shardpipes._exec.processes.arena import Arena, Block, create_file
from shardpipes._exec.processes.channel import Channel
from shardpipes._exec.processes.job import IN_PROCESSES, Job, PassRequest
from shardpipes._exec.processes.launch import Supervisor
from shardpipes._exec.processes.planner import ResultMessage
from shardpipes._exec.processes.shared_values import unpack
from shardpipes._exec.stand_in import StandIn
from shardpipes._model.item import Item, State, Stream
from shardpipes._runtime.context import Context, Run, log
from shardpipes._runtime.node import Node


class RunInProcesses(StandIn):
    """A stage that stands in for a whole graph, and runs it in processes that start on first use."""

    name = "workers"

    def __init__(self, job: Job, *, fork: bool) -> None:
        super().__init__(job.pipe, IN_PROCESSES)
        self._job = job
        self._fork = fork
        self._supervisor: Supervisor | None = None
        self._connection: _Connection | None = None
        self._finalizers: list[weakref.finalize[[], RunInProcesses]] = []

    def run(self, node: Node, context: Context, state: State) -> Stream:
        """Yield the planner's items. If it dies, a new planner goes on from the last state yielded."""
        deaths = 0
        while True:
            try:
                with contextlib.closing(self._connect().read(context, state, node.needs_origins)) as pairs:
                    for item, state in pairs:
                        deaths = 0
                        yield item, state
                return
            except _PlannerDeath as death:
                deaths += 1
                if deaths == MAX_DEATHS:
                    problem = f"{deaths} planner processes have died at the same place. The last one {death}."
                    raise WorkerError(problem) from None
                log.warning("The planner process %s. It has been replaced.", death)

    def stop(self) -> None:
        """End the planner and the workers, and then the supervisor."""
        while self._finalizers:
            self._finalizers.pop()()

    def _connect(self) -> _Connection:
        """Return the connection to the planner, after starting any processes that are missing."""
        if self._connection is None or not self._connection.usable:
            if self._supervisor is None or not self._supervisor.usable:
                self.stop()
                self._supervisor = Supervisor(self._job, self._fork)
                self._finalizers.append(weakref.finalize(self, self._supervisor.close))
            while len(self._finalizers) > 1:  # the first finalizer is the supervisor's
                self._finalizers.pop()()
            self._connection = _Connection(self._supervisor)
            self._finalizers.append(weakref.finalize(self, self._connection.close))
        return self._connection


class _PlannerDeath(WorkerError):
    """The planner has died. The message says how."""


class _Connection:
    """The trainer's connection to one planner and its workers, with the shared blocks that it holds."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._owner_pid = os.getpid()
        self._pass_number = 0
        self._held: Counter[Block] = Counter()
        self._dropped: deque[Block] = deque()
        fd = create_file()
        self._arena = Arena(fd)
        self._planner, trainer = Channel.pair()
        with contextlib.closing(trainer):
            supervisor.start(trainer, fd)

    @property
    def usable(self) -> bool:
        """Whether the connection is still open, and was made by this process and not by its parent."""
        return self._owner_pid == os.getpid()

    def read(
        self, context: Context, state: State, needs_origins: bool
    ) -> Generator[tuple[Item, State], None, None]:
        """Ask the planner for one pass from `state`, and yield its items with their states."""
        self._pass_number += 1
        number = self._pass_number
        self._send(PassRequest(number, replace(context, run=Run()), state, needs_origins))
        try:
            while True:
                message, buffers = self._next_message(number)
                if context.run.meter is not None and message.readings is not None:
                    context.run.meter.elsewhere = message.readings
                reports = deque(message.reports)
                for index, ((data, _), uid, origin, after) in enumerate(message.items):
                    while reports and reports[0][0] <= index:
                        context.run.report(reports.popleft()[1])
                    yield (uid, origin, None, unpack(data, buffers.popleft())), after
                for _, report in reports:
                    context.run.report(report)
                if message.failure is not None:
                    raise message.failure.rebuild()
                if message.last:
                    return
                self._send(None, consumed=True)
        finally:
            if self.usable and self._pass_number == number:
                with contextlib.suppress(PipeError):
                    self._send(PassRequest(number))

    def close(self) -> int | None:
        """End the planner and the workers, and return the planner's exit code."""
        if not self.usable:
            return None
        self._owner_pid = 0
        try:
            return self._supervisor.stop()
        finally:
            self._planner.close()
            self._take_dropped()
            self._arena.close(keep=self._held)

    def _next_message(self, number: int) -> tuple[ResultMessage, deque[list[NDArray[np.uint8]]]]:
        """Return the next message of this pass, with the buffers of each of its items.

        Messages of earlier passes are dropped, which releases their blocks.
        """
        while True:
            with self._closing_on_failure():
                message: ResultMessage = self._planner.receive()
                if message.pass_number is None and message.failure is not None:
                    raise message.failure.rebuild()
                buffers = deque([self._hold(block) for block in blocks] for (_, blocks), *_ in message.items)
            for text in message.warnings:
                log.warning("%s", text)
            if message.pass_number == number:
                return message, buffers

    def _hold(self, block: Block) -> NDArray[np.uint8]:
        """Return a view of the block, which goes back to its worker when the last tensor on it is gone."""
        array = self._arena.view(block)
        self._held[block] += 1
        weakref.finalize(array, self._dropped.append, block).atexit = False
        return array

    def _take_dropped(self) -> list[int]:
        """Stop holding the blocks whose views are gone, and return their offsets."""
        blocks = [self._dropped.popleft() for _ in range(len(self._dropped))]
        for block in blocks:
            self._held[block] -= 1
            if not self._held[block]:
                del self._held[block]
        return [offset for offset, _ in blocks]

    def _send(self, request: PassRequest | None, *, consumed: bool = False) -> None:
        """Send the planner the released blocks, any request, and whether a message has been consumed."""
        # If the planner has gone, that is reported later, once its last messages have been read.
        with self._closing_on_failure(), contextlib.suppress(EOFError):
            self._planner.send((self._take_dropped(), consumed, request))

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """Close the connection on any exception, so that the next pass starts new processes.

        After Ctrl-C, for example, a message may be half sent or half read.
        """
        if not self.usable:
            raise WorkerError("the workers have been shut down, or belong to another process.")
        try:
            yield
        except EOFError:
            raise _PlannerDeath(describe_exit(self.close())) from None
        except BaseException:
            self.close()
            raise
