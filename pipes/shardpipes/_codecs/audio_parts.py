"""What the two sound decoders share: the stretches of sound that they give, and how much they may give."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipes._codecs.arrays import LARGEST_UNPACKED, too_large


class AudioPart(NamedTuple):
    """A stretch of sound with one rate and one number of channels."""

    samples: NDArray[np.float32]
    """Time × channels."""
    rate: int


class Allowance(NamedTuple):
    """How much more sound may be decoded."""

    seconds: float | None
    """What is left of `max_seconds`."""
    target_rate: int | None
    memory: float = LARGEST_UNPACKED
    is_used_up: bool = False

    def samples(self, rate: int) -> int:
        return sys.maxsize if self.seconds is None else max(round(self.seconds * rate), 0)

    def check_size(self, samples: int, channels: int, rate: int) -> None:
        if self._size(samples * channels, rate) > self.memory:
            raise too_large()

    def is_filled_by(self, part: AudioPart) -> bool:
        return len(part.samples) >= self.samples(part.rate)

    def after(self, parts: Iterable[AudioPart]) -> Allowance:
        left = self
        for part in parts:
            samples, rate = part
            left = Allowance(
                None if left.seconds is None else left.seconds - len(samples) / rate,
                left.target_rate,
                left.memory - left._size(samples.size, rate),
                left.is_filled_by(part),
            )
        return left

    def _size(self, values: int, rate: int) -> float:
        return 4 * values * max(1, (self.target_rate or rate) / rate)
