"""Passes a value between processes as a small pickle, with its large buffers in the arena."""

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
"""A pickle and the blocks of its buffers. A large pickle is `None` here, and is in the last block."""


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
    """The planner's handle on a serialised value, which keeps the value's blocks from being reused.

    When the handle is deleted, the blocks go back to the process that made them. It is pickled as a plain
    `SerialisedValue`.
    """

    __slots__ = ("_release", "packed")

    def __init__(self, packed: SerialisedValue, release: Callable[[list[int]], None]) -> None:
        self.packed = packed
        self._release = release

    @classmethod
    def create(cls, value: Any, arena: Arena) -> SharedValue:
        """Serialise a value of the planner's own."""
        return cls(pack(value, arena), arena.release)

    def __del__(self) -> None:
        if self.packed[1]:
            self._release([offset for offset, _ in self.packed[1]])

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self.packed,)


class InSharedMemory(Deferred):
    """The form of an item that a worker has made. Its data is a `SharedValue` or a `SerialisedValue`."""

    arena: ClassVar[Arena]
    """The planner and each worker set this for their process, which serves only one loader."""
    copies = True
    """Whether `load` copies the buffers, since a user's function may change its input or keep it.

    A worker turns this off for a program that only reads its input.
    """

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        return InSharedMemory._unpack(data, copy=InSharedMemory.copies)

    @classmethod
    def borrow(cls, origin: Origin, data: Any) -> Any:
        return cls._unpack(data, copy=False)

    @classmethod
    def _unpack(cls, data: Any, *, copy: bool) -> Any:
        pickled, blocks = data.packed if isinstance(data, SharedValue) else data
        views = [cls.arena.view(block) for block in blocks]
        return unpack(pickled, [view.copy() for view in views] if copy else views)
