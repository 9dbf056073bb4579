"""The reading service that says which rank this is, and the one that combines several services."""

from __future__ import annotations

import copy
from typing import Any, Literal, NamedTuple

import torch.distributed as dist

from shardpipes._errors import GraphError
from shardpipes._exec.services.base import BuiltInService
from shardpipes._exec.services.datapipe_support import graph_for
from shardpipes._exec.services.interface import Graph, GraphTransform, ReadingServiceInterface, check_service
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._graph.checks import seconds, whole_number


class Ranks(NamedTuple):
    """This process's place among the ranks that share a graph, and how they even out their lengths."""

    rank: int
    world_size: int
    group: Any
    """The process group through whose store the ranks talk, or `None` if they do not talk."""
    uneven: str | None
    """What the user has chosen, if anything, until a loader has filled in its default."""
    timeout: float
    named: bool
    """Whether the user has asked for the split by passing a `DistributedReadingService`."""
    stride: int = 1
    """Every `stride`-th rank of the group takes part. The ranks in between hold parts of the same model."""


class DistributedReadingService(BuiltInService):
    """Says which rank this is, and what to do when ranks have different numbers of items.

    Under a process group a loader does all this by itself, with these defaults. To have workers too, put
    both services in a `SequentialReadingService`.

    Args:
        timeout: How many seconds a rank that has run out waits for the others.
        rank: Pass this and `world_size` to do without a process group. Ranks then do not talk, so evening
            out needs a known length, and a state is one rank's own.
        group: The data-parallel group, if that is not the whole world. Under the tensor or context
            parallelism of Lightning, Accelerate or Hugging Face's Trainer, the loader finds it by itself.
        uneven: `"pad"` repeats items up to the longest rank's number, `"drop"` stops at the shortest's, and
            `"allow"` does neither. The default is `"pad"`, except in an evaluation whose padding would not be
            marked, where it is `"allow"`.
    """

    def __init__(
        self,
        timeout: float = 1800,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        uneven: Literal["pad", "drop", "allow"] | None = None,
    ) -> None:
        name = type(self).__name__
        if uneven not in ("pad", "drop", "allow", None):
            raise GraphError(f'uneven must be "pad", "drop" or "allow", not {uneven!r}.', stage=name)
        self._rank_and_size: tuple[int, int] | None = None
        if rank is not None or world_size is not None:
            rank = whole_number(name, "rank", rank)
            world_size = whole_number(name, "world_size", world_size, least=1)
            if rank >= world_size or group is not None:
                raise GraphError("pass either a group, or a rank that is below its world_size.", stage=name)
            self._rank_and_size = rank, world_size
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise GraphError(f"group must be one of this rank's process groups, not {group!r}.", stage=name)
        self._group = group
        self._uneven = uneven
        self._timeout = seconds(name, "timeout", timeout)

    def _serve(self, graph: Graph) -> Graph:
        return graph

    def _ranks(self, named: bool, ranks_per_model: int) -> Ranks:
        if self._rank_and_size is not None or not (dist.is_available() and dist.is_initialized()):
            return Ranks(*(self._rank_and_size or (0, 1)), None, self._uneven, self._timeout, named)
        group = dist.group.WORLD if self._group is None else self._group
        stride = ranks_per_model if self._group is None else 1
        rank, size = dist.get_rank(group) // stride, dist.get_world_size(group) // stride
        return Ranks(rank, size, group if size > 1 else None, self._uneven, self._timeout, named, stride)


class SequentialReadingService(BuiltInService):
    """Applies each service in turn: usually a `DistributedReadingService`, and one that has workers."""

    def __init__(self, *services: ReadingServiceInterface) -> None:
        self.reading_services = [check_service(service) for service in services]
        if len(_distributed_services(self)) > 1:
            raise GraphError("only one service can say which rank this is.", stage=type(self).__name__)
        built_in = [service for service in services if isinstance(service, BuiltInService)]
        if sum(bool(getattr(service, "num_workers", 0)) for service in built_in) > 1:
            raise GraphError("only one service can have workers.", stage=type(self).__name__)

    def __copy__(self) -> SequentialReadingService:
        return type(self)(*map(copy.copy, self.reading_services))

    def _serve(self, graph: Graph) -> Graph:
        for service in self.reading_services:
            graph = service.initialize(graph_for(service, graph))
        return graph

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: GraphTransform | None = None
    ) -> GraphTransform | None:
        for service in self.reading_services:
            iter_reset_fn = service.initialize_iteration(seed_generator, iter_reset_fn) or iter_reset_fn
        return super().initialize_iteration(seed_generator, iter_reset_fn)

    def finalize_iteration(self) -> None:
        for service in reversed(self.reading_services):
            service.finalize_iteration()

    def finalize(self) -> None:
        for service in reversed(self.reading_services):
            service.finalize()


def ranks_of(service: ReadingServiceInterface) -> Ranks:
    """Return the ranks as they are now.

    They are looked up at each use, since a loader may be made before its process group.
    """
    named = _distributed_services(service)
    ranks_per_model = getattr(service, "_ranks_per_model", 1)
    return (named[0] if named else DistributedReadingService())._ranks(bool(named), ranks_per_model)


def set_ranks_per_model(service: ReadingServiceInterface, ranks_per_model: int) -> None:
    """Give the same batches to each run of this many neighbouring ranks, which hold one model between them.

    `service` is a loader's own copy. A group or a rank that the user has named still takes precedence.
    """
    vars(service)["_ranks_per_model"] = ranks_per_model


def _distributed_services(service: ReadingServiceInterface) -> list[DistributedReadingService]:
    """Return every `DistributedReadingService` that this service is or contains."""
    if isinstance(service, SequentialReadingService):
        return [found for inner in service.reading_services for found in _distributed_services(inner)]
    return [service] if isinstance(service, DistributedReadingService) else []
