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
_IN_CACHE = 1 << 15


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


def mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply `mix` to each number of an array, in place."""
    numbers *= np.uint64(_GAMMA)
    numbers ^= numbers >> np.uint64(30)
    numbers *= np.uint64(_FIRST)
    numbers ^= numbers >> np.uint64(27)
    numbers *= np.uint64(_SECOND)
    numbers ^= numbers >> np.uint64(31)
    return numbers


def draws(seed: int, start: int, count: int) -> NDArray[np.uint64]:
    """The numbers `mix(seed + position)` for `count` positions from `start` on."""
    return mixed(np.arange(count, dtype=np.uint64) + np.uint64(seed + start & MASK))


def permutation(count: int, seed: int) -> NDArray[np.intp]:
    """The numbers below `count`, in the order of their draws. `mix` never gives two of them one draw.

    Sorting is several times quicker than `argsort`, so each number takes the place of its draw's lowest bits.
    """
    low_bits = np.uint64((1 << count.bit_length()) - 1)
    keys = np.arange(count, dtype=np.uint64)
    for start in range(0, count, _IN_CACHE):
        part = keys[start : start + _IN_CACHE]
        part |= draws(seed, start, len(part)) & ~low_bits
    keys.sort()
    is_tied = np.zeros(count, bool)
    for start in range(0, count, _IN_CACHE):
        part = keys[start : start + _IN_CACHE + 1]
        ties = ((part[1:] ^ part[:-1]) <= low_bits).nonzero()[0] + start
        is_tied[ties] = is_tied[ties + 1] = True
    keys &= low_bits
    if len(tied := keys[is_tied]):  # the bits that were left out decide among these
        keys[is_tied] = tied[mixed(tied + np.uint64(seed & MASK)).argsort()]
    return keys.view(np.int64)


def permuted(items: Sequence[T], seed: int) -> list[T]:
    """The items in a uniformly drawn order."""
    return [items[index] for index in permutation(len(items), seed).tolist()]
