"""Moving the tensors of a batch to a device."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from shardpipes._graph import checks
from shardpipes._loader.devices.containers import map_tensors


class Placement:
    """A function that pins a batch's tensors and moves them to a device, as far as either is asked for."""

    def __init__(self, device: torch.device | str | int | None, pin_memory: bool) -> None:
        self.device = None if device is None else checks.device("DataLoader2", device)
        self.pin = pin_memory and torch.accelerator.is_available()
        if pin_memory and not self.pin:
            warnings.warn("pin_memory=True has no effect: there is no accelerator.", stacklevel=3)

    def __call__(self, batch: Any) -> Any:
        if self.pin:
            batch = map_tensors(batch, _pinned, "pin_memory")
        if self.device is not None:
            batch = map_tensors(batch, self._moved, "to", self._call_to)
        return batch

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        # A copy that does not block is safe only from pinned memory, because shared memory may be reused as
        # soon as the source tensor is gone.
        return tensor.to(self.device, non_blocking=self.pin and tensor.is_pinned())

    def _call_to(self, to: Callable[..., Any]) -> Any:
        """Call an object's own `to` method, which may not accept `non_blocking`."""
        if self.pin and self.device != torch.device("cpu") and _takes_non_blocking(to):
            return to(self.device, non_blocking=True)
        return to(self.device)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor


def _takes_non_blocking(to: Callable[..., Any]) -> bool:
    try:
        inspect.signature(to).bind("device", non_blocking=True)
    except (TypeError, ValueError):
        return False
    return True
