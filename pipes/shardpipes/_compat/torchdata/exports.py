"""The methods that turn a pipe into a torch datapipe or a `torchdata.nodes` node."""

from __future__ import annotations

import functools
from typing import Any

from torch.utils.data import IterDataPipe

from shardpipes._compat.torchdata.exported import exported
from shardpipes._exec.services.interface import ReadingServiceInterface
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.registry import builtin
from shardpipes._loader.dataloader import DataLoader2


@builtin
def to_datapipe(pipe: Pipe) -> IterDataPipe[Any]:
    """Return the pipe as a torch `IterDataPipe`, which splits itself, so add no `sharding_filter` to it.

    Loaders give it a new seed in each epoch.

    >>> list(sp.from_iterable("ab").to_datapipe().map(str.upper))
    ['A', 'B']
    """
    return exported(pipe)


@builtin
def to_node(pipe: Pipe, reading_service: ReadingServiceInterface | None = None, *, seed: int = 0) -> Any:
    """Return a `torchdata.nodes` node that reads the pipe with a `DataLoader2`, and has that loader's state.

    Resetting the node starts the next epoch.
    """
    return _node_class()(DataLoader2(pipe, reading_service=reading_service, seed=seed))


@functools.cache
def _node_class() -> Any:
    """Define the node's class on first use, so that programs without nodes do not wait for the import."""
    from torchdata.nodes import BaseNode

    class PipeNode(BaseNode):
        def __init__(self, loader: DataLoader2) -> None:
            super().__init__()
            self.loader = loader

        def reset(self, initial_state: dict[str, Any] | None = None) -> None:
            super().reset(initial_state)
            if initial_state is None:
                self.loader.set_epoch(self.loader.epoch)
            else:
                self.loader.load_state_dict(initial_state)
                self.loader.set_epoch(initial_state["epoch"])  # so that a finished pass stays finished
            self._items = iter(self.loader)

        def next(self) -> Any:
            return next(self._items)

        def get_state(self) -> dict[str, Any]:
            return self.loader.state_dict()

    return PipeNode
