"""The ranks of an earlier part of the epoch, whose streams the ranks after a resize finish."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from shardpipes._changes.lane_cursors import EVERYTHING
from shardpipes._model.shares import Share, spread_share
from shardpipes._model.state import ItemsSeen, RankPosition, ResizeRecord
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._runtime.noted_objects import starts_in


class OldRank(NamedTuple):
    context: Context
    record: ResizeRecord

    @classmethod
    def of(cls, context: Context, record_number: int, rank: int) -> OldRank:
        """Return a rank of the part of the epoch that one of the context's records has ended."""
        record, earlier = context.resizes[record_number], context.resizes[:record_number]
        objects = context.objects | starts_in(context.objects, record.stops[rank].stream)
        context = replace(context, rank=rank, world_size=len(record.stops), resizes=earlier)
        return cls(replace(context, notes={}, objects=objects), record)

    @property
    def stop(self) -> RankPosition:
        return self.record.stops[self.context.rank]

    def items_per_step(self, todays_batch_sizes: Sequence[int]) -> int:
        return math.prod(self.record.batch_sizes or todays_batch_sizes)

    def start_of_rest(self, root: Node) -> ItemsSeen | None:
        """Return where the items begin that it had not given, or `None` if it had run out.

        Its saved stream may be some steps behind. Those are passed over as it took them, in its own batches
        and under the keys that it excluded.
        """
        (steps, taken, state), context = self.stop, self.context
        if behind := steps - taken:
            excluded = context.excluded if self.record.excluded is None else frozenset(self.record.excluded)
            stream = _with_batch_sizes(root, self.record.batch_sizes or ()).run(
                replace(context, unwanted=behind, excluded=excluded), state
            )
            for _, after in islice(stream, behind):
                state, behind = after, behind - 1
        return None if behind else ItemsSeen(0, state)


def shares_of(rank: int, world_size: int, streams: int, *, is_split: bool) -> Iterator[tuple[int, Share]]:
    """Lay so many streams end to end, and give the number of each that a rank has a share of, with the share.

    If the graph is not split, every rank reads everything, and so takes over one whole stream.
    """
    if not is_split:
        yield rank % streams, EVERYTHING
        return
    for stream in range(rank * streams // world_size, -(-(rank + 1) * streams // world_size)):
        yield stream, spread_share(stream * world_size, world_size, rank, streams)


def _with_batch_sizes(node: Node, sizes: Sequence[int]) -> Node:
    """Return the same tree with these sizes for its final batches, from the output backwards."""
    if not sizes:
        return node
    stage: Any = node.stage
    if node.batch is not None:
        stage, sizes = replace(node.batch, size=sizes[0]), sizes[1:]
    return replace(node, stage=stage, inputs=(_with_batch_sizes(node.input, sizes),))
