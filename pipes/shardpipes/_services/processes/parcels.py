"""Values between processes: a small pickle, with its large buffers in the arena."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes._core.item import Deferred, Origin
from shardpipes._core.memory import LARGE
from shardpipes._errors import WorkerError, summary
from shardpipes._services.processes.arena import Arena, Block

Packed: TypeAlias = tuple[bytes | None, tuple[Block, ...]]
"""A pickle and its buffers. A pickle that is large itself is `None` here, and is the last block."""


def pack(value: Any, arena: Arena) -> Packed:
    try:
        data, buffers = _dump(value, _Pickler)
    except Exception:
        try:  # slower, but it takes lambdas and local classes
            data, buffers = _dump(value, _CloudPickler)
        except Exception as error:
            raise WorkerError(f"a value cannot be sent to another process: {summary(error)}") from error
    if len(data) >= LARGE:
        return None, tuple([arena.export(buffer) for buffer in (*buffers, memoryview(data))])
    return data, tuple([arena.export(buffer) for buffer in buffers])


def unpack(data: bytes | None, buffers: list[NDArray[np.uint8]]) -> Any:
    """Arrays and tensors in the result are views of `buffers`."""
    views = [buffer.data for buffer in buffers]
    try:
        return pickle.loads(views.pop() if data is None else data, buffers=views)
    except Exception as error:
        raise WorkerError(f"a value from another process cannot be rebuilt: {summary(error)}") from error


def size_of(packed: Packed) -> int:
    return len(packed[0] or b"") + sum([size for _, size in packed[1]])


class Parcel:
    """The planner's hold on a packed value: when it goes, the blocks go back to whoever made them."""

    __slots__ = ("_release", "packed")

    def __init__(self, packed: Packed, release: Callable[[list[int]], None]) -> None:
        self.packed = packed
        self._release = release

    def __del__(self) -> None:
        if self.packed[1]:
            self._release([offset for offset, _ in self.packed[1]])

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self.packed,)


class Parcelled(Deferred):
    """The form of an item that a worker has made. Its data is a `Parcel`, or in a task its `Packed`."""

    arena: ClassVar[Arena]
    """Set in the planner and in each worker, which serve one loader alone."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        stream, blocks = data.packed if isinstance(data, Parcel) else data
        # Copies, since a user's function may change its input or keep it.
        return unpack(stream, [Parcelled.arena.view(block).copy() for block in blocks])


def _dump(value: Any, pickler: type[pickle.Pickler]) -> tuple[bytes, list[memoryview]]:
    buffers = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= LARGE:
            buffers.append(raw)
        return len(raw) < LARGE

    stream = io.BytesIO()
    pickler(stream, 5, buffer_callback=in_band).dump(value)
    return stream.getvalue(), buffers


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return _reduce_tensor(obj) if type(obj) is torch.Tensor else NotImplemented


class _CloudPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        return _reduce_tensor(obj) if type(obj) is torch.Tensor else super().reducer_override(obj)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Send a plain tensor as its own bytes, in their order in memory. torch would copy its whole storage."""
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.__dict__
    if special or not tensor.is_cpu or tensor.layout is not torch.strided or not tensor.numel():
        return NotImplemented
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        tensor = tensor.clone()  # which keeps a dense layout such as channels_last
    flat = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return _rebuild_tensor, (
        pickle.PickleBuffer(flat.numpy().data),
        tensor.dtype,
        tuple(tensor.shape),
        tensor.stride(),
    )


def _rebuild_tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return torch.frombuffer(buffer, dtype=dtype).as_strided(shape, strides)
