"""The trainer's side of a Ray cluster, which hands out tasks, collects results and repeats lost tasks.

The work runs as Ray tasks and not in actors. Tasks hold no CPU while the trainer is busy, so loaders and
ranks can share a small cluster.
"""

from __future__ import annotations

import contextlib
import re
import socket
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardpipes._errors import GraphError, Unfetched, WorkerError, summary
from shardpipes._exec import calls
from shardpipes._exec.failures import MAX_DEATHS
from shardpipes._exec.ray import worker
from shardpipes._exec.serialisation import dump_graph
from shardpipes._exec.task_results import TaskResult, finish_task
from shardpipes._exec.tasks import Executor
from shardpipes._io.shipment import Shipment
from shardpipes._model.item import detached
from shardpipes._plan.program import Program
from shardpipes._runtime.context import log
from shardpipes._tasks.tasks import Task

_CHECK_SECONDS = 0.25
_START_SECONDS = 60
"""How long a new worker process may take to start, in addition to `stall_timeout`."""
_MAX_LOSSES = 20
"""How often one task may be lost, for any reason. Machines that come and go may cause a few losses."""
_run_task: Any = ray.remote(worker.run_task)
_Witness = worker.witness_class()


class Deployment:
    """A graph's programs in the cluster's object store, with the remote function that runs them."""

    def __init__(self, programs: list[Program], address: str | None, options: dict[str, Any]) -> None:
        try:
            self.run_task = _run_task.options(**{"name": "shardpipes", **options, "max_retries": 0})
        except (TypeError, ValueError) as error:
            raise GraphError(f"task_options: {error}", stage="RayReadingService") from None
        pickled = dump_graph(programs, "Ray")
        if not ray.is_initialized():
            _connect(address)
        self.resources = {"CPU": options.get("num_cpus", 1), **options.get("resources", {})}
        available = ray.cluster_resources()
        if absent := [name for name, amount in self.resources.items() if amount > available.get(name, 0)]:
            log.warning("No Ray node has the resource %r yet. Tasks wait until one does.", absent[0])
        self._job_id = _job_id()
        self.index = {program: index for index, program in enumerate(programs)}
        self.programs = ray.put(pickled)
        self.needs_bytes = {program for program in programs if not program.only_filters}
        """The programs that are sent their samples' bytes. A filter is added when it first asks for some."""

    @property
    def usable(self) -> bool:
        """Whether the connection to Ray is still the same. It is not once the user has shut Ray down."""
        return ray.is_initialized() and self._job_id == _job_id()


def _connect(address: str | None) -> None:
    try:
        # Try the address first, because Ray itself would keep trying for minutes.
        if match := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d+)", address or ""):
            socket.create_connection((match[1], int(match[2])), _START_SECONDS).close()
        ray.init(address, include_dashboard=False)
    except (OSError, ValueError, OverflowError, exceptions.RayError) as error:
        raise WorkerError(f"Ray cannot be reached at {address!r}: {summary(error)}") from error


def _job_id() -> tuple[str, str]:
    """Return a value that identifies the present connection to Ray."""
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


@dataclass
class _PendingTask:
    """A task that has been submitted to Ray, with the record of its attempts."""

    task: Task
    losses: int = 0
    deaths: int = 0
    """How many workers in a row have died in the same call."""
    witness: Any = None
    """The actor that watches the present attempt. A first attempt has none."""
    call: calls.Call | None = None
    waited: float = 0
    """Seconds that the trainer has waited for this attempt or, under a witness, for its latest call."""
    error: WorkerError | None = None
    """If the task was cut short at a bad item, this error is raised after the items that remain."""


class RayExecutor(Executor):
    """The executor that runs tasks on Ray.

    A task that was lost or is overdue runs again under a witness: an actor that is told of each call before
    it begins, so that the error can name the sample. That costs a message for each call.
    """

    def __init__(self, deployment: Deployment, stall_timeout: float) -> None:
        self._deployment = deployment
        self._stall_timeout = stall_timeout
        self._pending: dict[Any, _PendingTask] = {}

    def submit(self, task: Task) -> None:
        self._start(_PendingTask(task))

    def step(self) -> None:
        started = time.monotonic()
        if not self._collect(_CHECK_SECONDS):
            # Ray starts tasks in order, so only the oldest is checked. The others may merely be queued.
            reference, pending = next(iter(self._pending.items()))
            # A much longer wait means that this process was suspended, which must not count.
            pending.waited += min(time.monotonic() - started, 8 * _CHECK_SECONDS)
            self._check_for_stall(reference, pending)

    def tick(self) -> bool:
        self._collect(0)
        return bool(self._pending)

    def close(self) -> None:
        """Cancel the tasks that run under a witness.

        The others are left to finish, because cancelling them would interrupt users' functions.
        """
        abandoned, self._pending = self._pending, {}
        if self._deployment.usable:
            for reference, pending in abandoned.items():
                if pending.witness is not None:
                    ray.cancel(reference, force=True)

    def _check_connection(self) -> None:
        if not self._deployment.usable:  # any call to Ray would now start a new cluster
            raise WorkerError("Ray has been shut down in mid-pass. To go on, load loader.state_dict().")

    def _start(self, pending: _PendingTask) -> None:
        self._check_connection()
        task, deployment = pending.task, self._deployment
        shipment = Shipment(carry=task.program in deployment.needs_bytes)
        items = worker.pack([detached(item, shipment.add) for item in task.items])
        task.size, pending.waited = shipment.size, 0
        arguments = [deployment.programs], deployment.index[task.program], task.key, items, pending.witness
        self._pending[deployment.run_task.remote(*arguments)] = pending

    def _collect(self, timeout: float) -> bool:
        """Handle a task that has ended or ends within the timeout. Return whether there was one."""
        self._check_connection()
        ready = ray.wait(list(self._pending), timeout=timeout)[0] if self._pending else []
        for reference in ready:
            pending = self._pending.pop(reference)
            try:
                result = ray.get(reference)
            except exceptions.RayTaskError as error:
                if not isinstance(error.cause, exceptions.RayError):
                    raise WorkerError(
                        f"a Ray worker cannot run the graph: {summary(error.cause)}. It needs the same "
                        "shardpipes as the trainer, and the modules of your functions."
                    ) from error
                self._handle_loss(pending, error.cause)
            except exceptions.RayError as error:
                self._handle_loss(pending, error)
            else:
                self._finish(pending, result)
        return bool(ready)

    def _finish(self, pending: _PendingTask, result: TaskResult) -> None:
        """Complete the task, or start it again with its samples' bytes if a filter has asked for them."""
        task = pending.task
        failure = result.outcome.error
        if failure is not None and isinstance(failure.error, Unfetched):
            self._deployment.needs_bytes.add(task.program)
            return self._start(pending)

        def hold(serialised: worker.SerialisedValue) -> Any:
            task.size += len(serialised[0]) + sum(map(len, serialised[1]))
            return worker.unpack(serialised)

        try:
            finish_task(task, result, None, hold, pending.error)
        except WorkerError as error:
            task.fail(error)

    def _handle_loss(self, pending: _PendingTask, error: BaseException) -> None:
        """Run a lost task again, without its later items if one call keeps killing workers."""
        pending.losses += 1
        cause = f"Ray reported {type(error).__name__}"
        is_permanent = isinstance(error, exceptions.RuntimeEnvSetupError | exceptions.TaskUnschedulableError)
        if is_permanent or pending.losses == _MAX_LOSSES:
            raise WorkerError(f"Ray cannot run a task: {summary(error)}")
        call = self._last_call(pending)
        # The first attempt had no witness, so its death is taken to have been in the same call.
        is_same = (call and call.seed) == (pending.call and pending.call.seed)
        pending.deaths = pending.deaths + 1 if is_same or pending.losses == 2 else 1
        pending.call = call
        if call is not None and pending.deaths >= MAX_DEATHS:
            pending.error = call.blame(pending.task, calls.crash_message(cause))
        log.warning("A task was lost (%s). It is run again.", cause)
        self._retry(pending)

    def _check_for_stall(self, reference: Any, pending: _PendingTask) -> None:
        """Cancel the task if it is overdue, and run it again.

        If it already had a witness, it is first cut short at the call that stalled.
        """
        if (call := self._last_call(pending)) != pending.call and call is not None:
            pending.call, pending.waited = call, 0
        may_be_starting = pending.witness is not None and call is None
        if pending.waited <= self._stall_timeout + (_START_SECONDS if may_be_starting else 0):
            return
        ray.cancel(reference, force=True)
        del self._pending[reference]
        if pending.witness is not None:
            if call is None:
                raise WorkerError(
                    f"Ray has not started a task in {pending.waited:.0f} seconds. It needs "
                    f"{self._deployment.resources}, and the cluster has {ray.available_resources()} free."
                )
            pending.error = call.blame(pending.task, calls.stall_message(self._stall_timeout))
        self._retry(pending)

    def _retry(self, pending: _PendingTask) -> None:
        """Start the task again under a new witness, which runs on the trainer's node if it can."""
        if pending.task.cancelled:
            return
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        pending.witness = _Witness.options(num_cpus=0, max_restarts=-1, scheduling_strategy=here).remote()
        self._start(pending)

    def _last_call(self, pending: _PendingTask) -> calls.Call | None:
        """Return the call that the task began most recently, if a witness can tell."""
        if pending.witness is not None:
            with contextlib.suppress(exceptions.RayError):
                if call := ray.get(pending.witness.last.remote(), timeout=_START_SECONDS):
                    return calls.Call(*call)
        return None
