"""The split over ranks."""

from __future__ import annotations

import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from shardpipes._core.bulk import collector_paused
from shardpipes._core.context import Context
from shardpipes._core.item import Item, State, Stream
from shardpipes._core.parts import Part, spread_part
from shardpipes._core.pipe import Pipe
from shardpipes._core.plan import Node
from shardpipes._core.registry import builtin
from shardpipes._core.stage import Kind, Stage
from shardpipes._errors import GraphError
from shardpipes._stages.pieces import Piece, carried
from shardpipes._storage.urls import Shard

_USUAL_WEIGHT = 16
_UNKNOWN = Piece(Shard(""))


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
    moves = True

    def run(self, node: Node, context: Context, state: State) -> Stream:
        deal = self._stretch if context.may_cut and self.input_ends else self._turns
        return deal(node, context, state)

    def length(self, node: Node, context: Context) -> int | None:
        shared = _unsplit(context)
        whole = context.run.once((self, shared, "length"), lambda: node.input.length(shared))
        return None if whole is None else len(range(context.rank, whole, context.world_size))

    def _turns(self, node: Node, context: Context, state: State) -> Stream:
        seen, before = state or (0, None)
        for position, (item, after) in enumerate(node.input.run(_unsplit(context), before), seen):
            if position % context.world_size == context.rank:
                yield item, (position + 1, after)

    def _stretch(self, node: Node, context: Context, state: State) -> Stream:
        shared = _unsplit(context)
        lines = context.run.once((self, shared), lambda: _lines(node.input.run(shared), context.counted))
        share, rank, world_size = list[Item](), context.rank, context.world_size
        for line in lines:
            share += line.share(rank, world_size)
            rank = (rank - line.total) % world_size  # the next line's spare samples go to other ranks
        for index in range(state or 0, len(share)):
            yield share[index], index + 1


def _unsplit(context: Context) -> Context:
    """Ahead of the split all ranks see the same stream."""
    return replace(context, rank=0, world_size=1)


@collector_paused()
def _lines(shards: Stream, counted: bool) -> list[_Line]:
    """One for each lap of each source of a mixture, so that every rank has its share of each."""
    groups: defaultdict[tuple[str, int], list[Item]] = defaultdict(list)
    for item, _ in shards:
        piece = carried(item) or _UNKNOWN
        groups[piece.source or "", piece.lap].append(item)
    return [_Line(items, counted or bool(source)) for (source, _), items in sorted(groups.items())]


class _Line:
    """Shards laid end to end, each as long as its number of samples or, without those, its weight."""

    def __init__(self, items: list[Item], counted: bool) -> None:
        self._items = items
        self._pieces = [carried(item) or _UNKNOWN for item in items]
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
            uid, _, form, data = item = self._items[index]
            if start <= first < end <= stop:
                yield item
            elif first < end:
                part = Part(start - first, min(stop, end) - first, end - first)
                piece = self._pieces[index]
                piece = piece._replace(
                    part=part if self._counted else spread_part(first, end - first, rank, self.total)
                )
                yield uid, (piece.shard.url, None, piece), form, data
            start, index = end, index + 1
        yield from self._empty[rank::world_size]  # somebody must check that they are empty


def _weights(sizes: list[int | None]) -> list[int]:
    """Sizes near the median say more about the samples' sizes than about their number."""
    median = statistics.median([size or 0 for size in sizes] or [0])
    return [
        _USUAL_WEIGHT
        if size is None or not median or median / 2 <= size <= 2 * median
        else max(1, round(_USUAL_WEIGHT * size / median))
        for size in sizes
    ]
