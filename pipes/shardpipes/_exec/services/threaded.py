"""The reading service for work that releases the GIL."""

from __future__ import annotations

import queue
import time
from concurrent.futures import CancelledError
from contextlib import nullcontext
from functools import partial
from typing import Literal

from shardpipes._exec import cores
from shardpipes._exec.local_planner import RunOnPool
from shardpipes._exec.services.base import BuiltInService
from shardpipes._exec.services.interface import Graph
from shardpipes._exec.tasks import Executor, OrderedPool
from shardpipes._graph.checks import whole_number
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._io.thread_pool import ThreadPool
from shardpipes._model.global_generators import may_seed
from shardpipes._plan.planner import Plan
from shardpipes._runtime.meter import Clock
from shardpipes._tasks.program_calls import Outcome, run_program
from shardpipes._tasks.tasks import Task

_NO_BUDGET = 1 << 62


class ThreadedReadingService(BuiltInService):
    """Plans inside `next()`, and runs the item stages on `num_workers` threads.

    Nothing is pickled or copied. The global generators are not seeded, since the trainer shares them, so only
    functions that draw from an `rng` parameter repeat their draws.

    Args:
        worker_prefetch_cnt: The most tasks under way for each thread.
    """

    num_workers = cores.WorkerCount()

    def __init__(self, num_workers: int | Literal["auto"] = "auto", *, worker_prefetch_cnt: int = 2) -> None:
        name = type(self).__name__
        self.num_workers = num_workers
        self._prefetch = whole_number(name, "worker_prefetch_cnt", worker_prefetch_cnt, least=1)

    def _serve(self, graph: Graph) -> Graph:
        if not self.num_workers:
            return graph
        return Pipe(RunOnPool("threads", self._require_pipe(graph), self._pool), (), info_of(graph))

    def _pool(self, plan: Plan) -> nullcontext[OrderedPool]:
        workers = self.num_workers
        return nullcontext(OrderedPool(_ThreadExecutor(workers), workers, self._prefetch, _NO_BUDGET))


class _ThreadExecutor(Executor):
    """The executor that runs tasks on threads of this process."""

    def __init__(self, workers: int) -> None:
        self._threads = ThreadPool(workers)
        self._cpus = cores.launch_cpus()
        self._done: queue.SimpleQueue[tuple[Task, Outcome]] = queue.SimpleQueue()
        self._under_way = 0

    def submit(self, task: Task) -> None:
        self._under_way += 1
        self._threads.submit(partial(self._work, task))

    def step(self) -> None:
        task, outcome = self._done.get()
        task.finish(outcome)
        self._under_way -= 1

    def tick(self) -> bool:
        while not self._done.empty():
            self.step()
        return self._under_way > 0

    def _work(self, task: Task) -> None:
        may_seed.set(False)
        cores.set_affinity(self._cpus)
        task.clock = Clock(task.program)
        started = time.perf_counter()

        def begin(position: int) -> None:
            if task.cancelled:
                raise CancelledError

        try:
            outcome = run_program(task.program, task.key, task.items, task.clock, begin=begin)
        except BaseException as error:
            outcome = Outcome(error=error)
        task.seconds = time.perf_counter() - started
        self._done.put((task, outcome))
