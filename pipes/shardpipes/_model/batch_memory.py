"""Where batches are allocated. A worker points this at shared memory, so a batch is written once."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

LARGE = 32 * 1024
"""From this many bytes on, sharing a buffer is cheaper than sending it."""

allocator: ContextVar[Callable[[int], NDArray[np.uint8]] | None] = ContextVar("allocator", default=None)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised tensor, which in a worker lies in shared memory if it is large."""
    size = math.prod(shape) * dtype.itemsize
    allocate = allocator.get()
    if allocate is None or size < LARGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(allocate(size), dtype=dtype).view(shape)


def empty_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The same as a NumPy array, whose type must be one that torch has too."""
    return empty(shape, torch.from_numpy(np.empty(0, dtype)).dtype).numpy()
