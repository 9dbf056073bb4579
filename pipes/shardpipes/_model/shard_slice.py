"""Which samples of a shard to read. A shard's item carries this in its origin, which a `map` leaves alone."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import chain, count, repeat
from operator import and_
from typing import NamedTuple

import numpy as np

from shardpipes._errors import GraphError
from shardpipes._io.urls import Shard
from shardpipes._model.digests import value_identity
from shardpipes._model.item import Item, load
from shardpipes._model.keyed_random import digest, mix
from shardpipes._model.ledger import Flags, Given, Pick, picked
from shardpipes._model.shares import Share


class Section(NamedTuple):
    """Where a stretch of a large file lies. It is read as if it were a shard with only its own samples."""

    start: int
    total: int
    """The number of samples in the whole file."""


class ShardSlice(NamedTuple):
    shard: Shard
    share: Share | None = None
    """The share of the picked samples that belongs to this rank, if ranks divide the shard."""
    source: str | None = None
    """The name of the shard's entry in a mixture."""
    lap: int = 0
    pick: Pick | None = None
    """The samples to read, if a mixture wants only some."""
    given: Given | None = None
    """The samples to leave out of those that remain, since they were given before the run was changed."""
    section: Section | None = None

    @property
    def is_whole(self) -> bool:
        return self.share is None and self.pick is None and self.given is None

    @property
    def whole_length(self) -> int | None:
        """The number of samples that all ranks together read of it, if that is known."""
        samples, pick, given = self.shard.samples, self.pick, self.given
        if given is None or samples is None:
            return samples if pick is None else pick[1]
        # The two usual cases need no array, which matters in a list of many shards.
        if not (pick or given.pick or given.shares):
            return max(samples - int.from_bytes(given.samples).bit_count(), 0)
        if pick and given.pick and not (given.samples or given.shares):
            return max(pick[1] - given.pick[1], 0)
        return int(self._replace(share=None).flags(samples).sum())

    @property
    def length(self) -> int | None:
        whole = self.whole_length
        if whole is None or self.share is None:
            return whole
        return (
            self.share.length(whole) if self.given is None else int(self.flags(self.shard.samples or 0).sum())
        )

    def flags(self, samples: int) -> Flags:
        """For each of the shard's first `samples` samples, whether to read it."""
        listed = self._samples_picked_from or samples
        flags = np.ones(listed, bool) if self.pick is None else picked(self.pick, listed)
        if self.share is not None:
            flags[flags.nonzero()] = self.share.flags(int(flags.sum()))
        return (flags if self.given is None else flags & ~self.given.flags(listed))[:samples]

    @property
    def _samples_picked_from(self) -> int | None:
        """The count for which any pick was drawn, which holds even if damage ends the shard sooner."""
        if self.pick is not None:
            return self.shard.samples
        return self.given.count if self.given is not None and self.given.pick is not None else None

    def choices(self) -> Iterator[bool] | None:
        """For each of the shard's samples, whether to read it. The result is `None` if all are read."""
        if (listed := self._samples_picked_from) is not None:
            return chain(self.flags(listed).tolist(), repeat(False))
        choices = None if self.share is None else map(self.share.has, count())
        if self.given is None:
            return choices
        known, shares = 8 * len(self.given.samples), self.given.shares
        later = (not any(share.has(number) for share in shares) for number in count(known))
        remaining = chain((~self.given.flags(known)).tolist(), later if shares else repeat(True))
        return remaining if choices is None else map(and_, choices, remaining)

    def stretch(self, start: int, stop: int) -> Share:
        """The share that has these places among the `whole_length` samples of a counted shard."""
        total = self._replace(given=None).whole_length or 0
        if self.given is None:
            return Share(start, stop, total)
        samples = self.shard.samples or 0
        remaining = self.flags(samples)[self._replace(given=None).flags(samples)].nonzero()[0]
        bounds = [0, *remaining[1:].tolist(), total]
        return Share(bounds[start], bounds[min(stop, len(remaining))], total)


def carried_slice(item: Item) -> ShardSlice | None:
    origin = item[1]
    return origin[2] if type(origin) is tuple and isinstance(origin[-1], ShardSlice) else None


def shard_identity(item: Item) -> int:
    """A number that stands for a shard's item, and for the part of the shard that is to be read."""
    carried = carried_slice(item)
    if carried is not None and carried.section is not None:
        return digest(item[0], carried.share, carried.section, carried.shard.samples)
    if carried is not None and carried.share is None and carried.pick is None:
        return mix(item[0])
    # The names of shards that were not listed are no part of the graph's fingerprint.
    is_listed = carried is not None and bool(carried.shard.url)
    name = 0 if is_listed else value_identity(load(item), with_folder=False)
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
    return ShardSlice(Shard(os.fspath(url)), carried and carried.share, given=carried and carried.given)
