"""Sharing the items of one stream between ranks, without knowing how many there are."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

_GOLDEN = (math.sqrt(5) - 1) / 2


class Share(NamedTuple):
    """One rank's items: those whose number, times `stride` and modulo `units`, is from `least` up to `most`.

    The shares of all ranks cover every number, so even a wrong count loses no item.
    """

    least: int
    most: int
    units: int
    stride: int = 1

    def has(self, number: int) -> bool:
        return self.least <= number * self.stride % self.units < self.most

    def length(self, whole: int) -> int:
        """How many of the first `whole` items belong to this share."""
        rounds, rest = divmod(whole, self.units)
        if not rest:
            return rounds * (self.most - self.least)
        places = np.arange(rest) * self.stride % self.units
        return rounds * (self.most - self.least) + int(((self.least <= places) & (places < self.most)).sum())


def spread_share(first: int, units: int, rank: int, each: int) -> Share:
    """A rank's share of the `units` that start at `first`, on a line of which every rank has `each`.

    A stride near the golden section spreads each rank's items evenly, however many there turn out to be.
    """
    unit = math.gcd(first, units, each)
    least, most = max(rank * each - first, 0), min((rank + 1) * each - first, units)
    units //= unit
    stride = next(n for n in range(round(units * _GOLDEN), units + 1) if math.gcd(n, units) == 1)
    return Share(least // unit, most // unit, units, stride)
