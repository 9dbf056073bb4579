"""What a loader asks of a reading service. The methods are those of torchdata 0.9."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from shardpipes._errors import GraphError
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._graph.pipe import Pipe

Graph: TypeAlias = Any
"""A pipe, or a torch `IterDataPipe`."""
GraphTransform: TypeAlias = Callable[[Graph], Graph]


class ReadingServiceInterface(abc.ABC):
    """Decides where a graph runs. The loader works on a copy of the service that it is given."""

    @abc.abstractmethod
    def initialize(self, datapipe: Graph) -> Graph:
        """Called once, before the first item. Returns the pipe that the loader will read instead."""

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: GraphTransform | None = None
    ) -> GraphTransform | None:
        """Called before each pass. May return a function that changes the pipe for that pass."""
        return iter_reset_fn

    def finalize_iteration(self) -> None:  # noqa: B027
        """Called after each pass, however it ended."""

    def finalize(self) -> None:  # noqa: B027
        """Called at shutdown. It may be called again, and on a service that never started."""


class CheckpointableReadingServiceInterface(ReadingServiceInterface):
    """The interface of a service that keeps the position of an `IterDataPipe` itself."""

    @abc.abstractmethod
    def checkpoint(self) -> bytes:
        """Return the service's position."""

    @abc.abstractmethod
    def restore(self, datapipe: Graph, serialized_state: bytes) -> Graph:
        """Called in place of `initialize`, with what `checkpoint` gave."""


@dataclass(frozen=True)
class WorkerInfo:
    """Which worker an init or reset function is called in."""

    num_workers: int
    worker_id: int


InitFn: TypeAlias = Callable[[Graph, WorkerInfo], Graph]
ResetFn: TypeAlias = Callable[[Graph, WorkerInfo, SeedGenerator], Graph]


class Hooks(NamedTuple):
    """The user's functions for the start of a worker, and for the start of each pass in that worker."""

    init: InitFn | None = None
    reset: ResetFn | None = None

    def start(self, graph: Graph, worker: WorkerInfo) -> Graph:
        return graph if self.init is None else _checked_result(self.init(graph, worker), graph)

    def restart(self, graph: Graph, worker: WorkerInfo, seeds: SeedGenerator) -> Graph:
        return graph if self.reset is None else _checked_result(self.reset(graph, worker, seeds), graph)


def _checked_result(returned: Graph, given: Graph) -> Graph:
    """Return the graph to use after a hook has run. A hook may replace a datapipe, but not a pipe."""
    if isinstance(given, Pipe) and returned is not None and returned is not given:
        raise GraphError(
            "a worker's init or reset function has returned another pipe, but workers share one stream. Add "
            "those stages to the graph itself."
        )
    return given if returned is None else returned


def check_service(service: ReadingServiceInterface) -> ReadingServiceInterface:
    if isinstance(service, type) or not hasattr(service, "initialize"):
        raise GraphError(f"{service!r} is no reading service, such as sp.MultiProcessingReadingService(4).")
    return service
