"""The split over ranks."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from shardpipes._core.context import Context
from shardpipes._core.item import Item, State, Stream
from shardpipes._core.pipe import Pipe
from shardpipes._core.plan import Node
from shardpipes._core.registry import builtin
from shardpipes._core.stage import Kind, Stage
from shardpipes._errors import GraphError
from shardpipes._stages.pieces import Part, Piece, carried
from shardpipes._storage.urls import Shard

_USUAL_WEIGHT = 16
_GOLDEN = (math.sqrt(5) - 1) / 2


@builtin
def sharding_filter(pipe: Pipe) -> Pipe:
    """This rank's part of the stream. Workers need no split: they share one stream.

    Before `load_tar` each rank gets an equal stretch of the shards, and ranks that share a shard take
    different samples of it. Anywhere else, items are dealt in turn.
    """
    flow = pipe._flow
    if flow.split:
        raise GraphError(
            "the stream is already split, and a second split would drop data. Keep one.", stage=_Split.name
        )
    listed = flow.kind is Kind.SHARDS or (flow.kind is Kind.UNKNOWN and pipe._length(Context()) is not None)
    return pipe._then(_Split(listed and not flow.endless), split=True)


@dataclass(eq=False)
class _Split(Stage):
    input_ends: bool
    name = "sharding_filter"

    def run(self, node: Node, context: Context, state: State) -> Stream:
        deal = self._stretch if context.may_cut and self.input_ends else self._turns
        return deal(node, context, state)

    def length(self, node: Node, context: Context) -> int | None:
        key = self, _unsplit(context), "length"
        if key not in context.run.memo:
            context.run.memo[key] = node.input.length(_unsplit(context))
        whole = context.run.memo[key]
        return None if whole is None else len(range(context.rank, whole, context.world_size))

    def _turns(self, node: Node, context: Context, state: State) -> Stream:
        seen, before = state or (0, None)
        for position, (item, after) in enumerate(node.input.run(_unsplit(context), before), seen):
            if position % context.world_size == context.rank:
                yield item, (position + 1, after)

    def _stretch(self, node: Node, context: Context, state: State) -> Stream:
        # One entry a lap, for as long as the lengths of all ranks are being worked out.
        key, memo = (self, _unsplit(context)), context.run.memo if context.proven else {}
        if key not in memo:
            memo[key] = _Line([item for item, _ in node.input.run(_unsplit(context))], context.counted)
        share = list(memo[key].share(context.rank, context.world_size))
        for index in range(state or 0, len(share)):
            yield share[index], index + 1


def _unsplit(context: Context) -> Context:
    """Ahead of the split all ranks see the same stream."""
    return replace(context, rank=0, world_size=1)


class _Line:
    """Shards laid end to end, each as long as its number of samples or, without those, its weight."""

    def __init__(self, items: list[Item], counted: bool) -> None:
        self._items = items
        self._pieces = [carried(item) or Piece(Shard("")) for item in items]
        counts = [count for piece in self._pieces if (count := piece.whole_length) is not None]
        self._counted = counted and len(counts) == len(items)
        lengths = counts if self._counted else _weights([piece.shard.size for piece in self._pieces])
        self._starts = [0, *accumulate(lengths)]
        self._empty = [item for item, length in zip(items, lengths, strict=True) if not length]
        self.total = self._starts[-1]

    def share(self, rank: int, world_size: int) -> Iterator[Item]:
        if world_size == 1:
            yield from self._items
            return
        if self._counted:
            least, extra = divmod(self.total, world_size)
            scale, start = 1, rank * least + min(rank, extra)
            stop = start + least + (rank < extra)
        else:
            scale, start, stop = world_size, rank * self.total, (rank + 1) * self.total
        index = bisect_right(self._starts, start // scale) - 1
        while start < stop:
            first, end = self._starts[index] * scale, self._starts[index + 1] * scale
            if first < end:
                yield self._cut(index, start - first, min(stop, end) - first, end - first, first)
            start, index = end, index + 1
        yield from self._empty[rank::world_size]  # somebody must check that they are empty

    def _cut(self, index: int, least: int, most: int, units: int, first: int) -> Item:
        uid, _, form, data = item = self._items[index]
        if most - least == units:
            return item
        part = Part(least, most, units)
        if not self._counted:
            # Ranks' stretches meet at multiples of the total. A stride near the golden section spreads each
            # rank's samples evenly, however many the shard turns out to have.
            unit = math.gcd(units, first, self.total)
            units //= unit
            stride = next(n for n in range(round(units * _GOLDEN), units + 1) if math.gcd(n, units) == 1)
            part = Part(least // unit, most // unit, units, stride)
        piece = self._pieces[index]
        return uid, (piece.shard.url, None, piece._replace(part=part)), form, data


def _weights(sizes: list[int | None]) -> list[int]:
    """Sizes near the median say more about the samples' sizes than about their number."""
    median = statistics.median([size or 0 for size in sizes] or [0])
    return [
        _USUAL_WEIGHT
        if size is None or not median or median / 2 <= size <= 2 * median
        else max(1, round(_USUAL_WEIGHT * size / median))
        for size in sizes
    ]
