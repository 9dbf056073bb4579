"""A loader's dealings with its reading service."""

from __future__ import annotations

import base64
import copy
import warnings
import weakref
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper

from shardpipes._compat.torchdata.datapipes import copies, shard_by_rank
from shardpipes._compat.torchdata.exported import graph_for
from shardpipes._errors import GraphError, StateError
from shardpipes._exec.services.base import BuiltInService, at_home
from shardpipes._exec.services.distributed import Ranks, SequentialReadingService, ranks_of
from shardpipes._exec.services.interface import Graph, ReadingServiceInterface
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._graph.pipe import Pipe
from shardpipes._loader.state import LoaderPosition
from shardpipes._model.keyed_random import digest
from shardpipes._plan.validate import warn_of_unsplit_branches
from shardpipes._stages.runtime.context import RankPosition


def checked_graph(graph: Any, source: str) -> Graph:
    if isinstance(graph, MapDataPipe):
        return IterableWrapper(range(len(graph))).map(graph.__getitem__)
    if not isinstance(graph, Pipe | IterDataPipe):
        raise GraphError(f"{source} {type(graph).__name__}, not a pipe. Wrap it in sp.from_iterable(...).")
    return graph


def own_copy(graph: Graph) -> Graph:
    """Adapters, sharding and seeding change a torch datapipe in place, and two loaders may share one."""
    try:
        return graph if isinstance(graph, Pipe) else copy.deepcopy(graph)
    except TypeError:  # it holds a lock or the like
        return graph


def as_pipe(graph: Graph) -> Pipe:
    return graph if isinstance(graph, Pipe) else copies(graph)


def _may_add_stages(service: object) -> bool:
    """A service that was written for torchdata is left out, since it may start processes when it is asked."""
    if isinstance(service, SequentialReadingService):
        members = service.reading_services
        return all(isinstance(one, ReadingServiceInterface) for one in members) and any(
            map(_may_add_stages, members)
        )
    return isinstance(service, ReadingServiceInterface) and not isinstance(service, BuiltInService)


class ServiceSession:
    def __init__(self, graph: Graph, service: ReadingServiceInterface) -> None:
        self.graph = graph
        self.pipe = as_pipe(graph)
        self.service = service
        self._served: Graph = None
        self._checkpoint: bytes | None = None
        self._finalize = weakref.finalize(self, service.finalize)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.graph, self.service)

    @property
    def ranks(self) -> Ranks:
        return ranks_of(self.service)

    @property
    def alive(self) -> bool:
        return self._finalize.alive

    def begin(self, start: LoaderPosition) -> Pipe:
        """The pipe to read in this pass."""
        if self._served is None:
            self._served = self._initialize()
        change = self.service.initialize_iteration(SeedGenerator(digest(start.seed, start.epoch)))
        return as_pipe(
            self._served
            if change is None
            else checked_graph(change(self._served), "The reading service returned")
        )

    def pipe_with_added_stages(self) -> Pipe:
        """The graph whose length is the loader's. Only a service of the user's own can have changed it."""
        if not isinstance(self.graph, Pipe) or not _may_add_stages(self.service):
            return self.pipe
        if self._served is None:
            self._served = self._initialize()
        return self._served if isinstance(self._served, Pipe) else self.pipe

    @property
    def may_keep_position(self) -> bool:
        """The service is a third party's that takes checkpoints of a datapipe."""
        is_given_a_datapipe = not isinstance(self.graph, Pipe) or not isinstance(
            self.service, ReadingServiceInterface
        )
        is_built_in = isinstance(self.service, BuiltInService)
        return is_given_a_datapipe and not is_built_in and hasattr(self.service, "checkpoint")

    def end(self) -> None:
        self.service.finalize_iteration()

    def tell(self, event: str, *arguments: object) -> None:
        """Of `_pause`, `_resume` or `_limit`, if it wants to know."""
        listener = None if self._served is None else getattr(self.service, event, None)
        if listener is not None and (change := listener(*arguments)) is not None:
            self._served = change(self._served, *arguments)

    def shutdown(self) -> None:
        self._finalize()

    def with_checkpoint(self, position: LoaderPosition) -> LoaderPosition:
        """Where a third party's service keeps the position, it is this rank's alone."""
        service: Any = self.service
        if isinstance(service, BuiltInService) or not hasattr(service, "checkpoint"):
            return position
        if not isinstance(self._served, IterDataPipe):
            return position
        rank = self.ranks.rank
        steps = position.rank_positions.get(rank, RankPosition()).steps
        stream = {"service": base64.b64encode(service.checkpoint()).decode()}
        return position._replace(rank_positions={rank: RankPosition(steps, steps, stream)})

    def without_checkpoint(self, position: LoaderPosition) -> LoaderPosition:
        rank = self.ranks.rank
        rank_position = position.rank_positions.get(rank, RankPosition())
        if not isinstance(rank_position.stream, dict) or "service" not in rank_position.stream:
            return position
        if isinstance(self.service, BuiltInService) or not hasattr(self.service, "restore"):
            raise StateError(
                "The state holds the position of a reading service, and this one cannot restore it."
            )
        if self._served is not None:
            self.service.finalize()
        self._served, self._checkpoint = None, base64.b64decode(rank_position.stream["service"])
        return position._replace(
            rank_positions={**position.rank_positions, rank: rank_position._replace(stream=None)}, served=None
        )

    def _initialize(self) -> Graph:
        ranks, service = self.ranks, self.service
        if ranks.world_size > 1 and not self.pipe._info.differs_by_rank:
            warnings.warn("The graph has no sharding_filter, so every rank reads all data.", stacklevel=5)
        if ranks.world_size > 1:
            warn_of_unsplit_branches(self.pipe)
        graph = graph_for(service, self.graph)
        if ranks.world_size > 1 and isinstance(graph, IterDataPipe):
            shard_by_rank(graph, ranks.rank, ranks.world_size)  # before the service makes copies of it
        with at_home():
            return checked_graph(self._serve(graph), "The reading service returned")

    def _serve(self, graph: Graph) -> Graph:
        if self._checkpoint is None:
            return self.service.initialize(graph)
        return self.service.restore(graph, self._checkpoint)  # type: ignore[attr-defined]
