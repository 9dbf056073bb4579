"""Which samples of a shard to read. A shard's item carries this in its origin, where a `map` leaves it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from shardpipes._core.item import Item, load
from shardpipes._errors import GraphError
from shardpipes._storage.urls import Shard


class Part(NamedTuple):
    """The samples whose number, times `stride` and modulo `units`, is from `least` up to `most`.

    The parts of all ranks cover every number, so even a wrong count loses no sample.
    """

    least: int
    most: int
    units: int
    stride: int = 1


class Piece(NamedTuple):
    shard: Shard
    part: Part | None = None

    @property
    def whole_length(self) -> int | None:
        return self.shard.samples

    @property
    def length(self) -> int | None:
        whole, part = self.whole_length, self.part
        if whole is None or part is None:
            return whole
        if (part.units, part.stride) == (whole, 1):
            return part.most - part.least
        places = np.arange(whole) * part.stride % part.units
        return int(np.count_nonzero((part.least <= places) & (places < part.most)))

    def choices(self) -> Iterator[bool] | None:
        """For each of the shard's samples, whether to read it. `None` for all."""
        if self.part is None:
            return None
        least, most, units, stride = self.part
        return (least <= number * stride % units < most for number in count())


def carried(item: Item) -> Piece | None:
    origin = item[1]
    return origin[2] if type(origin) is tuple and isinstance(origin[-1], Piece) else None


def piece_of(item: Item, stage: str) -> Piece:
    """What was listed, unless a stage has changed the name or it comes from elsewhere."""
    url, piece = load(item), carried(item)
    if not isinstance(url, str | os.PathLike):
        raise GraphError(f"it works on shard names, but gets {type(url).__name__}.", stage=stage)
    if piece is not None and piece.shard.url == url:
        return piece
    return (piece or Piece(Shard("")))._replace(shard=Shard(os.fspath(url)))
