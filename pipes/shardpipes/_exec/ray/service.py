"""The reading service for the CPUs of other machines."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from shardpipes._errors import GraphError
from shardpipes._exec.local_planner import RunOnPool
from shardpipes._exec.services.base import BuiltInService
from shardpipes._exec.services.interface import Graph
from shardpipes._exec.tasks import OrderedPool
from shardpipes._graph.checks import time_limit, whole_number
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._plan.planner import Plan

if TYPE_CHECKING:
    from shardpipes._exec.ray.executor import Deployment

_RESERVED_OPTIONS = {"max_retries", "retry_exceptions", "num_returns"}


class RayReadingService(BuiltInService):
    """Plans inside `next()`, and runs the item stages as tasks on a Ray cluster. Needs the `ray` extra.

    It uses this process's connection to Ray, or else makes one with the first batch. The cluster needs
    shardpipes and the modules of your functions, but no shared disk.

    Args:
        num_workers: How many of the cluster's CPUs this loader should keep busy.
        address: As for `ray.init`. By default a cluster that runs here, or else a new local one.
        worker_prefetch_cnt: The most tasks under way for each of `num_workers`.
        prefetch_bytes: Lowers that count when items are large, down to one.
        task_options: Ray's options for each task, such as `{"resources": {"loader": 1}}`.
        stall_timeout: Seconds that a stage may spend on one item, or a task may wait for a CPU.
    """

    def __init__(
        self,
        num_workers: int,
        *,
        address: str | None = None,
        worker_prefetch_cnt: int = 2,
        prefetch_bytes: int = 512 << 20,
        task_options: Mapping[str, Any] | None = None,
        stall_timeout: float | None = 600,
    ) -> None:
        name = type(self).__name__
        if importlib.util.find_spec("ray") is None:
            raise ImportError(f"{name} needs Ray. Install shardpipes with its `ray` extra.")
        self.num_workers = whole_number(name, "num_workers", num_workers, least=1)
        self._address = address
        self._prefetch = whole_number(name, "worker_prefetch_cnt", worker_prefetch_cnt, least=1)
        self._prefetch_bytes = whole_number(name, "prefetch_bytes", prefetch_bytes, least=1)
        if not isinstance(address, str | None) or not isinstance(task_options, Mapping | None):
            raise GraphError("address must be text, and task_options a dict.", stage=name)
        self._options = dict(task_options or {})
        if taken := sorted(_RESERVED_OPTIONS & self._options.keys()):
            raise GraphError(f"task_options cannot set {taken[0]}: the service retries tasks.", stage=name)
        self._stall_timeout = time_limit(name, "stall_timeout", stall_timeout)

    def _serve(self, graph: Graph) -> Graph:
        deployment: Deployment | None = None

        @contextmanager
        def pool(plan: Plan) -> Iterator[OrderedPool]:
            from shardpipes._exec.ray import executor

            nonlocal deployment
            if deployment is None or not deployment.usable:
                deployment = executor.Deployment(plan.programs, self._address, self._options)
            budget = self._prefetch_bytes // max(len(plan.programs), 1)
            with closing(executor.RayExecutor(deployment, self._stall_timeout)) as tasks:
                yield OrderedPool(tasks, self.num_workers, self._prefetch, budget)

        stage = RunOnPool("ray", self._require_pipe(graph), pool, workers_download=True)
        return Pipe(stage, (), info_of(graph))
