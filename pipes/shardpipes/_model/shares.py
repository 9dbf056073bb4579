"""Sharing the items of one stream between ranks, without knowing how many there are."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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

    def flags(self, count: int) -> NDArray[np.bool_]:
        """For each of the first `count` items, whether it belongs to this share."""
        return self.has_each(np.arange(count))

    def has_each(self, numbers: NDArray[np.intp]) -> NDArray[np.bool_]:
        places = numbers * self.stride % self.units
        return (self.least <= places) & (places < self.most)

    def length(self, whole: int) -> int:
        """How many of the first `whole` items belong to this share."""
        rounds, rest = divmod(whole, self.units)
        return rounds * (self.most - self.least) + (int(self.flags(rest).sum()) if rest else 0)

    def number(self, place: int | NDArray[np.intp]) -> NDArray[np.intp]:
        """The number in the whole stream of the item at this place in the share, or those of several."""
        in_one_round = self.flags(self.units).nonzero()[0]
        rounds, rest = np.divmod(place, len(in_one_round))
        return np.asarray(rounds * self.units + in_one_round[rest])


def spread_share(first: int, units: int, rank: int, each: int) -> Share:
    """A rank's share of the `units` that start at `first`, on a line of which every rank has `each`.

    A stride near the golden section spreads each rank's items evenly, however many there turn out to be.
    """
    unit = math.gcd(first, units, each)
    least, most = max(rank * each - first, 0), min((rank + 1) * each - first, units)
    units //= unit
    stride = next(n for n in range(round(units * _GOLDEN), units + 1) if math.gcd(n, units) == 1)
    return Share(least // unit, most // unit, units, stride)
