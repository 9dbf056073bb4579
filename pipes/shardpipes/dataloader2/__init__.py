"""The names of torchdata 0.9's `dataloader2` package and of its `adapter`, `graph` and `random` modules.

The graph functions take both torch datapipes and pipes. They change datapipes in place, and return new pipes.
"""

from __future__ import annotations

import abc
from collections import deque
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data import graph as torch_graph

from shardpipes._compat.ported.pipe import PortedPipe, with_shuffling
from shardpipes._compat.torchdata.datapipe_graph import sharding_points, with_replacements
from shardpipes._errors import GraphError
from shardpipes._exec.services.distributed import DistributedReadingService, SequentialReadingService
from shardpipes._exec.services.in_process import InProcessReadingService
from shardpipes._exec.services.interface import (
    CheckpointableReadingServiceInterface,
    ReadingServiceInterface,
    WorkerInfo,
)
from shardpipes._exec.services.multiprocess import MultiProcessingReadingService
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._graph.checks import seconds
from shardpipes._graph.pipe import Pipe, info_of, recipe_of, stage_of
from shardpipes._graph.rewrite import given_inputs, rewritten, without
from shardpipes._loader.dataloader import DataLoader2
from shardpipes._loader.iterator import DataLoader2Iterator

__all__ = [
    "Adapter",
    "CacheTimeout",
    "CheckpointableReadingServiceInterface",
    "DataLoader2",
    "DataLoader2Iterator",
    "DataPipe",
    "DataPipeGraph",
    "DistributedReadingService",
    "InProcessReadingService",
    "MultiProcessingReadingService",
    "ReadingServiceInterface",
    "SeedGenerator",
    "SequentialReadingService",
    "Shuffle",
    "WorkerInfo",
    "dist_share_seed",
    "find_dps",
    "list_dps",
    "remove_dp",
    "replace_dp",
    "set_datapipes_seed",
    "set_graph_random_seed",
    "traverse_dps",
]

DataPipe: TypeAlias = Pipe | IterDataPipe[Any] | MapDataPipe[Any]
DataPipeGraph: TypeAlias = "dict[int, tuple[Any, DataPipeGraph]]"
"""Maps the `id` of each datapipe to that datapipe and the graph of its inputs."""


class Adapter(abc.ABC):
    """The base class of changes to a graph, for `datapipe_adapter_fn`, which also takes plain functions."""

    @abc.abstractmethod
    def __call__(self, datapipe: Any) -> Any: ...


class Shuffle(Adapter):
    """Turn a graph's shuffles on or off. `None` leaves them as they are.

    >>> list(sp.DataLoader2(sp.from_iterable("abc").detshuffle(), Shuffle(False)))
    ['a', 'b', 'c']
    """

    def __init__(self, enable: bool | None = True) -> None:
        self.enable = enable

    def __call__(self, datapipe: Any) -> Any:
        if not isinstance(datapipe, Pipe):
            return graph_settings.apply_shuffle_settings(datapipe, self.enable)
        if isinstance(datapipe, PortedPipe) and self.enable is not None:
            datapipe = with_shuffling(datapipe, self.enable)
        elif self.enable and not info_of(datapipe).shuffled:
            raise GraphError("the graph has no shuffle to turn on. Add .detshuffle(n).", stage="Shuffle")
        return (
            datapipe
            if self.enable or self.enable is None
            else without(datapipe, lambda stage: stage.is_a_shuffle)
        )


class CacheTimeout(Adapter):
    """Set how many seconds each `end_caching` waits for another process that is making the same file."""

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = seconds("CacheTimeout", "timeout", timeout)

    def __call__(self, datapipe: Any) -> Any:
        def with_timeout(part: Pipe) -> Pipe | None:
            if (recipe := recipe_of(part)) is None or recipe.name != "end_caching":
                return None
            return recipe.call(self(recipe.source), *recipe.args, **recipe.kwargs | {"timeout": self.timeout})

        return rewritten(datapipe, with_timeout) if isinstance(datapipe, Pipe) else datapipe


def set_datapipes_seed(
    datapipes: Iterable[Any], seed_generator: SeedGenerator, distributed_shared: bool
) -> None:
    """Give a new seed to each datapipe that has `set_seed`, from the sequence that all ranks share or not."""
    draw = seed_generator.generate_shared_seed if distributed_shared else seed_generator.generate_seed
    for datapipe in datapipes:
        if hasattr(type(datapipe), "set_seed"):
            datapipe.set_seed(draw())


def set_graph_random_seed(datapipe: Any, seed_generator: SeedGenerator) -> Any:
    """Seed the next pass over a graph: alike on all ranks up to its `sharding_filter`, and not after it."""
    if isinstance(datapipe, Pipe):  # a pipe has one seed, from which the stages after a split get their own
        set_datapipes_seed([datapipe], seed_generator, distributed_shared=True)
        return datapipe
    points = sharding_points(datapipe)
    shared = {id(part): part for point in points for part in list_dps(traverse_dps(point))}
    set_datapipes_seed(shared.values(), seed_generator, distributed_shared=True)
    set_datapipes_seed(list_dps(traverse_dps(datapipe), points), seed_generator, distributed_shared=False)
    return datapipe


def dist_share_seed(seed: int, process_group: Any = None) -> int:
    """Return the seed of the group's first rank. Every rank of the group must call this."""
    seeds = [seed]
    dist.broadcast_object_list(seeds, group=process_group, group_src=0)
    return seeds[0]


def traverse_dps(datapipe: Any) -> DataPipeGraph:
    """Return the graph that ends in this datapipe."""
    if not isinstance(datapipe, Pipe):
        return torch_graph.traverse_dps(datapipe)
    inputs = {key: entry for part in given_inputs(datapipe) for key, entry in traverse_dps(part).items()}
    return {id(datapipe): (datapipe, inputs)}


def list_dps(graph: DataPipeGraph, exclude_dps: Any = None) -> list[Any]:
    """List a graph's datapipes breadth first from the output, without `exclude_dps` and all that feeds them.

    `exclude_dps` is one datapipe or a list of them.
    """
    excluded: Iterable[Any] = exclude_dps if isinstance(exclude_dps, list | tuple) else [exclude_dps]
    seen = {id(part) for one in excluded if one is not None for part in list_dps(traverse_dps(one))}
    found, waiting = [], deque(graph.values())
    while waiting:
        datapipe, inputs = waiting.popleft()
        if id(datapipe) not in seen:
            seen.add(id(datapipe))
            found.append(datapipe)
            waiting.extend(inputs.values())
    return found


def find_dps(graph: DataPipeGraph, dp_type: Any) -> list[Any]:
    """Return the datapipes of exactly this class, or the pipes whose stage has this name."""
    if (name := getattr(dp_type, "functional_name", None)) is not None:  # from shardpipes.datapipes.iter
        recipes = [(part, recipe_of(part)) for part in list_dps(graph) if isinstance(part, Pipe)]
        return [part for part, recipe in recipes if recipe is not None and recipe.name == name]
    if isinstance(dp_type, str):
        return [part for part in list_dps(graph) if isinstance(part, Pipe) and stage_of(part).name == dp_type]
    return [part for part in list_dps(graph) if type(part) is dp_type]


def replace_dp(graph: DataPipeGraph, old_datapipe: Any, new_datapipe: Any) -> DataPipeGraph:
    """Return the graph with `new_datapipe` in place of `old_datapipe`."""
    [(output, _)] = graph.values()
    if isinstance(output, Pipe):
        return traverse_dps(rewritten(output, lambda part: new_datapipe if part is old_datapipe else None))
    for part in list_dps(graph, old_datapipe):
        vars(part).update(with_replacements(vars(part), {id(old_datapipe): new_datapipe}))
    return traverse_dps(new_datapipe if output is old_datapipe else output)


def remove_dp(graph: DataPipeGraph, datapipe: Any) -> DataPipeGraph:
    """Return the graph without this datapipe, which must have exactly one input."""
    [(_, inputs)] = traverse_dps(datapipe).values()
    if len(inputs) != 1:
        raise GraphError(f"only a datapipe with one input can be removed, and this one has {len(inputs)}.")
    [(source, _)] = inputs.values()
    return replace_dp(graph, datapipe, source)
