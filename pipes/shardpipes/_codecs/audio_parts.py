"""What the two sound decoders share: the parts that they return, and the limit on how much they decode."""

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
    """The shape is time × channels."""
    rate: int


class Allowance(NamedTuple):
    """How much more sound may be decoded."""

    seconds: float | None
    """What is left of `max_seconds`, or `None` if there is no limit."""
    target_rate: int | None
    memory: float = LARGEST_UNPACKED
    """The number of bytes that the rest of the sound may take."""
    is_used_up: bool = False

    def samples(self, rate: int) -> int:
        """Return how many more samples may be decoded at this rate."""
        return sys.maxsize if self.seconds is None else max(round(self.seconds * rate), 0)

    def check_size(self, samples: int, channels: int, rate: int) -> None:
        """Raise if this much sound would take more memory than is left."""
        if self._size(samples * channels, rate) > self.memory:
            raise too_large()

    def is_filled_by(self, part: AudioPart) -> bool:
        return len(part.samples) >= self.samples(part.rate)

    def after(self, parts: Iterable[AudioPart]) -> Allowance:
        """Return the allowance that is left once these parts have been decoded."""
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
        """Return the bytes that these float32 values take before or after resampling, whichever is more."""
        return 4 * values * max(1, (self.target_rate or rate) / rate)
