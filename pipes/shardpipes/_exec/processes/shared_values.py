"""Values between processes: a small pickle, with its large buffers in the arena."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._exec.processes.arena import Arena, Block
from shardpipes._exec.serialisation import dump, rebuild
from shardpipes._model.batch_memory import LARGE
from shardpipes._model.item import Deferred, Origin

SerialisedValue: TypeAlias = tuple[bytes | None, tuple[Block, ...]]
"""A pickle and its buffers. A pickle that is large itself is `None` here, and is the last block."""


def pack(value: Any, arena: Arena) -> SerialisedValue:
    data, buffers = dump(value)
    if len(data) >= LARGE:
        return None, tuple([arena.export(buffer) for buffer in (*buffers, memoryview(data))])
    return data, tuple([arena.export(buffer) for buffer in buffers])


def unpack(data: bytes | None, buffers: list[NDArray[np.uint8]]) -> Any:
    views = [buffer.data for buffer in buffers]
    return rebuild(views.pop() if data is None else data, views)


def size_of(packed: SerialisedValue) -> int:
    return len(packed[0] or b"") + sum([size for _, size in packed[1]])


class SharedValue:
    """The planner's hold on a packed value: when it goes, the blocks go back to whoever made them."""

    __slots__ = ("_release", "packed")

    def __init__(self, packed: SerialisedValue, release: Callable[[list[int]], None]) -> None:
        self.packed = packed
        self._release = release

    @classmethod
    def create(cls, value: Any, arena: Arena) -> SharedValue:
        return cls(pack(value, arena), arena.release)

    def __del__(self) -> None:
        if self.packed[1]:
            self._release([offset for offset, _ in self.packed[1]])

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self.packed,)


class InSharedMemory(Deferred):
    """The form of an item that a worker has made. Its data is a `SharedValue`, or that serialised."""

    arena: ClassVar[Arena]
    """Set in the planner and in each worker, which serve one loader alone."""
    copies = True
    """A user's function may change its input or keep it. A worker that is to run none turns this off."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        pickled, blocks = data.packed if isinstance(data, SharedValue) else data
        views = [InSharedMemory.arena.view(block) for block in blocks]
        return unpack(pickled, [view.copy() for view in views] if InSharedMemory.copies else views)
