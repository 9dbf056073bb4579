"""The reading service for the cores of one machine."""

from __future__ import annotations

import sys
from multiprocessing.context import BaseContext
from typing import Literal

from shardpipes._errors import GraphError
from shardpipes._exec import cores
from shardpipes._exec.processes.client import RunInProcesses
from shardpipes._exec.processes.job import Job
from shardpipes._exec.services.datapipe_support import Datapipes
from shardpipes._exec.services.in_process import InProcessReadingService
from shardpipes._exec.services.interface import Graph, InitFn, ResetFn
from shardpipes._graph.checks import time_limit, whole_number
from shardpipes._graph.pipe import Pipe, info_of, stage_of


class MultiProcessingReadingService(InProcessReadingService):
    """Runs the graph in a planner process and `num_workers` workers, which last until the loader shuts down.

    Args:
        num_workers: With 0 the graph runs in the calling thread. `"auto"` shares the usable cores among
            the ranks of this machine. The items are the same for any number.
        multiprocessing_context: `"fork"` (the default on Linux), `"spawn"`, `"forkserver"`, or a context
            of that kind. Lambdas work with all of them, and none needs a `__main__` guard.
        worker_prefetch_cnt: The most tasks under way for each worker. A task is a batch, or about 50 ms
            of smaller items.
        main_prefetch_cnt: The most batches, or groups of smaller items, that wait for the trainer.
        worker_init_fn: Called in each worker before its first task, with `(datapipe, WorkerInfo)`.
        worker_reset_fn: Called before a worker's first task of each pass, with a `SeedGenerator` as well.
            Both functions may return a changed torch datapipe, but no other pipe than the one that they got.
        prefetch_bytes: Lowers both counts when items are large, down to one task a worker.
        affinity: The workers' CPUs. By default they are those that the job was launched with, even if
            OpenMP has pinned this thread since. `"inherit"` uses this thread's CPUs, `"spread"` gives each
            worker one CPU, and a list names the CPUs.
        stall_timeout: Seconds that a stage may spend on one item before it is an error. `None` is no limit.
    """

    num_workers = cores.WorkerCount()

    def __init__(
        self,
        num_workers: int | Literal["auto"] = 0,
        multiprocessing_context: str | BaseContext | None = None,
        worker_prefetch_cnt: int = 10,
        main_prefetch_cnt: int = 10,
        worker_init_fn: InitFn | None = None,
        worker_reset_fn: ResetFn | None = None,
        *,
        prefetch_bytes: int = 512 << 20,
        affinity: cores.Affinity = None,
        stall_timeout: float | None = 600,
    ) -> None:
        super().__init__(0, worker_init_fn, worker_reset_fn)
        name = type(self).__name__
        self.num_workers = num_workers
        self._cpus = cores.chosen_cpus(name, affinity)
        self._spread = affinity == "spread"
        self._stall_timeout = time_limit(name, "stall_timeout", stall_timeout)
        self.multiprocessing_context = multiprocessing_context
        self._start_method()  # a wrong one raises now
        if self.num_workers and sys.platform == "win32":
            raise GraphError("worker processes need Linux or macOS. Use num_workers=0.", stage=name)
        self.worker_prefetch_cnt = whole_number(name, "worker_prefetch_cnt", worker_prefetch_cnt)
        self.main_prefetch_cnt = whole_number(name, "main_prefetch_cnt", main_prefetch_cnt)
        self._prefetch_bytes = whole_number(name, "prefetch_bytes", prefetch_bytes, least=1)

    def _start_method(self) -> str:
        method = self.multiprocessing_context or ("fork" if sys.platform == "linux" else "spawn")
        method = method.get_start_method() if isinstance(method, BaseContext) else method
        if method not in ("fork", "spawn", "forkserver"):
            problem = f'multiprocessing_context must be "fork" or "spawn", not {method!r}.'
            raise GraphError(problem, stage=type(self).__name__)
        return method

    def _serve(self, graph: Graph) -> Graph:
        workers = self.num_workers = self.num_workers  # from now on, "auto" is the number that is running
        if not workers:
            return super()._serve(graph)
        if not isinstance(graph, Pipe):
            served = Datapipes.to_pipe(graph, self._hooks, workers, self._start_method(), self._stall_timeout)
        else:
            job = Job(
                graph,
                workers,
                self.worker_prefetch_cnt or 1,
                self.main_prefetch_cnt or 1,
                self._prefetch_bytes,
                self._stall_timeout,
                self._cpus,
                cores.one_cpu_per_worker(self._cpus, workers) if self._spread else [self._cpus] * workers,
                self._hooks,
            )
            served = Pipe(RunInProcesses(job, fork=self._start_method() == "fork"), (), info_of(graph))
        self._running = stage_of(served)
        return served
