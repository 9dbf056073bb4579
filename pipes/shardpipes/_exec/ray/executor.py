"""The trainer's side of a Ray cluster: hands out tasks, takes in their results, and repeats the lost.

Tasks, not actors: they hold no CPU while the trainer is busy, so loaders and ranks can share a small cluster.
"""

from __future__ import annotations

import contextlib
import re
import socket
import time
from dataclasses import dataclass
from typing import Any

import cloudpickle
import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardpipes._errors import GraphError, Unfetched, WorkerError, summary
from shardpipes._exec import calls
from shardpipes._exec.failures import MOST_DEATHS
from shardpipes._exec.ray import worker
from shardpipes._exec.task_results import TaskResult, settle
from shardpipes._exec.tasks import Task
from shardpipes._io.shipment import Shipment
from shardpipes._model.item import detached
from shardpipes._plan.program import Program
from shardpipes._stages.runtime.context import log

_LOOK_SECONDS = 0.25
_START_SECONDS = 60
"""What a new worker process may need, besides `stall_timeout`."""
_MOST_LOSSES = 20
"""Of one task, for any reason. Machines that come and go may cause a few."""
_run_task: Any = ray.remote(worker.run_task)
_Witness = worker.witness_class()


class Deployment:
    """A graph's programs, in the cluster's object store."""

    def __init__(self, programs: list[Program], address: str | None, options: dict[str, Any]) -> None:
        try:
            self.run_task = _run_task.options(**{"name": "shardpipes", **options, "max_retries": 0})
        except (TypeError, ValueError) as error:
            raise GraphError(f"task_options: {error}", stage="RayReadingService") from None
        try:
            pickled = cloudpickle.dumps(programs)
        except Exception as error:
            raise WorkerError(
                f"the graph cannot be sent to Ray: {summary(error)}. Make that object inside the function "
                "that uses it."
            ) from error
        if not ray.is_initialized():
            _connect(address)
        self.resources = {"CPU": options.get("num_cpus", 1), **options.get("resources", {})}
        if absent := [
            name for name, amount in self.resources.items() if amount > ray.cluster_resources().get(name, 0)
        ]:
            log.warning("No Ray node has the resource %r yet. Tasks wait until one does.", absent[0])
        self._job = _job()
        self.index = {program: index for index, program in enumerate(programs)}
        self.programs = ray.put(pickled)
        self.reading = {program for program in programs if not program.only_filters}
        """Those that are sent their samples' bytes. A filter joins them when it first asks for some."""

    @property
    def usable(self) -> bool:
        """False once the user has shut Ray down."""
        return ray.is_initialized() and self._job == _job()


def _connect(address: str | None) -> None:
    try:
        # Ray itself keeps trying for minutes.
        if place := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d+)", address or ""):
            socket.create_connection((place[1], int(place[2])), _START_SECONDS).close()
        ray.init(address, include_dashboard=False)
    except (OSError, ValueError, OverflowError, exceptions.RayError) as error:
        raise WorkerError(f"Ray cannot be reached at {address!r}: {summary(error)}") from error


def _job() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


@dataclass
class _Order:
    task: Task
    losses: int = 0
    deaths: int = 0
    """In a row, in the same call."""
    witness: Any = None
    call: calls.Call | None = None
    waited: float = 0
    """For this try, or under a witness for its latest call, while the trainer was waiting too."""
    error: WorkerError | None = None


class RayTasks:
    """A task that was lost or is overdue runs again under a witness, which costs a message for each call."""

    def __init__(self, deployment: Deployment, stall_timeout: float) -> None:
        self._deployment = deployment
        self._stall_timeout = stall_timeout
        self._orders: dict[Any, _Order] = {}

    def submit(self, task: Task) -> None:
        self._start(_Order(task))

    def step(self) -> None:
        started = time.monotonic()
        if not self._collect(_LOOK_SECONDS):
            # Ray starts tasks in order, so one that is merely queued is not the oldest.
            reference, order = next(iter(self._orders.items()))
            order.waited += min(time.monotonic() - started, 8 * _LOOK_SECONDS)  # we may have been suspended
            self._look_at(reference, order)

    def tick(self) -> bool:
        self._collect(0)
        return bool(self._orders)

    def close(self) -> None:
        orders, self._orders = self._orders, {}
        if self._deployment.usable:
            for reference, order in orders.items():
                if order.witness is not None:
                    ray.cancel(reference, force=True)
        # The others are left to finish: cancelling would interrupt users' functions.

    def _check_connection(self) -> None:
        if not self._deployment.usable:  # any call would start a new cluster
            raise WorkerError("Ray has been shut down in mid-pass. To go on, load loader.state_dict().")

    def _start(self, order: _Order) -> None:
        self._check_connection()
        task, deployment = order.task, self._deployment
        shipment = Shipment(carry=task.program in deployment.reading)
        items = worker.pack([detached(item, shipment.add) for item in task.items])
        task.size, order.waited = shipment.size, 0
        arguments = [deployment.programs], deployment.index[task.program], task.key, items, order.witness
        self._orders[deployment.run_task.remote(*arguments)] = order

    def _collect(self, timeout: float) -> bool:
        self._check_connection()
        ready = ray.wait(list(self._orders), timeout=timeout)[0] if self._orders else []
        for reference in ready:
            order = self._orders.pop(reference)
            try:
                answer = ray.get(reference)
            except exceptions.RayTaskError as error:
                if not isinstance(error.cause, exceptions.RayError):
                    raise WorkerError(
                        f"a Ray worker cannot run the graph: {summary(error.cause)}. It needs the same "
                        "shardpipes as the trainer, and the modules of your functions."
                    ) from error
                self._lose(order, error.cause)
            except exceptions.RayError as error:
                self._lose(order, error)
            else:
                self._finish(order, answer)
        return bool(ready)

    def _finish(self, order: _Order, answer: TaskResult) -> None:
        task, failure = order.task, answer.outcomes[-1].failure if answer.outcomes else None
        if failure is not None and isinstance(failure.error, Unfetched):
            self._deployment.reading.add(task.program)
            return self._start(order)

        def hold(serialised: worker.SerialisedValue) -> Any:
            task.size += len(serialised[0]) + sum(map(len, serialised[1]))
            return worker.unpack(serialised)

        try:
            settle(task, answer, None, hold, order.error)
        except WorkerError as error:
            task.fail(error)

    def _lose(self, order: _Order, error: BaseException) -> None:
        order.losses += 1
        ending = f"Ray reported {type(error).__name__}"
        hopeless = isinstance(error, exceptions.RuntimeEnvSetupError | exceptions.TaskUnschedulableError)
        if hopeless or order.losses == _MOST_LOSSES:
            raise WorkerError(f"Ray cannot run a task: {summary(error)}")
        call = self._last_call(order)
        # The first death had no witness.
        order.deaths = order.deaths + 1 if call == order.call or order.losses == 2 else 1
        order.call = call
        if call is not None and order.deaths >= MOST_DEATHS:
            order.error = call.blame(order.task, calls.deadly(ending))
        log.warning("A task was lost (%s). It is run again.", ending)
        self._repeat(order)

    def _look_at(self, reference: Any, order: _Order) -> None:
        if (call := self._last_call(order)) != order.call and call is not None:
            order.call, order.waited = call, 0
        if order.waited <= self._stall_timeout + _START_SECONDS * (
            order.witness is not None and call is None
        ):
            return
        ray.cancel(reference, force=True)
        del self._orders[reference]
        if order.witness is not None:
            if call is None:
                raise WorkerError(
                    f"Ray has not started a task in {order.waited:.0f} seconds. It needs "
                    f"{self._deployment.resources}, and the cluster has {ray.available_resources()} free."
                )
            order.error = call.blame(order.task, calls.stalled(self._stall_timeout))
        self._repeat(order)

    def _repeat(self, order: _Order) -> None:
        if order.task.cancelled:
            return
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        order.witness = _Witness.options(num_cpus=0, max_restarts=-1, scheduling_strategy=here).remote()
        self._start(order)

    def _last_call(self, order: _Order) -> calls.Call | None:
        with contextlib.suppress(exceptions.RayError):
            if order.witness is not None and (
                call := ray.get(order.witness.last.remote(), timeout=_START_SECONDS)
            ):
                return calls.Call(*call)
        return None
