"""`sharding_filter`, which splits a stream among the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from shardpipes._errors import GraphError
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Effect, SplitStage
from shardpipes._model.digests import extend_digest
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.shard_slice import shard_identity, slice_to_read
from shardpipes._model.state import ItemsSeen
from shardpipes._model.stream_info import Kind
from shardpipes._plan.choose import LAZY_LISTING
from shardpipes._plan.nodes import SplitMethod
from shardpipes._stages.order.repeat import Cycle
from shardpipes._stages.order.shard_line import make_shard_lines, share_of_laps
from shardpipes._stages.runtime.compaction import compacted
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.deal import deal_by_number
from shardpipes._stages.runtime.lengths import length_of
from shardpipes._stages.runtime.node import Node, Operator, total
from shardpipes._stages.runtime.replay_check import ReplayCheck, replay_failure

_CountAll = Callable[[Context], int | None]


@builtin
def sharding_filter(pipe: Pipe) -> Pipe:
    """Keep this rank's part of the stream. Workers need no split, because they share one stream.

    Before `load_tar` each rank gets an equal stretch of the shards, and ranks that share a shard take
    different samples of it. Anywhere else, items are dealt to the ranks in turn.
    """
    info = info_of(pipe)
    if info.split:
        problem = "the stream is already split, and a second split would drop data. Keep one."
        raise GraphError(problem, stage=Split.name)
    has_length = info.kind is Kind.UNKNOWN and length_of(pipe, Context()) is not None
    is_list = info.kind is Kind.SHARDS or has_length
    return add_stage(pipe, Split(is_list and not info.endless), split=True)


class Split(SplitStage, Operator):
    """Runs the split in the way that the planner has chosen: by cutting shards or by dealing items."""

    name = "sharding_filter"

    def run(self, node: Node, context: Context, state: State) -> Stream:
        cuts_shards = node.split is SplitMethod.CUT_SHARDS
        if state is not None and cuts_shards != isinstance(state, int):
            raise replay_failure(node.label)  # a state of format version 1 does not say how it was split
        if cuts_shards:
            return self._cut_shards(node, context, state)
        stream = self._deal_items(node, context, state)
        return stream if context.world_size == 1 else compacted(node, stream)

    def length(self, node: Node, context: Context) -> int | None:
        return self.count_for_rank(context, "length", node.input.length)

    def count_for_rank(self, context: Context, name: str, count: _CountAll) -> int | None:
        """Return this rank's share of the number that `count` finds for the unsplit stream.

        That number is the same for all ranks, so it is worked out once and remembered under `name`.
        """
        unsplit = _unsplit(context)
        whole = context.run.once((self, unsplit, name), lambda: count(unsplit))
        return None if whole is None else len(range(context.rank, whole, context.world_size))

    def length_varies_by_lap(self, node: Node, context: Context) -> bool:
        return node.input.length_varies_by_lap(_unsplit(context))

    def _deal_items(self, node: Node, context: Context, state: State) -> Stream:
        """Deal the items to the ranks in turn.

        `_compat/pipe_iterator.py` looks for this generator on the call stack, so it must keep its name.
        """
        yield from deal_by_number(
            partial(node.input.run, _unsplit(context)),
            lambda number: number % context.world_size == context.rank,
            node.load_state(state, ItemsSeen(0, None)),
            ReplayCheck.of(node, context),
            context.world_size,
            depends_on_functions=node.depends_on_functions,
        )

    def _cut_shards(self, node: Node, context: Context, state: State) -> Stream:
        """Give this rank's shards. The state is how many have been given, with a digest of them.

        If on resume every rank finds that the shards it has given are unchanged, each of the remaining shards
        is still read once.
        """
        check, given = ReplayCheck.of(node, context), node.load_state(state, 0)
        count = so_far = 0
        for count, item in enumerate(self._own_shards(node, context), 1):
            so_far = extend_digest(so_far, shard_identity(item))
            if count == given:
                check.verify(so_far)
            elif count > given:
                yield item, check.record(count, so_far)
        if count < given:
            raise check.failure()

    def _own_shards(self, node: Node, context: Context) -> Iterator[Item]:
        """Give the shards, and the parts of shards, that belong to this rank."""
        shards, unsplit = node.input, _unsplit(context)
        rank, world_size, counted = context.rank, context.world_size, context.counted
        is_lazy = node.uses(LAZY_LISTING)
        # A cycle of many laps makes a long list of shards. The first two branches avoid building that list.
        if is_lazy and world_size == 1:
            yield from (item for item, _ in shards.run(unsplit))
        elif is_lazy and isinstance(shards.stage, Cycle) and not samples_vary_by_lap(shards, unsplit):
            items_of_lap = partial(shards.stage.items_of_lap, shards, unsplit)
            yield from share_of_laps(items_of_lap, shards.stage.laps or 0, counted, rank, world_size)
        else:
            lines = context.run.once((self, unsplit), lambda: make_shard_lines(shards.run(unsplit), counted))
            for line in lines:
                yield from line.share(rank, world_size)
                rank = (rank - line.total) % world_size  # the next line's spare samples go to other ranks


def _unsplit(context: Context) -> Context:
    """Return the context for the stages ahead of the split, where all ranks see the same stream."""
    return replace(context, rank=0, world_size=1)


def count_samples(shards: Node, context: Context, stage: str) -> int | None:
    """Count the samples in a stream of counted shards, if possible without listing the shards."""
    if isinstance(shards.stage, Cycle) and shards.stage.laps and not samples_vary_by_lap(shards, context):
        one_lap = count_samples(shards.input, context, stage)
        return None if one_lap is None else one_lap * shards.stage.laps
    is_one_line = not any(part.info.mixed for part in shards.walk())
    if isinstance(shards.stage, Split) and is_one_line and not samples_vary_by_lap(shards, context):
        count_all = partial(count_samples, shards.input, stage=stage)
        return shards.stage.count_for_rank(context, "samples", count_all)
    if shards.effect is Effect.PASSES and not shards.drops:
        return count_samples(shards.input, context, stage)
    return total(slice_to_read(item, stage).length for item, _ in shards.run(context))


def samples_vary_by_lap(shards: Node, context: Context) -> bool:
    """Whether the number of samples may depend on the order of the shards, which differs in each lap."""
    for node in shards.walk():
        if isinstance(node.stage, Split):
            if context.world_size > 1 and not (node.stage.input_is_a_list and context.counted):
                return True
        elif node.drops or node.program or node.info.kind is not Kind.SHARDS or node.effect is Effect.WRAPS:
            return True
    return False
