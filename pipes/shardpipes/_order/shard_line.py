"""Splitting shards among ranks, by laying them end to end and cutting that line into equal stretches."""

from __future__ import annotations

import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, islice

from shardpipes._io.urls import Shard
from shardpipes._model.garbage_collector import collector_paused
from shardpipes._model.item import Item, Stream
from shardpipes._model.shard_slice import ShardSlice, carried_slice
from shardpipes._model.shares import spread_share

_USUAL_WEIGHT = 16
"""The length on the line of a shard of ordinary size, when shards are not counted."""
_UNKNOWN_SLICE = ShardSlice(Shard(""))
"""This stands in for the slice of an item that carries none, such as a name from `from_iterable`."""


@collector_paused()
def make_shard_lines(shards: Stream, counted: bool) -> list[ShardLine]:
    """Lay the shards out as lines. Shards that do not come from a mixture make a single line.

    A mixture gets a line for each lap of each source, so that every rank has its share of each.
    """
    groups: defaultdict[tuple[str, int], list[Item]] = defaultdict(list)
    for item, _ in shards:
        shard_slice = carried_slice(item) or _UNKNOWN_SLICE
        groups[shard_slice.source or "", shard_slice.lap].append(item)
    return [ShardLine(items, counted or bool(source)) for (source, _), items in sorted(groups.items())]


def share_of_laps(
    items_of_lap: Callable[[int], list[Item]], laps: int, counted: bool, rank: int, world_size: int
) -> Iterator[Item]:
    """Give a rank's share of the line that several laps of the same shards make.

    Only the laps that the rank needs are listed.
    """
    first = ShardLine(items_of_lap(0), counted)
    scale, start, stop = first.stretch(rank, world_size, laps)
    lap_length = max(first.total * scale, 1)
    for lap in range(start // lap_length, -(-stop // lap_length)):
        yield from ShardLine(items_of_lap(lap), counted).cut(rank, world_size, laps, lap)
    if first.empty_shards:
        empty = (item for lap in range(laps) for item in ShardLine(items_of_lap(lap), counted).empty_shards)
        yield from islice(empty, rank, None, world_size)


class ShardLine:
    """Shards laid end to end. Each is as long as its number of samples or, without counts, as its weight."""

    def __init__(self, items: list[Item], counted: bool) -> None:
        self._items = items
        self._slices = [carried_slice(item) or _UNKNOWN_SLICE for item in items]
        counts = [count for shard_slice in self._slices if (count := shard_slice.whole_length) is not None]
        self._counted = counted and len(counts) == len(items)
        lengths = counts if self._counted else _weights(self._slices)
        self._starts = [0, *accumulate(lengths)]
        self.empty_shards = [item for item, length in zip(items, lengths, strict=True) if not length]
        self.total = self._starts[-1]

    def share(self, rank: int, world_size: int) -> Iterator[Item]:
        """Give the rank's shards and parts of shards, followed by its share of the empty shards."""
        if world_size == 1:
            yield from self._items
            return
        yield from self.cut(rank, world_size)
        yield from self.empty_shards[rank::world_size]  # some rank must check that they really are empty

    def stretch(self, rank: int, world_size: int, laps: int) -> tuple[int, int, int]:
        """Return `(scale, start, stop)`, which place the rank's stretch on `laps` copies of this line.

        Multiply the lengths of shards by `scale` to compare them with `start` and `stop`.
        """
        whole = self.total * laps
        if not self._counted:
            return world_size, rank * whole, (rank + 1) * whole
        least, extra = divmod(whole, world_size)
        start = rank * least + min(rank, extra)
        return 1, start, start + least + (rank < extra)

    def cut(self, rank: int, world_size: int, laps: int = 1, lap: int = 0) -> Iterator[Item]:
        """Give the rank's shards and parts of shards, where this line is one of `laps` equal laps."""
        scale, start, stop = self.stretch(rank, world_size, laps)
        offset = lap * self.total
        start, stop = max(start, offset * scale), min(stop, (offset + self.total) * scale)
        index = bisect_right(self._starts, start // scale - offset) - 1
        while start < stop:
            first, end = ((offset + place) * scale for place in self._starts[index : index + 2])
            uid, _, form, data = item = self._items[index]
            if start <= first < end <= stop:
                yield item
            elif first < end:
                if self._counted:
                    part = self._slices[index].stretch(start - first, min(stop, end) - first)
                else:
                    part = spread_share(first, end - first, rank, self.total * laps)
                shard_slice = self._slices[index]._replace(share=part)
                yield uid, (shard_slice.shard.url, None, shard_slice), form, data
            start, index = end, index + 1


def _weights(slices: list[ShardSlice]) -> list[int]:
    """Estimate the relative numbers of samples in the shards from their sizes in bytes.

    Shards within a factor of two of the median get the same weight. So small a difference says more about the
    sizes of the samples than about their number.
    """
    sizes = [
        shard.size if section is None else (shard.size or 0) * (shard.samples or 0) / section.total
        for shard, *_, section in slices
    ]
    median = statistics.median([size or 0 for size in sizes] or [0])
    weights = [
        _USUAL_WEIGHT
        if size is None or not median or median / 2 <= size <= 2 * median
        else _USUAL_WEIGHT * size / median
        for size in sizes
    ]
    return [max(1, round(weight * _part_left(one))) for weight, one in zip(weights, slices, strict=True)]


def _part_left(shard_slice: ShardSlice) -> float:
    """Estimate how much of a shard is left to read. If its length is not known, assume twice what is."""
    if (given := shard_slice.given) is None:
        return 1
    return 1 - float(given.flags(given.count or 16 * len(given.samples) or 256).mean())
