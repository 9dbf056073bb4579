"""Stages that say how torchdata should run a graph. Here most of that is up to the loader."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from shardpipes._errors import GraphError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._model.item import State, Stream
from shardpipes._order import split
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._streams import cache


def sharding_filter(source_datapipe: Pipe, sharding_group_filter: Any = None) -> Pipe:
    """Keep this rank's items. A split among workers alone does nothing, since workers share one stream."""
    is_for_workers = sharding_group_filter == SHARDING_PRIORITIES.MULTIPROCESSING
    return source_datapipe if is_for_workers else split.sharding_filter(source_datapipe)


def sharding_round_robin_dispatch(source_datapipe: Pipe, sharding_group_filter: Any = None) -> Pipe:
    """Do nothing. One planner always hands the items of a rank to its workers."""
    if sharding_group_filter != SHARDING_PRIORITIES.MULTIPROCESSING:
        problem = "it needs SHARDING_PRIORITIES.MULTIPROCESSING. To split among ranks, use sharding_filter()."
        raise GraphError(problem, stage="sharding_round_robin_dispatch")
    return source_datapipe


def prefetch(source_datapipe: Pipe, buffer_size: int = 10) -> Pipe:
    """Do nothing. A reading service that has workers always works ahead."""
    checks.whole_number("prefetch", "buffer_size", buffer_size, least=1)
    return source_datapipe


def pin_memory(source_datapipe: Pipe, device: Any = None, pin_memory_fn: Any = None) -> Pipe:
    """Have the loader pin the tensors of each batch, as `DataLoader2(pin_memory=True)` does."""
    if pin_memory_fn is not None:
        problem = "it takes no pin_memory_fn. Give your class of batches a method pin_memory() instead."
        raise GraphError(problem, stage="pin_memory")
    return add_stage(source_datapipe, _LoaderOptions("pin_memory", {"pin_memory": True}))


def fullsync(datapipe: Pipe, timeout: float = 1800) -> Pipe:
    """Have all ranks stop with the shortest, as `DistributedReadingService(uneven="drop")` does."""
    options = {"uneven": "drop", "timeout": checks.seconds("fullsync", "timeout", timeout)}
    return add_stage(datapipe, _LoaderOptions("fullsync", options))


class _LoaderOptions(Operator):
    behaviour = Behaviour(Effect.NONE)

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        self.loader_options = options

    def run(self, node: Node, context: Context, state: State) -> Stream:
        return node.input.run(context, state)

    def signature(self) -> None:
        return None


def in_memory_cache(source_dp: Pipe, size: int | None = None) -> Pipe:
    """Keep all of this rank's items in memory, and give them from there in later epochs."""
    if size is not None:
        warnings.warn("stage in_memory_cache: size has no effect, and all items are kept.", stacklevel=3)
    return cache.in_memory_cache(source_dp)
