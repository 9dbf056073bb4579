"""The calls that a loader makes to its reading service, which may have been written for torchdata."""

from __future__ import annotations

import base64
import weakref
from typing import Any

import torch

from shardpipes._errors import StateError
from shardpipes._exec.services.base import BuiltInService, under_own_loader
from shardpipes._exec.services.datapipe_support import Datapipes, graph_for
from shardpipes._exec.services.distributed import Ranks, SequentialReadingService, ranks_of
from shardpipes._exec.services.interface import Graph, ReadingServiceInterface
from shardpipes._exec.services.multiprocess import MultiProcessingReadingService
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._graph.pipe import Pipe, info_of, loader_options_of
from shardpipes._loader.position import LoaderPosition
from shardpipes._model.keyed_random import digest
from shardpipes._model.state import RankPosition
from shardpipes._plan.validate import refuse_unsplit

_FROM_SERVICE = "The reading service returned"


def checked_graph(graph: Any, source: str) -> Graph:
    """Return a pipe or an iterable datapipe, or raise an error whose message starts with `source`."""
    return graph if isinstance(graph, Pipe) else Datapipes.checked(graph, source)


def as_pipe(graph: Graph) -> Pipe:
    """Return a pipe as it is, and wrap a torch datapipe in a pipe that runs it."""
    return graph if isinstance(graph, Pipe) else Datapipes.to_pipe(graph)


def _services_in(service: object) -> list[object]:
    """Return the members of a `SequentialReadingService`, at any depth, or else the service itself."""
    if isinstance(service, SequentialReadingService):
        return [one for member in service.reading_services for one in _services_in(member)]
    return [service]


class ServiceSession:
    """A graph with its reading service, which is initialized when first needed and finalized once."""

    def __init__(
        self, graph: Graph, service: ReadingServiceInterface, *, is_for_a_tool: bool = False
    ) -> None:
        """A tool such as `save` reads this rank's items alone, with no padding and no word to other ranks."""
        self.graph = graph
        self.pipe = as_pipe(graph)
        self.service = service
        options = loader_options_of(self.pipe)
        self._rank_options: dict[str, Any] = {
            name: options[name] for name in ("uneven", "timeout") if name in options
        }
        self._rank_options |= {"uneven": "allow", "group": None} if is_for_a_tool else {}
        self._is_for_a_tool = is_for_a_tool
        self.marks_padding = False
        """Whether the loader or a trainer tells the user's code which items are padding."""
        self.trainer_evaluates: bool | None = None
        """Whether the loop that reads the loader is an evaluation, if a trainer has told."""
        self._served: Graph = None
        """The graph that the service has returned, or `None` until the service is initialized."""
        self._checkpoint: bytes | None = None
        self._finalize = weakref.finalize(self, service.finalize)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.graph, self.service)

    @property
    def ranks(self) -> Ranks:
        ranks = ranks_of(self.service)._replace(**self._rank_options)
        return ranks._replace(uneven=ranks.uneven or ("allow" if self._evaluates_unmarked() else "pad"))

    @property
    def leaves_out_padding(self) -> bool:
        """Whether the ranks take unequal steps although the user has not asked for that."""
        return (
            self._rank_options.get("uneven", ranks_of(self.service).uneven) is None
            and self._evaluates_unmarked()
        )

    def _evaluates_unmarked(self) -> bool:
        """Padding that nothing marks would count some samples twice in an evaluation."""
        if self.marks_padding or self.trainer_evaluates is not None:
            return not self.marks_padding and bool(self.trainer_evaluates)
        info = info_of(self.pipe)
        return info.is_for_evaluation or not (
            torch.is_grad_enabled() or info.shuffled or not isinstance(self.graph, Pipe)
        )

    @property
    def plans_here(self) -> bool:
        """Whether the user's sources and stages run in this process, and not in a planner process."""
        services = _services_in(self.service)
        return not any(isinstance(one, MultiProcessingReadingService) and one.num_workers for one in services)

    @property
    def alive(self) -> bool:
        return self._finalize.alive

    def begin(self, start: LoaderPosition) -> Pipe:
        """Tell the service that a pass begins, and return the pipe to read in that pass."""
        if self._served is None:
            self._served = self._initialize()
        if self.ranks.world_size > 1 and not (self._is_for_a_tool or start.is_from_an_earlier_format):
            self._refuse_unsplit()
        change = self.service.initialize_iteration(SeedGenerator(digest(start.seed, start.epoch)))
        return as_pipe(self._served if change is None else checked_graph(change(self._served), _FROM_SERVICE))

    def pipe_with_added_stages(self) -> Pipe:
        """Return the pipe whose length is the loader's.

        Built-in services do not change the length, so they are not initialized for this.
        """
        are_built_in = all(isinstance(one, BuiltInService) for one in _services_in(self.service))
        return self.pipe if are_built_in else self.pipe_as_served()

    def pipe_as_served(self) -> Pipe:
        """Return the pipe as the service changes it.

        A service that was written for torchdata may start work when it is initialized, so it is not asked,
        and the pipe is returned unchanged.
        """
        are_native = all(isinstance(one, ReadingServiceInterface) for one in _services_in(self.service))
        if self._served is None and are_native and isinstance(self.graph, Pipe):
            self._served = self._initialize()
        return self._served if are_native and isinstance(self._served, Pipe) else self.pipe

    @property
    def service_may_keep_position(self) -> bool:
        """Whether the service is a third party's that is given a datapipe and takes checkpoints of it."""
        gets_a_pipe = isinstance(self.graph, Pipe) and isinstance(self.service, ReadingServiceInterface)
        return not gets_a_pipe and self._is_third_party_with("checkpoint")

    def hides_stages(self, position: LoaderPosition) -> bool:
        """Return whether a position is one in another graph than the user's, which only the service knows."""
        if position.service_digest is None and position.under_way:  # the first release did not record it
            return not all(isinstance(one, BuiltInService) for one in _services_in(self.service))
        return bool(position.service_digest) or self.service_may_keep_position

    def end(self) -> None:
        """Tell the service that the pass has ended."""
        self.service.finalize_iteration()

    def notify(self, event: str, *arguments: object) -> None:
        """Call the service's `_pause`, `_resume` or `_limit`, if it has that method and is initialized."""
        listener = None if self._served is None else getattr(self.service, event, None)
        if listener is not None and (change := listener(*arguments)) is not None:
            self._served = change(self._served, *arguments)

    def shutdown(self) -> None:
        self._finalize()

    def with_checkpoint(self, position: LoaderPosition) -> LoaderPosition:
        """Put the checkpoint of a third party's service into the position, if the service keeps one.

        Such a checkpoint is valid for this rank alone, so the other ranks' positions are left out.
        """
        if not self._is_third_party_with("checkpoint") or isinstance(self._served, Pipe | None):
            return position
        service: Any = self.service
        rank = self.ranks.rank
        steps = position.rank_positions.get(rank, RankPosition()).steps
        stream = {"service": base64.b64encode(service.checkpoint()).decode()}
        return position._replace(rank_positions={rank: RankPosition(steps, steps, stream)})

    def without_checkpoint(self, position: LoaderPosition) -> LoaderPosition:
        """Take any checkpoint of the service out of a position, and keep it for the next pass to restore."""
        rank = self.ranks.rank
        own = position.rank_positions.get(rank, RankPosition())
        if not isinstance(own.stream, dict) or "service" not in own.stream:
            return position
        if not self._is_third_party_with("restore"):
            raise StateError(
                "The state holds the position of a reading service, and this one cannot restore it."
            )
        if self._served is not None:
            self.service.finalize()
        self._served, self._checkpoint = None, base64.b64decode(own.stream["service"])
        rank_positions = {**position.rank_positions, rank: own._replace(stream=None)}
        return position._replace(rank_positions=rank_positions, service_digest=None)

    def _is_third_party_with(self, method: str) -> bool:
        return not isinstance(self.service, BuiltInService) and hasattr(self.service, method)

    def _refuse_unsplit(self) -> None:
        if not isinstance(self.graph, Pipe):
            Datapipes.refuse_unsplit(self.graph)
        else:  # a service may have added the split
            refuse_unsplit(self._served if isinstance(self._served, Pipe) else self.pipe)

    def _initialize(self) -> Graph:
        """Start the service on the graph, and return the graph that it gives back."""
        ranks, service = self.ranks, self.service
        graph = graph_for(service, self.graph)
        if ranks.world_size > 1 and not isinstance(graph, Pipe):
            # This must come before the service makes copies of the datapipe.
            Datapipes.shard_by_rank(graph, ranks.rank, ranks.world_size)
        with under_own_loader():
            return checked_graph(self._serve(graph), _FROM_SERVICE)

    def _serve(self, graph: Graph) -> Graph:
        if self._checkpoint is None:
            return self.service.initialize(graph)
        return self.service.restore(graph, self._checkpoint)  # type: ignore[attr-defined]
