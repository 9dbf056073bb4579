"""Moving the tensors of a batch to a device."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from shardpipes._errors import GraphError


class Placement:
    def __init__(self, device: torch.device | str | int | None, pin_memory: bool) -> None:
        try:
            self.device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise GraphError(f"{device!r} is not a device: {error}") from None
        self.pin = pin_memory and torch.accelerator.is_available()
        if pin_memory and not self.pin:
            warnings.warn("pin_memory=True has no effect: there is no accelerator.", stacklevel=3)

    def __call__(self, batch: Any) -> Any:
        return self._place(batch) if self.pin or self.device is not None else batch

    def _place(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if self.pin and value.is_cpu:
                value = value.pin_memory()
            # Only from pinned memory: shared memory may be reused as soon as the source tensor is gone.
            return value if self.device is None else value.to(self.device, non_blocking=self.pin)
        if isinstance(value, Mapping):
            placed = {name: self._place(part) for name, part in value.items()}
            if not isinstance(value, MutableMapping):
                return placed
            value = copy.copy(value)
            value.update(placed)
        elif isinstance(value, list):
            return [self._place(part) for part in value]
        elif isinstance(value, tuple):
            return getattr(value, "_make", tuple)([self._place(part) for part in value])
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(value, field.name, self._place(getattr(value, field.name)))
        return value
