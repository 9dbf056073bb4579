"""The planner process, which runs the cheap, ordered part of a graph and feeds the trainer.

The planner sends the trainer `ResultMessage`s. The trainer sends tuples of three: the offsets of the blocks
that it has released, whether it has consumed another message, and a `PassRequest` or `None`.
"""

from __future__ import annotations

import gc
import sys
import time
from collections import deque
from dataclasses import dataclass, field, replace

from shardpipes._build.tree import build
from shardpipes._errors import PipeError, WorkerError
from shardpipes._exec.failures import Failure, capture
from shardpipes._exec.processes.arena import Arena
from shardpipes._exec.processes.channel import Channel
from shardpipes._exec.processes.job import Job, PassInfo, PassRequest
from shardpipes._exec.processes.shared_values import InSharedMemory, SerialisedValue, SharedValue, size_of
from shardpipes._exec.processes.watchdog import Watchdog
from shardpipes._exec.processes.worker_pool import PassInterrupted, WorkerPool
from shardpipes._exec.tasks import OrderedPool
from shardpipes._model import batch_memory
from shardpipes._model.item import Item, Origin, State, load, locate
from shardpipes._model.keyed_random import digest
from shardpipes._plan.planner import Plan
from shardpipes._runtime.context import Context, Message, ObjectMoved, Run
from shardpipes._runtime.meter import Meter, Readings
from shardpipes._traffic import traffic

_MESSAGE_BYTES = 256 << 10
_MESSAGE_SECONDS = 0.002
_READINGS_SECONDS = 0.05


@dataclass
class ResultMessage:
    """Consecutive items of a pass, with everything else that the trainer should learn along with them."""

    pass_number: int | None
    """This is `None` if the processes themselves have failed, which concerns every pass."""
    items: list[tuple[SerialisedValue, int, Origin, State]] = field(default_factory=list)
    """Each item's value, its uid, where it came from, and the state after it."""
    reports: list[tuple[int, Message]] = field(default_factory=list)
    """Each report comes with the number of `items` that precede it."""
    warnings: list[str] = field(default_factory=list)
    readings: Readings | None = None
    last: bool = False
    """Whether the pass ends with this message."""
    failure: Failure | None = None


class _ReportingRun(Run):
    """A run that forwards its reports to the trainer, whose logging is the one that the user set up."""

    planner: Planner

    def deliver(self, report: Message) -> None:
        reports, index = self.planner.message.reports, len(self.planner.message.items)
        last = reports[-1][1] if reports and reports[-1][0] == index else None
        if isinstance(last, ObjectMoved) and isinstance(report, ObjectMoved) and last.is_outdated_by(report):
            reports.pop()  # of an object's places within one item, the trainer needs only the last
        reports.append((index, report))


class Planner:
    """Runs the passes that the trainer asks for, and stays a limited number of messages ahead of it."""

    def __init__(self, job: Job, plan: Plan, workers: WorkerPool, trainer: Channel, arena: Arena) -> None:
        self._job = job
        self._root = build(plan.root)
        self._workers = workers
        self._trainer = trainer
        self._arena = arena
        # The trainer's queue and each program's tasks share the budget.
        self._budget = max(1, job.prefetch_bytes // (1 + len(plan.programs)))
        self._pool = OrderedPool(workers, job.workers, job.worker_prefetch, self._budget)
        self._request: PassRequest | None = None
        # The values whose blocks the trainer still holds, by the offset of each block.
        self._lent: dict[int, list[SharedValue]] = {}
        self._unconsumed: deque[int] = deque()  # the size of each message that the trainer has yet to finish
        self.message = ResultMessage(0)
        self._message_bytes = 0
        self._sent_at = self._measured_at = 0.0
        self._meter = Meter()
        self._watchdog = Watchdog(job.stall_timeout, self._give_up)
        workers.before_waiting = self._send
        workers.on_trainer_messages = self._read_requests
        workers.warn = lambda text: self.message.warnings.append(text)

    def serve(self) -> None:
        """Run passes until the process is ended. A new request interrupts the present pass."""
        batch_memory.allocator.set(self._arena.allocate)
        gc.set_threshold(50_000)  # references are many and hold no cycles, so frequent collection is wasted
        sys.setswitchinterval(0.0005)  # download threads need the GIL briefly, for every chunk
        if self._root.upstream.has_users_iterator:
            self._watchdog.start()
        while True:
            try:
                request, self._request = self._request, None
                self._workers.clear_queue()
                self._unconsumed.clear()
                if request is not None and request.context is not None:
                    self._run(request, request.context)
                while True:
                    self._workers.return_blocks()
                    self._workers.step()
            except PassInterrupted:
                self._send()  # the trainer drops this message, and so releases its blocks

    def _run(self, request: PassRequest, context: Context) -> None:
        self._meter, self._measured_at = Meter(), 0.0
        traffic.set(self._meter.traffic)
        run = self._watchdog.run = _ReportingRun(self._pool, meter=self._meter)
        run.planner = self
        self.message = ResultMessage(request.number)
        seed = digest(context.seed, context.epoch)
        self._workers.current_pass = PassInfo(request.number, seed, context.rank)
        try:
            for item, after in self._root.run(replace(context, run=run), request.state):
                self._add(item, item[1] if request.needs_origins else (None, None), after)
        except Exception as error:
            self.message.failure = capture(error, "the planner")
        self.message.last = True
        self._send()

    def _give_up(self, error: PipeError) -> None:
        """Report a stall that could not be interrupted. The trainer then ends these processes."""
        self._trainer.send(ResultMessage(None, failure=capture(error, "the planner")))

    def _add(self, item: Item, origin: Origin, state: State) -> None:
        """Add an item to the next message, send that if it is due, and wait while the trainer is behind."""
        uid, item_origin, form, data = item
        try:
            shared = data if form is InSharedMemory else SharedValue.create(load(item), self._arena)
        except WorkerError as error:
            locate(error, self._root.label, item_origin)
            raise
        for offset, _ in shared.packed[1]:
            self._lent.setdefault(offset, []).append(shared)
        self.message.items.append((shared.packed, uid, origin, state))
        self._message_bytes += size_of(shared.packed)
        if self._message_bytes >= _MESSAGE_BYTES or time.perf_counter() - self._sent_at > _MESSAGE_SECONDS:
            self._send()
            self._workers.step(wait=False)
        while len(self._unconsumed) >= self._job.main_prefetch or sum(self._unconsumed) >= self._budget:
            self._workers.step()

    def _send(self) -> None:
        """Send the message that has been collected, unless it is empty, and start a new one."""
        message = self.message
        if message.items or message.reports or message.warnings or message.last:
            if message.last or time.perf_counter() - self._measured_at > _READINGS_SECONDS:
                message.readings, self._measured_at = self._meter.readings(), time.perf_counter()
            self._trainer.send(message, wait=False)
            self._unconsumed.append(self._message_bytes)
            self.message, self._message_bytes = ResultMessage(message.pass_number), 0
            self._sent_at = time.perf_counter()

    def _read_requests(self) -> None:
        """Handle the trainer's messages, and raise `PassInterrupted` if any has a request."""
        while self._trainer.inbox:
            released, consumed, request = self._trainer.inbox.popleft()
            for offset in released:
                self._lent[offset].pop()
                if not self._lent[offset]:
                    del self._lent[offset]
            if consumed and self._unconsumed:
                self._unconsumed.popleft()
            self._request = request or self._request
        if self._request is not None:
            raise PassInterrupted
