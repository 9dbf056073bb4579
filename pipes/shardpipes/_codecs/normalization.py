"""Turning uint8 images into standardised floats."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch


class Normalization(NamedTuple):
    """The mean and the standard deviation of red, green and blue, on a scale from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def apply(self, images: torch.Tensor) -> torch.Tensor:
        """Return a float32 copy of one uint8 image, 3×H×W, or of a batch of them."""
        mean, std = _as_tensors(self, images.device)
        return images.float().div_(255).sub_(mean).div_(std)


IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@functools.lru_cache(maxsize=32)
def _as_tensors(normalization: Normalization, device: torch.device) -> tuple[torch.Tensor, ...]:
    return torch.tensor(normalization, dtype=torch.float32, device=device).view(2, 3, 1, 1).unbind()
