"""The split over ranks."""

from __future__ import annotations

from dataclasses import dataclass, replace

from shardpipes._core.context import Context
from shardpipes._core.item import State, Stream
from shardpipes._core.pipe import Pipe
from shardpipes._core.plan import Node
from shardpipes._core.registry import builtin
from shardpipes._core.stage import Kind, Stage
from shardpipes._errors import GraphError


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
    ends = not flow.endless and (flow.kind is Kind.SHARDS or pipe._length(Context()) is not None)
    return pipe._then(_Split(ends), split=True)


@dataclass
class _Split(Stage):
    input_ends: bool
    name = "sharding_filter"

    def input_context(self, context: Context) -> Context:
        """Ahead of the split all ranks see the same stream."""
        return replace(context, rank=0, world_size=1)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        deal = self._stretch if context.may_cut and self.input_ends else self._turns
        return deal(node, context, state)

    def _turns(self, node: Node, context: Context, state: State) -> Stream:
        seen, before = state or (0, None)
        for position, (item, after) in enumerate(node.input.run(self.input_context(context), before), seen):
            if position % context.world_size == context.rank:
                yield item, (position + 1, after)

    def _stretch(self, node: Node, context: Context, state: State) -> Stream:
        """Lay the shards on a line, `world_size` units each, and give every rank an equal stretch."""
        shards = [item for item, _ in node.input.run(self.input_context(context))]
        units = context.world_size
        start, stop = context.rank * len(shards), (context.rank + 1) * len(shards)
        for index in range(state or start // units, -(-stop // units)):
            uid, origin, form, data = shards[index]
            part = max(start - index * units, 0), min(stop - index * units, units), units
            yield (uid, (origin[0], None, part), form, data), index + 1

    def length(self, context: Context, *inputs: int | None) -> int | None:
        return None if inputs[0] is None else len(range(context.rank, inputs[0], context.world_size))
