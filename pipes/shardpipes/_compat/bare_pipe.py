"""The methods by which a pipe with no `DataLoader2` is a dataset, for a `for` loop or for another loader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from shardpipes._compat.pipe_iterator import PipeIterator, refuse_second_split
from shardpipes._graph import graph_pickle
from shardpipes._graph.checks import whole_number
from shardpipes._graph.pipe import Pipe, info_of, shared_epoch_of
from shardpipes._graph.registry import attach, builtin
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.lengths import known_length, length_of


@attach("__iter__")
def iterate(pipe: Pipe) -> Iterator[Any]:
    return PipeIterator(pipe, bare_context(pipe))


@attach("__len__")
def length(pipe: Pipe) -> int:
    return known_length(pipe, length_of(pipe, bare_context(pipe)))


@builtin
def set_epoch(pipe: Pipe, epoch: int) -> None:
    """Choose the epoch that iterating this bare pipe gives. A `DataLoader2` has an epoch of its own."""
    # Accelerate calls this on every rank, but iterates on only one, so only here can all ranks raise.
    refuse_second_split(pipe, bare_context(pipe).world_size)
    shared_epoch_of(pipe).epoch = whole_number("set_epoch", "epoch", epoch)


@attach("__reduce__")
def _reduce(pipe: Pipe) -> tuple[Any, ...]:
    # The check is made now, because a spawned worker cannot see who started it on its own call stack.
    refuse_second_split(pipe, bare_context(pipe).world_size)
    return graph_pickle.loads, (graph_pickle.dumps(pipe), shared_epoch_of(pipe))


def bare_context(pipe: Pipe) -> Context:
    shared = shared_epoch_of(pipe)
    return Context(0, shared.epoch, *shared.place, counted=info_of(pipe).counted)
