"""`sharding_filter`, which splits a stream among the ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from shardpipes._build.lengths import length_of
from shardpipes._errors import GraphError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Effect, SplitStage
from shardpipes._model.blocks import Block, Blocks, in_blocks
from shardpipes._model.digests import extend_digest
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.lane_ledger import LanePart
from shardpipes._model.ledger import Given, to_bits
from shardpipes._model.shard_slice import ShardSlice, carried_slice, shard_identity, slice_to_read
from shardpipes._model.shares import Share
from shardpipes._model.state import ItemsSeen
from shardpipes._model.stream_info import Kind
from shardpipes._order.kept_shards import added_shards, items_of_lane, parts_of_lane, with_given
from shardpipes._order.repeat import Cycle
from shardpipes._order.shard_line import make_shard_lines, share_of_laps
from shardpipes._plan.choose import LAZY_LISTING
from shardpipes._plan.nodes import SplitMethod
from shardpipes._runtime.change import Change
from shardpipes._runtime.compaction import compacted
from shardpipes._runtime.context import Context
from shardpipes._runtime.deal import Hand, deal_by_number, gathered, own_count_after
from shardpipes._runtime.node import Node, Operator, total
from shardpipes._runtime.replay_check import ReplayCheck, replay_failure
from shardpipes._runtime.survey import GIVEN, CannotSurvey, Progress, Survey, padded

is_being_dealt = ContextVar("is_being_dealt", default=False)
_CountAll = Callable[[Context], int | None]
_MOST_SHARDS_TO_SURVEY = 5_000_000
_MOST_LANES = 65_536


@builtin
def sharding_filter(pipe: Pipe, *, lanes: int | None = None) -> Pipe:
    """Keep this rank's part of the stream. Workers need no split, because they share one stream.

    Before `load_tar` each rank gets an equal stretch of the shards, and ranks that share a shard take
    different samples of it. Anywhere else, items are dealt to the ranks in turn.

    Args:
        lanes: Split the stream into so many parts, whatever the number of ranks, and deal their items to the
            ranks in turn. The global batches are then the same on any number of ranks. Every later stage up
            to the last `batch` runs once for each lane, with a buffer of its own. The default is the number
            of ranks with which the run began.

    >>> list(sp.from_iterable(range(6)).sharding_filter(lanes=2).header(2).batch(4))
    [[0, 1, 2, 3]]
    """
    info = info_of(pipe)
    lanes = None if lanes is None else checks.whole_number(Split.name, "lanes", lanes, least=1)
    if lanes is not None and lanes > _MOST_LANES:
        raise GraphError(f"lanes may be at most {_MOST_LANES:,}, not {lanes:,}.", stage=Split.name)
    if info.split:
        problem = "the stream is already split, and a second split would drop data. Keep one."
        raise GraphError(problem, stage=Split.name)
    has_length = info.kind is Kind.UNKNOWN and length_of(pipe, Context()) is not None
    is_list = info.kind is Kind.SHARDS or has_length
    return add_stage(pipe, Split(is_list and not info.endless, lanes), split=True)


class Split(SplitStage, Operator):
    """Runs the split in the way that the planner has chosen: by cutting shards or by dealing items."""

    name = "sharding_filter"
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        cuts_shards = node.split is SplitMethod.CUT_SHARDS
        if state is not None and cuts_shards != isinstance(state, int):
            raise replay_failure(node.label)  # a state of format version 1 does not say how it was split
        if cuts_shards:
            return in_blocks(self._cut_shards(node, context, state))
        blocks = self._deal_items(node, context, state)
        return blocks if context.world_size == 1 else compacted(node, blocks)

    def length(self, node: Node, context: Context) -> int | None:
        return self.count_for_rank(context, "length", node.input.length)

    def signature(self) -> dict[str, Any]:
        return {} if self.lanes is None else {"lanes": self.lanes}

    def count_for_rank(self, context: Context, name: str, count: _CountAll) -> int | None:
        """Return this rank's share of the number that `count` finds for the unsplit stream.

        That number is the same for all ranks, so it is worked out once and remembered under `name`.
        """
        unsplit = _unsplit(context)
        whole = context.run.once((self, unsplit, name), lambda: count(unsplit))
        return None if whole is None else len(range(context.rank, whole, context.world_size))

    def length_varies_by_lap(self, node: Node, context: Context) -> bool:
        return node.input.length_varies_by_lap(_unsplit(context))

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        unsplit = _unsplit(ranks[0].context)
        if survey.lane_ledger is not None:
            survey.lane_ledger[unsplit.scope()] = self._parts_of_lane(node, ranks[0], survey)
            return None
        if unsplit.scope() in unsplit.lane_ledger:
            parts = (part for own in ranks for part in self._parts_of_lane(node, own, survey))
            return node.input.survey([Progress(with_given(unsplit, parts))], survey)
        if node.split is SplitMethod.CUT_SHARDS:
            return node.input.survey([self._gather_shards(node, ranks, survey)], survey)
        for own in ranks if node.depends_on_functions else ():
            if own.state is not None:  # running it verifies that the ranks number the items as before
                next(node.run(own.context, own.state), None)
        hands = [self._hand(node, own) for own in ranks]
        node.input.survey([gathered(node.input, unsplit, hands, survey)], survey)

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        if node.split is SplitMethod.CUT_SHARDS:
            return super().count_after(node, context, state, limit, survey)
        return own_count_after(node.input, self._hand(node, Progress(context, state)), limit, survey)

    def _hand(self, node: Node, own: Progress) -> Hand:
        seen, before = node.load_state(own.state, ItemsSeen(0, None))
        share = Share(own.context.rank, own.context.rank + 1, own.context.world_size)
        return Hand(share, seen, own._replace(context=_unsplit(own.context), state=before))

    def _gather_shards(self, node: Node, ranks: list[Progress], survey: Survey) -> Progress:
        """Return what the ranks together have given of each shard, of which several may have had a part."""
        unsplit = _unsplit(ranks[0].context)
        if node.uses(LAZY_LISTING) and (node.input.length(unsplit) or 0) > _MOST_SHARDS_TO_SURVEY:
            raise CannotSurvey("its list of shards is too long. Cycle after the split.", stage=node.label)
        parts: defaultdict[object, list[tuple[Item, int]]] = defaultdict(list)
        for own in ranks:
            for item, label in self._labelled(node, own):
                parts[_whole_of(item)].append((item, label))
        return Progress(unsplit).at(
            None, [_joined(parts[_whole_of(item)], survey) for item, _ in node.input.run(unsplit)]
        )

    def _labelled(self, node: Node, own: Progress) -> list[tuple[Item, int]]:
        items = list(self._own_shards(node, own.context))
        labels = own.labels_from(len(items) if own.is_complete else node.load_state(own.state, 0))
        return list(zip(items, padded(labels, len(items)).tolist(), strict=True))

    def _parts_of_lane(self, node: Node, own: Progress, survey: Survey) -> list[LanePart]:
        return parts_of_lane(own.context, self._labelled(node, own), survey)

    def shards_added_since(
        self, earlier: Node, node: Node, change: Change
    ) -> Callable[[Context, Survey], None]:
        """Return a function that gives a lane which has been surveyed its share of the new shards."""
        return added_shards(earlier.input, node.input, replace(change, context=_unsplit(change.context)))

    def _deal_items(self, node: Node, context: Context, state: State) -> Blocks:
        """Deal the items to the ranks in turn."""
        context.run.deals_under_todays_keys[id(node)] = context.excluded is None

        def source(context: Context, before: State) -> Blocks:
            return _being_dealt(node.input.blocks(_unsplit(context), before))

        yield from deal_by_number(
            partial(source, context),
            lambda numbers: range(
                (context.rank - numbers.start) % context.world_size, len(numbers), context.world_size
            ),
            node.load_state(state, ItemsSeen(0, None)),
            ReplayCheck.of(node, context),
            context.world_size,
            depends_on_functions=node.depends_on_functions,
            in_whole_rounds=node.upstream.has_object,
            without_exclusions=partial(source, replace(context, excluded=frozenset()))
            if node.upstream.drops_placeholders
            else None,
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
        """Give the shards, and the parts of shards, that belong to this rank.

        After a change, those that have been begun come first. Otherwise each change would leave more shards
        half read, and the ledger would grow.
        """
        if context.scope() in context.lane_ledger:
            return items_of_lane(node.input, _unsplit(context))
        shards = self._stretch_of_shards(node, context)
        return shards if context.ledger is None else iter(sorted(shards, key=_is_not_begun))

    def _stretch_of_shards(self, node: Node, context: Context) -> Iterator[Item]:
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


def _being_dealt(blocks: Blocks) -> Blocks:
    """Tell any pipe within the user's code that what it gives will be divided among the ranks."""

    def next_block() -> Block | None:
        token = is_being_dealt.set(True)
        try:
            return next(blocks, None)
        finally:
            is_being_dealt.reset(token)

    return iter(next_block, None)


def _whole_of(item: Item) -> object:
    """Return what the parts into which the split has cut one of its inputs have in common."""
    return item[0], (part := carried_slice(item)) and part.section


def _is_not_begun(item: Item) -> bool:
    part = carried_slice(item)
    return part is None or part.given is None or not part.given.samples


def _joined(parts: list[tuple[Item, int]], survey: Survey) -> int:
    """Return the label of a shard, from the labels of the parts into which it was cut."""
    labels = [label for _, label in parts]
    if len(set(labels)) == 1:
        return labels[0]
    given = survey.parts(labels)
    for item, label in parts:
        if label == GIVEN and (part := carried_slice(item)) is not None:
            given |= _all_of(part)
    return survey.label_for(given)


def _all_of(part: ShardSlice) -> Given:
    """Name the samples in a rank's part of a shard. A share does that even if the shard is not counted."""
    assert part.share is not None
    return (
        Given(shares=(part.share,))
        if part.pick is None
        else Given(to_bits(part.flags(part.shard.samples or 0)))
    )


def _unsplit(context: Context) -> Context:
    """Return the context for the stages ahead of the split, where all ranks see the same stream."""
    is_shared = context.is_shared_by_ranks or context.world_size > 1
    return replace(context, rank=0, world_size=1, is_shared_by_ranks=is_shared)


def count_samples(shards: Node, context: Context, stage: str) -> int | None:
    """Count the samples in a stream of counted shards, if possible without listing the shards."""
    if isinstance(shards.stage, Cycle) and shards.stage.laps and not samples_vary_by_lap(shards, context):
        one_lap = count_samples(shards.input, context, stage)
        return None if one_lap is None else one_lap * shards.stage.laps
    is_one_line = not shards.upstream.has_mixture
    unchanged = replace(context, ledger=None)  # a split by count is as even after a change as before it
    if isinstance(shards.stage, Split) and is_one_line and not samples_vary_by_lap(shards, unchanged):
        count_all = partial(count_samples, shards.input, stage=stage)
        return shards.stage.count_for_rank(context, "samples", count_all)
    if shards.effect is Effect.PASSES and not shards.drops:
        return count_samples(shards.input, context, stage)
    return total(slice_to_read(item, stage).length for item, _ in shards.run(context))


def samples_vary_by_lap(shards: Node, context: Context) -> bool:
    """Whether the number of samples may depend on the order of the shards, which differs in each lap."""
    is_even = all(split.input_is_a_list and context.counted for split in shards.upstream.splits)
    return (
        context.ledger is not None
        or shards.upstream.changes_shards
        or (context.world_size > 1 and not is_even)
    )
