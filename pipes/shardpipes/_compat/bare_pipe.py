"""The methods by which a pipe with no `DataLoader2` is a dataset, for a `for` loop or for another loader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from shardpipes._compat.pipe_iterator import PipeIterator, refuse_second_split
from shardpipes._graph import graph_pickle
from shardpipes._graph.checks import whole_number
from shardpipes._graph.pipe import Pipe, info_of, shared_epoch_of
from shardpipes._graph.registry import attach, builtin
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.lengths import known_length, length_of


@attach("__iter__")
def iterate(pipe: Pipe) -> Iterator[Any]:
    worker = get_worker_info()
    return PipeIterator(pipe, bare_context(pipe), (worker.id, worker.num_workers) if worker else (0, 1))


@attach("__len__")
def length(pipe: Pipe) -> int:
    return known_length(pipe, length_of(pipe, bare_context(pipe)))


@builtin
def set_epoch(pipe: Pipe, epoch: int) -> None:
    """Choose the epoch that iterating this bare pipe gives. A `DataLoader2` has an epoch of its own."""
    _refuse_second_split(pipe)  # Accelerate calls this on every rank, and then iterates on one
    shared_epoch_of(pipe).epoch = whole_number("set_epoch", "epoch", epoch)


@attach("__reduce__")
def _reduce(pipe: Pipe) -> tuple[Any, ...]:
    _refuse_second_split(pipe)  # a spawned worker could not tell who has started it
    return graph_pickle.loads, (graph_pickle.dumps(pipe), shared_epoch_of(pipe))


def bare_context(pipe: Pipe) -> Context:
    shared = shared_epoch_of(pipe)
    return Context(0, shared.epoch, *shared.place, counted=info_of(pipe).counted)


def _refuse_second_split(pipe: Pipe) -> None:
    refuse_second_split(ranks=info_of(pipe).split and shared_epoch_of(pipe).place[1] > 1)
