"""Which samples of a shard to read. A shard's item carries this in its origin, which a `map` leaves alone."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from shardpipes._errors import GraphError
from shardpipes._io.urls import Shard
from shardpipes._model.digests import value_identity
from shardpipes._model.item import Item, load
from shardpipes._model.keyed_random import digest, mix, permuted
from shardpipes._model.shares import Share


class ShardSlice(NamedTuple):
    shard: Shard
    share: Share | None = None
    """The share of the picked samples that belongs to this rank, if ranks divide the shard."""
    source: str | None = None
    """The name of the shard's entry in a mixture."""
    lap: int = 0
    pick: tuple[int, int] | None = None
    """If only some samples are wanted: the seed with which to draw them, and how many."""

    @property
    def whole_length(self) -> int | None:
        """The number of samples that all ranks together read of it, if that is known."""
        return self.shard.samples if self.pick is None else self.pick[1]

    @property
    def length(self) -> int | None:
        whole = self.whole_length
        return whole if whole is None or self.share is None else self.share.length(whole)

    def choices(self) -> Iterator[bool] | None:
        """For each of the shard's samples, whether to read it. The result is `None` if all are read."""
        ours = None if self.share is None else map(self.share.has, count())
        if self.pick is None:
            return ours
        picked = set(permuted(range(self.shard.samples or 0), self.pick[0])[: self.pick[1]])
        return (number in picked and (ours is None or next(ours)) for number in count())


def carried_slice(item: Item) -> ShardSlice | None:
    origin = item[1]
    return origin[2] if type(origin) is tuple and isinstance(origin[-1], ShardSlice) else None


def shard_identity(item: Item) -> int:
    """A number that stands for a shard's item, and for the part of the shard that is to be read."""
    carried = carried_slice(item)
    if carried is not None and carried.share is None and carried.pick is None:
        return mix(item[0])
    # The names of shards that were not listed are no part of the graph's fingerprint.
    is_listed = carried is not None and bool(carried.shard.url)
    name = 0 if is_listed else value_identity(load(item))
    return digest(item[0], carried and (carried.share, carried.pick), name)


def slice_to_read(item: Item, stage: str) -> ShardSlice:
    """The slice that an item carries, or a new one if a stage has changed the name or it was never listed."""
    url, carried = load(item), carried_slice(item)
    if carried is not None and url is carried.shard.url:
        return carried
    if not isinstance(url, str | os.PathLike):
        raise GraphError(f"it works on shard names, but gets {type(url).__name__}.", stage=stage)
    if carried is not None and carried.shard.url == url:
        return carried
    if carried is not None and carried.source is not None:
        raise GraphError("a mixture's shards are counted, so no stage may change their names.", stage=stage)
    return ShardSlice(Shard(os.fspath(url)), carried and carried.share)
