"""The stage that turns the names of shards into samples, for any `ShardFormat`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, cast

from shardpipes._errors import GraphError, ShardError
from shardpipes._formats.opener import OPEN_AHEAD, ShardOpener
from shardpipes._formats.registry import FORMATS
from shardpipes._formats.routes import ReadOptions
from shardpipes._formats.rows.row_format import RowFormat
from shardpipes._formats.sections import find_sections
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._formats.tar.tar_format import TarFormat
from shardpipes._graph import checks
from shardpipes._graph.item_stage import failures_dropped
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.skip_policy import OnError, Skip, skip_policy
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._io import settings, urls
from shardpipes._io.stores import close_files
from shardpipes._io.urls import Shard
from shardpipes._model.blocks import Block, Blocks, restated
from shardpipes._model.item import Item, State
from shardpipes._model.keyed_random import mix
from shardpipes._model.ledger import to_text
from shardpipes._model.shard_slice import shard_identity, slice_to_read
from shardpipes._model.state_notes import POSITION
from shardpipes._model.stream_info import Kind
from shardpipes._order.interleave import OpenShard, Start, interleaved
from shardpipes._order.mixture_interleave import interleave_mixture
from shardpipes._order.reading_order import Interleaving, Measured, Mixing
from shardpipes._order.recent_counts import tag_of
from shardpipes._order.split import count_samples, samples_vary_by_lap
from shardpipes._plan.nodes import nodes_of
from shardpipes._plan.sections import shuffled_list
from shardpipes._runtime.context import Context
from shardpipes._runtime.error_budget import ErrorBudget, SingleRank
from shardpipes._runtime.node import Node, TracedByRank
from shardpipes._runtime.survey import Progress, Survey
from shardpipes._sources.readers.row_reader import RowReader
from shardpipes._sources.readers.shard_log import Budgets, ShardLog
from shardpipes._sources.readers.shard_reader import ShardReader


def read_shards(
    pipe: Pipe,
    shard_format: ShardFormat,
    interleave: int | None = None,
    on_error: OnError = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    whole_shards: bool | None = None,
) -> Pipe:
    """Add the stage that reads shards of this format. The options are described at `load_tar`."""
    name = shard_format.stage_name
    if info_of(pipe).kind not in (Kind.SHARDS, Kind.UNKNOWN):
        raise GraphError(f"it works on shard names, but gets {info_of(pipe).kind.value}.", stage=name)
    if interleave is None:
        interleave = 16 if info_of(pipe).shuffled else 1
    width = checks.whole_number(name, "interleave", interleave, least=1)
    if cache_dir is None and cache_size is not None:
        raise GraphError("cache_size needs a cache_dir.", stage=name)
    if cache_dir is not None and (
        not isinstance(cache_dir, str | os.PathLike) or urls.protocol(str(cache_dir))
    ):
        raise GraphError(f"cache_dir must be a local folder, not {cache_dir!r}.", stage=name)
    options = ReadOptions(
        None if cache_dir is None else urls.absolute(cache_dir),
        None if cache_size is None else settings.byte_count("cache_size", cache_size),
        None if whole_shards is None else checks.flag(name, "whole_shards", whole_shards),
    )
    skip = skip_policy(name, on_error)
    stage = ReadShards(replace(shard_format, skips_bad_samples=skip is not None), width, skip, options)
    if (source := shuffled_list(nodes_of(pipe))) is not None:
        # Whether a tar's members will be grouped as its index has them is not known yet.
        counted_as = FORMATS[0] if isinstance(shard_format, TarFormat) else shard_format
        sizes, stage.section_offsets = find_sections(source.stage.shards, counted_as)
        stage.sections = to_text(sizes) if sizes else ""
    return add_stage(pipe, stage, kind=Kind.SAMPLES, shard_format=stage.shard_format)


@dataclass
class ReadShards(TracedByRank):
    """The reader of any format. Its state is an `InterleaveState`, or for a mixture a `MixtureState`."""

    shard_format: ShardFormat
    width: int
    """How many shards are open at a time."""
    skip: Skip | None
    options: ReadOptions
    sections: str = field(default="", kw_only=True)
    section_offsets: Any = field(default=None, kw_only=True)
    changeable: ClassVar = {"interleave": "width", "sections": "sections"}
    gives_blocks = True

    def __post_init__(self) -> None:
        self.name = self.shard_format.stage_name
        self.behaviour = Behaviour(Effect.READS, failures_dropped(self.skip))

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        context, state = context.with_notes_of(state)
        budgets = self._budgets(node, context, resumed=not context.is_whole_pass(state))
        if budgets is None and not context.is_from_an_earlier_format:
            for shard in node.upstream.damaged_shards:  # the pass might never reach it
                raise ShardError(str(shard.damage), stage=node.label, url=shard.url)
        log = ShardLog(node, context, budgets)
        readers = _Readers(self, node, context, log)
        stream = self._interleaved(node, context, state, readers.start)
        try:
            with closing(readers):
                yield from stream if budgets is None else _with_counts(stream, budgets)
        finally:
            close_files()
        if budgets is not None:
            if context.is_whole_pass(state) and not log.found_any:
                budgets.shards.check_something_passed()
                budgets.samples.check_something_passed()
            budgets.shards.check_share_of_all_ranks()

    def length(self, node: Node, context: Context) -> int | None:
        shards = node.input.info
        is_counted = shards.counted and shards.kind is Kind.SHARDS and not shards.endless
        if self.skip or self.shard_format.obstacle_to_index() or not is_counted:
            return None
        return count_samples(node.input, context, node.label)

    def without_guessed_length(self, node: Node) -> Node:
        """A function of the shards' names may differ between ranks, so its count proves nothing."""
        return replace(node, has_length=not node.upstream.has_program)

    def length_varies_by_lap(self, node: Node, context: Context) -> bool:
        return samples_vary_by_lap(node.input, context)

    def signature(self) -> dict[str, Any]:
        return {"interleave": self.width} | ({"sections": self.sections} if self.sections else {})

    def as_kind(self, kind: type[ReadShards], shard_format: ShardFormat) -> ReadShards:
        """Return a reader of another class and format, with the same options."""
        cuts = {"sections": self.sections, "section_offsets": self.section_offsets}
        return kind(shard_format, self.width, self.skip, self.options, **cuts)

    def _budgets(self, node: Node, context: Context, *, resumed: bool) -> Budgets | None:
        if self.skip is None:
            return None
        single_rank = SingleRank(node, context, lambda whole: ReadShards.blocks(self, node, whole, None))
        budget = partial(ErrorBudget, self.skip, context=context, single_rank=single_rank, resumed=resumed)
        return Budgets(shards=budget(node.salt), samples=budget(node.salt + 1))

    def _interleaved(self, node: Node, context: Context, state: State, start: Start) -> Blocks:
        if node.info.mixed:
            return interleave_mixture(node, context, state, start, self.width)
        ahead = max(self.width, OPEN_AHEAD) if node.info.remote else self.width
        shards = partial(node.input.run, context)
        is_counted = node.info.counted and node.input.info.kind is Kind.SHARDS and not node.drops
        scope = None if is_counted else context.scope()
        return interleaved(shards, start, self.width, ahead, state, node.label, counts_scope=scope)

    def trace(self, node: Node, progress: Progress, survey: Survey) -> Progress:
        context, state, labels, _ = progress
        if state is None and not len(labels):
            return progress
        counted_from, order = survey.reading_orders.pop((node, context), (None, None))
        if order is None or counted_from is not state or order.count < len(labels):
            order = self._order(node, context, state, len(labels), survey)
        return progress.at(order.source_state, order.labels_of_shards(labels, survey))

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        order = self._order(node, context, state, limit, survey)
        survey.reading_orders[node, context] = state, order
        return order.count

    def skipped(self, node: Node, context: Context, state: State, count: int) -> tuple[State, int]:
        is_plain = self.gives_blocks and not (node.drops or node.info.mixed)
        if not (is_plain and (node.info.counted or self.sections)):
            return super().skipped(node, context, state, count)
        order = cast(Interleaving, self._order(node, context, state, count, Survey()))
        return order.state_at_limit() if order.count else state, order.count

    def _order(
        self, node: Node, context: Context, state: State, limit: int, survey: Survey
    ) -> Interleaving | Mixing:
        measure = partial(self._measure, node, context, survey)
        if node.info.mixed:
            return Mixing(node, context, measure, self.width, state, limit)
        return Interleaving(partial(node.input.run, context), measure, self.width, state, limit, node.label)

    def _measure(self, node: Node, context: Context, survey: Survey, item: Item, enough: int) -> Measured:
        """Find a shard's number of samples in the state's notes, in its index, or else by reading it."""
        shard_slice = slice_to_read(item, node.label)
        shard = shard_slice.shard
        shard_format = self.shard_format.for_shard(shard.url)
        count = survey.counts.get(tag_of(shard_identity(item), context.scope()))
        # Skipping takes samples out of a tar's count, but a broken row keeps its place.
        is_indexed_alike = not node.drops or isinstance(shard_format, RowFormat) or shard_slice.section
        if count is None and is_indexed_alike and not shard_format.obstacle_to_index():
            count = shard.samples
        if count is not None:
            return Measured(shard_slice, count)
        counted, key = context.run.once(self.name, dict[Any, Measured]), (id(self), shard.url)
        known = counted.get(key, Measured(shard_slice, 0, is_partial=True))._replace(shard_slice=shard_slice)
        if known.is_partial and known.length < enough:

            def is_enough(count: int) -> bool:
                return (
                    count >= max(enough, 2 * known.samples) and Measured(shard_slice, count).length >= enough
                )

            count, error = self.count_by_reading(node, context, shard, is_enough)
            known = counted[key] = Measured(shard_slice, count, error, error is None and is_enough(count))
        return known

    def count_by_reading(
        self, node: Node, context: Context, shard: Shard, is_enough: Callable[[int], bool] = lambda _: False
    ) -> tuple[int, ShardError | None]:
        """Count a shard's samples. If that ends with an error, return it with the count so far."""
        count = 0
        with closing(_Readers(self, node, context, ShardLog(node, context, None))) as readers:
            try:
                for count in readers.of(shard).counts(shard):
                    if is_enough(count):
                        break
            except ShardError as error:
                return count, error
        return count, None


class _Readers:
    """The reader of each format that one pass has met."""

    def __init__(self, stage: ReadShards, node: Node, context: Context, log: ShardLog) -> None:
        self._stage, self._node, self._run, self._log = stage, node, context.run, log
        self._has_long_keys = not context.is_from_an_earlier_format
        self._by_format: dict[type[ShardFormat], ShardReader | RowReader] = {}

    def start(self, item: Item, skipped: int) -> OpenShard:
        wanted = slice_to_read(item, self._node.label)
        return self.of(wanted.shard).start(mix(item[0]), wanted, skipped)

    def of(self, shard: Shard) -> ShardReader | RowReader:
        stage, shard_format = self._stage, self._stage.shard_format.for_shard(shard.url)
        if (reader := self._by_format.get(type(shard_format))) is None:
            if isinstance(shard_format, RowFormat):
                reader = RowReader(
                    shard_format, stage.options, self._run, self._log, has_long_keys=self._has_long_keys
                )
            else:
                opener = ShardOpener(
                    shard_format, stage.width, stage.options, self._run.tick, self._run.offer
                )
                reader = ShardReader(self._node, opener, self._log)
            self._by_format[type(shard_format)] = reader
        return reader

    def close(self) -> None:
        for reader in self._by_format.values():
            reader.close()


def _with_counts(blocks: Blocks, budgets: Budgets) -> Blocks:
    """The same blocks, whose states note how many shards and samples have been skipped."""

    def noted(block: Block) -> Block:
        notes = {budget.name: budget.note for budget in budgets}
        return restated(block, lambda _, state: {POSITION: state, **notes})

    return map(noted, blocks)
