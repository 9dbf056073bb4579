"""The methods that make a bare pipe, one with no `DataLoader2`, a dataset for a loop or another loader."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any

from shardpipes._build.lengths import known_length, length_of
from shardpipes._compat.pipe_iterator import PipeIterator
from shardpipes._compat.torch_passes import Passes, calling_passes
from shardpipes._graph import graph_pickle
from shardpipes._graph.checks import whole_number
from shardpipes._graph.pipe import Pipe, info_of, shared_epoch_of
from shardpipes._graph.registry import attach, builtin
from shardpipes._graph.shared_epoch import SharedEpoch
from shardpipes._loader.trainers.callers import is_within_a_trainer, refuse_wrong_caller
from shardpipes._runtime.context import Context


@attach("__iter__")
def iterate(pipe: Pipe) -> Iterator[Any]:
    context, passes = bare_context(pipe), calling_passes()
    return PipeIterator(
        pipe, replace(context, epoch=passes.epoch(shared_epoch_of(pipe))) if passes else context
    )


@attach("__len__")
def length(pipe: Pipe) -> int:
    return known_length(pipe, length_of(pipe, bare_context(pipe), counts_rows=not is_within_a_trainer()))


@builtin
def set_epoch(pipe: Pipe, epoch: int) -> None:
    """Choose the epoch that this pipe gives when it is iterated directly.

    Each pass of one of torch's loaders goes on to the next. A `DataLoader2` has an epoch of its own.
    """
    # Accelerate calls this on every rank, but iterates on only one, so only here can all ranks raise.
    refuse_wrong_caller(pipe, bare_context(pipe).world_size)
    shared_epoch_of(pipe).epoch = whole_number("set_epoch", "epoch", epoch)


@attach("__reduce__")
def _reduce(pipe: Pipe) -> tuple[Any, ...]:
    # The check is made now, because a spawned worker cannot see who started it on its own call stack.
    refuse_wrong_caller(pipe, bare_context(pipe).world_size)
    passes = calling_passes() if get_spawning_popen() is not None else None
    return _loaded, (graph_pickle.dumps(pipe), shared_epoch_of(pipe), passes)


def _loaded(pickled: bytes, epoch: SharedEpoch, passes: Passes | None) -> Any:
    """The passes have told the worker of themselves by being unpickled."""
    return graph_pickle.loads(pickled, epoch)


def bare_context(pipe: Pipe) -> Context:
    """Return the context in which a bare pipe runs: seed 0, the pipe's epoch, and this process's rank."""
    shared = shared_epoch_of(pipe)
    return Context(0, shared.epoch, *shared.place, counted=info_of(pipe).counted)
