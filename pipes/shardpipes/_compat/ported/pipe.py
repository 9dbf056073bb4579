"""The pipe whose methods are torchdata's stages, and which torch's loaders take for a datapipe."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Self, SupportsIndex

import torch
from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from shardpipes._compat.bare_pipe import bare_context
from shardpipes._compat.pipe_iterator import PipeIterator
from shardpipes._compat.ported import shuffles
from shardpipes._compat.ported.branches import seed_shared_by_branches
from shardpipes._compat.ported.names import STAGES, advice_on
from shardpipes._compat.ported.own_datapipes import pipe_of
from shardpipes._errors import GraphError, suggestion
from shardpipes._graph.pipe import (
    Pipe,
    Recipe,
    as_class,
    copy_as,
    info_of,
    loader_options_of,
    pipes_in,
    set_recipe,
    shared_epoch_of,
)
from shardpipes._loader.dataloader import DataLoader2
from shardpipes._loader.trainers.callers import callers
from shardpipes._runtime.context import Context

_UNFIT_READERS = {
    "torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader._get_iterator": (
        "StatefulDataLoader would resume this datapipe in another order"
    ),
    **dict.fromkeys(
        [
            "torchdata.dataloader2.reading_service:MultiProcessingReadingService.initialize",
            "torchdata.dataloader2.reading_service:DistributedReadingService.initialize",
        ],
        "torchdata's own reading services would shuffle each copy of this datapipe in its own way",
    ),
}
"""These functions look for the datapipes of a graph, on behalf of loaders that would read it wrongly."""


class PortedPipe(Pipe):
    """A pipe that has torchdata's stages, and those of `Pipe` under all other names.

    `DataLoader2` reads it as it reads any pipe. The methods below are for other loops and loaders, under
    which it behaves as a datapipe does.
    """

    _next_seed: int | None = None
    _shares: dict[Any, tuple[int, int]] | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "apply_sharding" and info_of(self).split:  # torch looks for it to find where to split
            return self._apply_sharding
        if (advice := advice_on(name)) is not None:
            raise AttributeError(advice)
        if name in IterDataPipe.functions:  # a class that was registered with torch's `functional_datapipe`
            return lambda *args, **kwargs: ported_result(IterDataPipe.functions[name](self, *args, **kwargs))
        hint = suggestion(name, [known for known in dir(type(self)) if known[0] != "_"])
        raise AttributeError(f"A datapipe has no stage or attribute {name!r}.{hint}")

    def __add__(self, other: Any) -> Any:
        return self.concat(other)

    def set_seed(self, seed: int) -> Self:
        """Choose the seed of the next pass. A `DataLoader2` has a seed of its own."""
        self._next_seed = seed % 2**64
        return self

    def set_shuffle(self, shuffle: bool | None = True) -> Self:
        """Turn all the shuffles of this graph on or off."""
        if shuffle is not None:
            epoch = shared_epoch_of(self)
            vars(self).update(vars(with_shuffling(copy_as(PortedPipe, self), shuffle)), _epoch=epoch)
        return self

    def _apply_sharding(self, num_of_instances: int, instance_id: int, sharding_group: Any = None) -> None:
        self._shares = {**(self._shares or {}), sharding_group: (instance_id, num_of_instances)}

    def __iter__(self) -> Iterator[Any]:
        # torch's loader uses another group, and its ranks and workers are found without being told.
        shares, context = self._shares or {}, bare_context(self)
        rank, world_size = shares.get(SHARDING_PRIORITIES.DISTRIBUTED, (context.rank, context.world_size))
        context = replace(context, rank=rank, world_size=world_size)
        is_seeded_by_epoch = not self._has_a_seed_for_all() and context.world_size > 1 and info_of(self).split
        items = self._pass(replace(context, seed=self._seed_of_pass(context)))
        return self._moving_on(items, context.epoch) if is_seeded_by_epoch else items

    def _has_a_seed_for_all(self) -> bool:
        return any("_next_seed" in vars(part) for part in pipes_in(self))

    def _moving_on(self, items: Iterator[Any], epoch: int) -> Iterator[Any]:
        """Let the next pass be the next epoch, unless this one is a look at the first item."""
        yield from islice(items, 1)
        shared_epoch_of(self).epoch = epoch + 1
        yield from items

    def _pass(self, context: Context) -> Iterator[Any]:
        shares, world_size = self._shares or {}, context.world_size
        options = loader_options_of(self)
        if options and get_worker_info() is None and not self._shares_workers:
            return _through_a_loader(self, context)
        if "uneven" in options and world_size > 1:
            problem = (
                "ranks cannot talk from within another loader's workers. Read the pipe with DataLoader2."
            )
            raise GraphError(problem, stage="fullsync")
        return PipeIterator(self, context, shares.get(SHARDING_PRIORITIES.MULTIPROCESSING, (0, 1)))

    def _seed_of_pass(self, context: Context) -> int:
        """Each pass gets a new seed, as in torchdata. But all who divide a stream must have the same."""
        given = [vars(part).pop("_next_seed") for part in pipes_in(self) if "_next_seed" in vars(part)]
        worker = get_worker_info()
        is_shared_by_ranks = context.world_size > 1 and info_of(self).split
        if given and (worker is not None or is_shared_by_ranks or self._shares_workers):
            return int(given[-1])
        if is_shared_by_ranks:
            return context.seed
        if worker is not None:
            return worker.seed - worker.id
        return seed_shared_by_branches(
            self, given[-1] if given else int(torch.randint(2**62, (), device="cpu"))
        )

    @property
    def _shares_workers(self) -> bool:
        """Whether a loader has said that this is one of the copies in its workers."""
        return SHARDING_PRIORITIES.MULTIPROCESSING in (self._shares or {})

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """torch finds the datapipes of a graph by pickling it, with a hook that each of them must call."""
        if IterDataPipe.reduce_ex_hook is None:
            return self.__reduce__()
        if problem := next((_UNFIT_READERS[name] for name, _ in callers() if name in _UNFIT_READERS), None):
            raise GraphError(
                f"{problem}, which loses and repeats items. Import DataLoader2 and the reading services from "
                "shardpipes.dataloader2."
            )
        with suppress(NotImplementedError):
            return IterDataPipe.reduce_ex_hook(self)
        return object, ()  # torch is looking for the inputs of this pipe, which are none of its concern


def _through_a_loader(pipe: Pipe, context: Context) -> Iterator[Any]:
    with DataLoader2(pipe, seed=context.seed) as loader:
        loader.set_epoch(context.epoch)
        yield from loader


def ported(source: Any) -> PortedPipe:
    """Return a ported pipe that gives the items of a pipe, a datapipe or any other iterable."""
    return as_class(PortedPipe, pipe_of(source))


def ported_result(made: Any) -> Any:
    """Convert what a user's datapipe class has returned, which may be a list of datapipes."""
    if isinstance(made, list | tuple):
        return type(made)(map(ported_result, made))
    return ported(made) if isinstance(made, IterDataPipe | Pipe) else made


def with_shuffling(pipe: PortedPipe, enabled: bool) -> Pipe:
    """Turn the graph's shuffles on or off. As in torchdata, a graph that has none is given one."""
    if enabled and not shuffles.has_shuffle(pipe) and not info_of(pipe).shuffled:
        warnings.warn("The datapipe has no shuffle to turn on, so one is added at its end.", stacklevel=3)
        return pipe.shuffle()
    return shuffles.switched(pipe, enabled)


def _as_method(name: str, stage: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method that takes datapipes as further inputs, and remembers how it was called."""

    @functools.wraps(stage)
    def method(pipe: Pipe, /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_as_input, args))
        kwargs = {key: _as_input(value) for key, value in kwargs.items()}
        made = stage(pipe, *args, **kwargs)
        if isinstance(made, Pipe) and made is not pipe:
            set_recipe(made, Recipe(name, pipe, args, kwargs, method))
        return made

    # It is pickled by this name.
    method.__module__, method.__qualname__ = __name__, f"{PortedPipe.__name__}.{name}"
    return method


def _as_input(argument: Any) -> Any:
    return ported(argument) if isinstance(argument, IterDataPipe) else argument


for _name, _stage in STAGES.items():
    setattr(PortedPipe, _name, _as_method(_name, _stage))
