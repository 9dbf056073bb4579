"""The base of the built-in services, which torchdata's own `DataLoader2` can drive as well as ours."""

from __future__ import annotations

import abc
import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from shardpipes._errors import GraphError
from shardpipes._exec.services.datapipe_support import Datapipes, ForeignLoaderAdapter
from shardpipes._exec.services.interface import Graph, GraphTransform, ReadingServiceInterface
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._graph.pipe import Pipe

_own_loader_calls: ContextVar[bool] = ContextVar("own_loader_calls", default=False)


@contextlib.contextmanager
def under_own_loader() -> Iterator[None]:
    """Mark the calls of `initialize` within this block as coming from shardpipes' own loader.

    That loader takes care of epochs, ranks and states. Any other caller gets an adapter that does so.
    """
    token = _own_loader_calls.set(True)
    try:
        yield
    finally:
        _own_loader_calls.reset(token)


class BuiltInService(ReadingServiceInterface):
    """A reading service of this library. A subclass implements `_serve`."""

    _adapter: ForeignLoaderAdapter | None = None
    _running: Any = None
    """The stage whose processes `_serve` has set up, and `finalize` must stop."""

    @abc.abstractmethod
    def _serve(self, graph: Graph) -> Graph:
        """Return the graph that the loader should read in place of this one."""

    def _require_pipe(self, graph: Graph) -> Pipe:
        if not isinstance(graph, Pipe):
            raise GraphError(
                "it cannot divide the work of a torch datapipe. Use MultiProcessingReadingService, or put "
                "sp.from_iterable(datapipe) ahead of shardpipes' stages.",
                stage=type(self).__name__,
            )
        return graph

    def initialize(self, datapipe: Graph) -> Graph:
        if _own_loader_calls.get():
            return self._serve(datapipe)
        self._adapter = Datapipes.make_adapter(self, datapipe)
        return self._adapter

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: GraphTransform | None = None
    ) -> GraphTransform | None:
        if self._adapter is not None:
            self._adapter.begin(seed_generator)
        return iter_reset_fn

    def finalize(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.stop()

    def checkpoint(self) -> bytes:
        """Return the position for torchdata's loader. shardpipes' loader has `state_dict` instead."""
        return b"" if self._adapter is None else self._adapter.checkpoint()

    def restore(self, datapipe: Graph, serialized_state: bytes) -> Graph:
        graph = self.initialize(datapipe)
        if self._adapter is not None and serialized_state:
            self._adapter.restore(serialized_state)
        return graph

    def _pause(self, *arguments: object) -> None:
        """Do nothing. torchdata's loader looks for this method, `_resume` and `_limit`.

        They have nothing to do, because prefetching is bounded and is no part of a state.
        """

    _resume = _limit = _pause

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_adapter": None, "_running": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # torchdata's loader works on an unpickled copy, and saves its position only if it is of this class.
        if torchdata := sys.modules.get("torchdata.dataloader2"):
            torchdata.CheckpointableReadingServiceInterface.register(BuiltInService)
