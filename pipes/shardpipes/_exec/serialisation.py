"""Serialises a value for another process as a pickle, with its large buffers kept apart to save copies."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Iterable
from typing import Any

import cloudpickle
import torch

from shardpipes._errors import WorkerError, summary
from shardpipes._model.batch_memory import LARGE


def dump(value: Any) -> tuple[bytes, list[memoryview]]:
    """Return the value's pickle, and the large buffers that were left out of it."""
    try:
        return _dump(value, _Pickler)
    except Exception:
        try:  # cloudpickle is slower, but it takes lambdas and local classes
            return _dump(value, _CloudPickler)
        except Exception as error:
            raise WorkerError(f"a value cannot be sent to another process: {summary(error)}") from error


def rebuild(data: bytes | memoryview, buffers: Iterable[Any]) -> Any:
    """Reverse `dump`. Large arrays and tensors in the result are views of `buffers`."""
    try:
        return pickle.loads(data, buffers=buffers)
    except Exception as error:
        raise WorkerError(f"a value from another process cannot be rebuilt: {summary(error)}") from error


def dump_graph(graph: Any, destination: str, more_advice: str = "") -> bytes:
    """Pickle an object that holds the user's functions. The other arguments are for the error message."""
    try:
        return cloudpickle.dumps(graph)  # type: ignore[no-any-return]
    except Exception as error:
        advice = f"Make that object inside the function that uses it{more_advice}."
        raise WorkerError(f"the graph cannot be sent to {destination}: {summary(error)}. {advice}") from error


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
    """The standard pickler, except that it sends tensors as `_reduce_tensor` does."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # A table is looked up in C. `reducer_override` would be called for every class and function.
        self.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
        super().__init__(*arguments, **options)


class _CloudPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's pickler, except that it sends tensors as `_reduce_tensor` does."""

    def reducer_override(self, obj: Any) -> Any:
        return _reduce_tensor(obj) if type(obj) is torch.Tensor else super().reducer_override(obj)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Send a plain tensor as its own bytes, in their order in memory. torch would copy its whole storage."""
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.__dict__
    if special or not tensor.is_cpu or tensor.layout is not torch.strided or not tensor.numel():
        return tensor.__reduce_ex__(5)
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        tensor = tensor.clone()  # a clone keeps a dense layout such as channels_last
    flat = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    buffer = pickle.PickleBuffer(flat.numpy().data)
    return _rebuild_tensor, (buffer, tensor.dtype, tuple(tensor.shape), tensor.stride())


def _rebuild_tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return torch.frombuffer(buffer, dtype=dtype).as_strided(shape, strides)
