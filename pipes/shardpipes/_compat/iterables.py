"""`from_iterable`, which takes plain iterables as well as the datasets of torch, torchdata and webdataset."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, IterDataPipe, MapDataPipe, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from shardpipes._errors import GraphError
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._loader.trainers.callers import splits_itself_by_rank
from shardpipes._model.stream_info import StreamInfo
from shardpipes._runtime.users_object import has_state
from shardpipes._sources.datasets import DatasetIndexes, DatasetItems
from shardpipes._sources.iterables import IterableSource, SequenceSource


def from_iterable(items: Iterable[Any]) -> Pipe:
    """Make a pipe from anything that can be iterated again, a torch `IterDataPipe` or a torchdata node.

    A sequence, an array and a map-style dataset are shuffled, split and resumed by index. Anything else is
    resumed by its `state_dict` and `load_state_dict` if it has them, or else read again up to the position.

    >>> list(sp.from_iterable("abc"))
    ['a', 'b', 'c']
    """
    if isinstance(items, Pipe):
        return items
    if isinstance(items, Sequence | np.ndarray | torch.Tensor):
        return Pipe(SequenceSource(items), (), StreamInfo())
    stage = SequenceSource.name
    if isinstance(items, set | frozenset):
        raise GraphError("a set's order differs between interpreters. Pass sorted(items).", stage=stage)
    if isinstance(items, Iterator) and not _is_node(items):
        raise GraphError(
            "an iterator can be read only once, and a pipe is read every epoch. Pass a list, or an object "
            "whose __iter__ starts afresh.",
            stage=stage,
        )
    if _is_map_style(items):
        first_row = partial(_first_row, items) if _is_table_of_datasets(items) else None
        return add_stage(Pipe(DatasetIndexes(items, first_row), (), StreamInfo()), DatasetItems(items))
    if isinstance(items, Iterable):
        return _from_reiterable(items)
    raise GraphError(f"{type(items).__name__} is not iterable.", stage=stage)


def _is_map_style(items: Any) -> bool:
    """Return whether to read an object by index. If it can be iterated too, that takes a dataset's class."""
    if not hasattr(items, "__getitem__") or not hasattr(items, "__len__"):
        return False
    is_torchs = isinstance(items, Dataset) and not isinstance(items, IterableDataset | MapDataPipe)
    return (
        not isinstance(items, Iterable)
        or _is_table_of_datasets(items)
        or (is_torchs and not has_state(items))
    )


def _is_table_of_datasets(items: object) -> bool:
    return isinstance(items, getattr(sys.modules.get("datasets"), "Dataset", ()))


def _first_row(table: Any) -> Any:
    return table.with_format("arrow")[0].to_pylist()[0]


def _is_node(items: object) -> bool:
    """Return whether the object has the methods of a `torchdata.nodes` node."""
    return hasattr(items, "reset") and hasattr(items, "get_state")


def _from_reiterable(items: Iterable[Any]) -> Pipe:
    """Return a pipe that iterates the object afresh in each pass, and again to resume."""
    drops = Drops.BY_RANK if splits_itself_by_rank(items) else Drops.NOTHING
    can_run_twice = not _is_node(items) and not isinstance(items, IterDataPipe)
    behaviour = Behaviour(Effect.ITERATES, drops, seeds_globals=True, can_run_twice=can_run_twice)
    source = _ResumableNode(items) if _is_node(items) else items
    return Pipe(IterableSource(source, as_one_stream, behaviour), (), StreamInfo())


class _ResumableNode:
    """A `torchdata.nodes` node, with the two methods by which any other source saves its state."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._loaded: Any = None
        self._first: Any = None

    def __iter__(self) -> Iterator[Any]:
        loaded, self._loaded = self._loaded, None
        self._node.reset(*([] if loaded is None else [loaded]))
        if self._first is None:
            self._first = copy.deepcopy(self._node.get_state())
        yield from self._node

    def __len__(self) -> int:
        return len(self._node)

    def state_dict(self) -> Any:
        """A node that has not been reset has no state, and asking for one would start it."""
        return self._node.get_state() if self._first is not None else None

    def load_state_dict(self, state: Any) -> None:
        self._loaded = copy.deepcopy(self._first) if state is None else state


def as_one_stream(items: Any) -> Iterable[Any]:
    """Return all the items for one pass, even those of a dataset that would split itself among workers."""
    return items if get_worker_info() is None else _without_worker_info(items)


def _without_worker_info(items: Iterable[Any]) -> Iterator[Any]:
    """Iterate a dataset in one of torch's workers, while hiding from it that it is in a worker.

    The copies of a pipe in those workers divide one stream among themselves, so the dataset must not split it
    first.
    """
    with _worker_info_hidden():
        iterator = iter(items)
    while True:
        with _worker_info_hidden():
            following = list(islice(iterator, 1))
        if not following:
            return
        yield following.pop()


@contextmanager
def _worker_info_hidden() -> Iterator[None]:
    info, torch_worker._worker_info = get_worker_info(), None  # torch has no public way to hide it
    try:
        yield
    finally:
        torch_worker._worker_info = info
