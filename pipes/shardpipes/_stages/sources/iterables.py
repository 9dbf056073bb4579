"""The source that reads any iterable."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from shardpipes._errors import GraphError
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.stage import Stage, StreamInfo
from shardpipes._model.item import Copied, State, Stream
from shardpipes._plan.plan import Node
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.replay_check import sequence_digest, value_identity
from shardpipes._stages.runtime.user_iterator import UserCode, replay, with_snapshots

_ITEMS_RECORDED = 4096


def from_iterable(items: Iterable[Any]) -> Pipe:
    """The items of anything that can be iterated again, a torch `IterDataPipe` or a `torchdata.nodes` node.

    A sequence or array resumes at once; anything else is read again up to the saved position.

    >>> list(sp.from_iterable("abc"))
    ['a', 'b', 'c']
    """
    if isinstance(items, Pipe):
        return items
    if isinstance(items, Sequence | np.ndarray | torch.Tensor):
        return Pipe(_Indexed(items), (), StreamInfo())
    if isinstance(items, set | frozenset):
        raise GraphError(
            "a set's order differs between interpreters. Pass sorted(items).", stage=_Indexed.name
        )
    if isinstance(items, Iterator) and not _is_node(items):
        raise GraphError(
            "an iterator can be read only once, and a pipe is read every epoch. Pass a list, or an object "
            "whose __iter__ starts afresh.",
            stage=_Indexed.name,
        )
    if isinstance(items, Iterable):
        return Pipe(_Iterated(items), (), StreamInfo())
    if hasattr(items, "__getitem__") and hasattr(items, "__len__"):
        return Pipe(_Iterated(_ByIndex(items)), (), StreamInfo())
    raise GraphError(f"{type(items).__name__} is not iterable.", stage=_Indexed.name)


def _is_node(items: object) -> bool:
    return hasattr(items, "reset") and hasattr(items, "get_state")


@dataclass
class _ByIndex:
    """A map-style dataset, which need not raise `IndexError` at its end."""

    dataset: Any

    def __iter__(self) -> Iterator[Any]:
        return (self.dataset[index] for index in range(len(self)))

    def __len__(self) -> int:
        return len(self.dataset)


@dataclass
class _Indexed(Stage):
    items: Any
    name = "from_iterable"

    def run(self, node: Node, context: Context, state: State) -> Stream:
        for index in range(state or 0, len(self.items)):
            yield (index, (None, index), Copied, self.items[index]), index + 1

    def length(self, node: Node, context: Context) -> int | None:
        return self.signature()["length"]  # type: ignore[no-any-return]

    def signature(self) -> dict[str, Any]:
        try:
            return {"length": len(self.items)}
        except (TypeError, NotImplementedError):
            return {"length": None}

    def contents(self) -> dict[str, Any]:
        return self._contents

    @cached_property
    def _contents(self) -> dict[str, Any]:
        """An unsorted listing or an unseeded shuffle gives a list of the same length in another order."""
        if not isinstance(self.items, list | tuple | range | str | np.ndarray | torch.Tensor):
            return {}  # getting an item may be costly
        spread_out = self.items[:: len(self.items) // _ITEMS_RECORDED + 1]
        return {"digest of the items": f"{sequence_digest(map(value_identity, spread_out)):016x}"}


class _Iterated(_Indexed):
    seeded = True
    iterates = True

    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__(items)
        self.can_run_twice = not _is_node(items) and not isinstance(items, IterDataPipe)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        return with_snapshots(replay(self._start, UserCode(node, context), state))

    def contents(self) -> dict[str, Any]:
        return {}  # they are checked as they are read again

    def _start(self) -> Iterable[Any]:
        if _is_node(self.items):
            self.items.reset()
        return self.items if get_worker_info() is None else _as_if_alone(self.items)


def _as_if_alone(items: Iterable[Any]) -> Iterator[Any]:
    """The copies of a pipe in torch's workers share out one stream, so a dataset must not split it first."""
    with _no_worker_info():
        iterator = iter(items)
    while True:
        with _no_worker_info():
            following = list(islice(iterator, 1))
        if not following:
            return
        yield following.pop()


@contextmanager
def _no_worker_info() -> Iterator[None]:
    info, torch_worker._worker_info = get_worker_info(), None  # torch has no public way to withdraw it
    try:
        yield
    finally:
        torch_worker._worker_info = info
