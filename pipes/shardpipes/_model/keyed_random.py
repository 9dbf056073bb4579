"""Random numbers as pure functions of a seed and a position, so that no generator has to be saved.

The order of samples is part of the stored format. So it rests on these few lines (BLAKE2 and SplitMix64), and
on no library's generator, whose streams may change between versions.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

MASK = 2**64 - 1
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def digest(*parts: object) -> int:
    """A 64-bit hash of JSON-safe values, which is the same in every interpreter."""
    text = json.dumps(parts, sort_keys=True).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def mix(number: int) -> int:
    """Scatter an integer over 64 bits."""
    number = number * _GAMMA & MASK
    number = (number ^ number >> 30) * _FIRST & MASK
    number = (number ^ number >> 27) * _SECOND & MASK
    return number ^ number >> 31


def draws(seed: int, start: int, count: int) -> NDArray[np.uint64]:
    """The numbers `mix(seed + position)` for `count` positions from `start` on."""
    numbers: NDArray[np.uint64] = np.arange(count, dtype=np.uint64) + np.uint64(seed + start & MASK)
    numbers *= np.uint64(_GAMMA)
    numbers ^= numbers >> np.uint64(30)
    numbers *= np.uint64(_FIRST)
    numbers ^= numbers >> np.uint64(27)
    numbers *= np.uint64(_SECOND)
    numbers ^= numbers >> np.uint64(31)
    return numbers


def permutation(count: int, seed: int) -> NDArray[np.intp]:
    """The numbers below `count` in a uniformly drawn order."""
    # `mix` never gives two positions one number, so the sort need not be stable.
    return np.argsort(draws(seed, 0, count))


def permuted(items: Sequence[T], seed: int) -> list[T]:
    """The items in a uniformly drawn order."""
    return [items[index] for index in permutation(len(items), seed).tolist()]
