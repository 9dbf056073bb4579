"""What the services and the loader need in order to take torch datapipes as well as pipes.

The code for that is in `_compat/torchdata`, which this layer must not import. So it puts its functions here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from shardpipes._exec.services.interface import Graph, ReadingServiceInterface
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._graph.pipe import Pipe


class ForeignLoaderAdapter(Protocol):
    """Takes care of epochs, ranks and states under another loader, which only iterates it."""

    def begin(self, seed_generator: SeedGenerator) -> None: ...

    def checkpoint(self) -> bytes: ...

    def restore(self, state: bytes) -> None: ...


class Datapipes:
    """The functions for torch datapipes, which `_compat/torchdata` sets when it is imported."""

    checked: ClassVar[Callable[[Any, str], Graph]]
    """It returns an iterable datapipe, or raises an error that starts with the given words."""
    to_pipe: ClassVar[Callable[..., Pipe]]
    """It makes a pipe that runs a datapipe, in the calling thread or as a copy in each worker."""
    from_pipe: ClassVar[Callable[[Pipe], Graph]]
    shard_by_rank: ClassVar[Callable[[Graph, int, int], None]]
    refuse_unsplit: ClassVar[Callable[[Graph], None]]
    make_adapter: ClassVar[Callable[[Any, Graph], ForeignLoaderAdapter]]


def graph_for(service: object, graph: Graph) -> Graph:
    """Return the graph to give this service. One that was written for torchdata expects a datapipe."""
    foreign = isinstance(graph, Pipe) and not isinstance(service, ReadingServiceInterface)
    return Datapipes.from_pipe(graph) if foreign else graph
