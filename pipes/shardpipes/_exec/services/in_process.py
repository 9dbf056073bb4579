"""The reading service that has no workers."""

from __future__ import annotations

from shardpipes._exec.services.base import BuiltInService
from shardpipes._exec.services.datapipe_support import Datapipes
from shardpipes._exec.services.interface import Graph, GraphTransform, Hooks, InitFn, ResetFn, WorkerInfo
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._graph.pipe import Pipe

_ONLY_WORKER = WorkerInfo(1, 0)


class InProcessReadingService(BuiltInService):
    """Runs the graph inside `next()`, in the calling thread. It is the default, and suits a debugger.

    The arguments are torchdata's. `prefetch_cnt` has no effect. The functions are like the `worker_init_fn`
    and `worker_reset_fn` of `MultiProcessingReadingService`.
    """

    def __init__(
        self, prefetch_cnt: int = 0, init_fn: InitFn | None = None, reset_fn: ResetFn | None = None
    ) -> None:
        self.worker_init_fn = init_fn
        self.worker_reset_fn = reset_fn
        self._hooked_pipe: Pipe | None = None

    @property
    def _hooks(self) -> Hooks:
        return Hooks(self.worker_init_fn, self.worker_reset_fn)

    def _serve(self, graph: Graph) -> Graph:
        if not any(self._hooks):
            return graph
        if not isinstance(graph, Pipe):
            return Datapipes.to_pipe(graph, self._hooks)
        self._hooked_pipe = graph
        return self._hooks.start(graph, _ONLY_WORKER)

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: GraphTransform | None = None
    ) -> GraphTransform | None:
        if self._hooked_pipe is not None:
            self._hooks.restart(self._hooked_pipe, _ONLY_WORKER, seed_generator)
        return super().initialize_iteration(seed_generator, iter_reset_fn)
