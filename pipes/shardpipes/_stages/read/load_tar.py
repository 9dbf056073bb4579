"""The stage that reads shards."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, compress, islice, repeat
from typing import Any, NamedTuple

from shardpipes._errors import GraphError, ShardError, shown, summary
from shardpipes._formats.catalog import Catalog, Names
from shardpipes._formats.opener import OPEN_AHEAD, ShardOpener
from shardpipes._formats.routes import LocalShard, OpenedShard, ReadOptions
from shardpipes._formats.tar.member_names import KeyRule, first_dot
from shardpipes._formats.tar.tar_format import TarFormat
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.registry import builtin
from shardpipes._graph.skip_policy import OnError, Skip, skip_policy
from shardpipes._graph.stage import Kind, Stage
from shardpipes._io import settings, urls
from shardpipes._io.compaction import Compactor
from shardpipes._io.stores import LocalFile, Store, close_files
from shardpipes._model import packed_references
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.keyed_random import mix
from shardpipes._model.references import PackedSample, StoredMember, StoredSample
from shardpipes._model.shard_slice import ShardSlice, slice_to_read
from shardpipes._model.state_notes import POSITION, take_notes
from shardpipes._plan.plan import Node
from shardpipes._stages.order.split import count_samples, samples_vary_by_lap, ways_of_splitting
from shardpipes._stages.read.interleave import OpenShard, interleave
from shardpipes._stages.read.mixture_interleave import spread
from shardpipes._stages.runtime.context import Context, Run, log
from shardpipes._stages.runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._stages.runtime.error_budget import ErrorBudget, SingleRank
from shardpipes._stages.runtime.replay_check import ReplayCheck


@builtin
def load_tar(
    pipe: Pipe,
    *,
    interleave: int | None = None,
    on_error: OnError = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    whole_shards: bool | None = None,
) -> Pipe:
    """The members of each shard, as `{"__url__", "name", "data"}`, those of one sample together.

    Args:
        interleave: How many shards are read at a time, a sample from each in turn. The default is 16
            after a shuffle or `resample`, else 1.
        on_error: `"skip"` gives the whole samples ahead of the damage in a shard, and goes on with the
            next. A sample with a repeated member or a broken link is left out alone. A shard whose bytes
            cannot be got is always an error.
        cache_dir: A local folder that keeps remote shards. Ranks and jobs may share it.
        cache_size: Its limit, in bytes or as in `"500GB"`. The default is half of the disk's room.
        whole_shards: Whether to wait for the end of a remote or compressed shard before its first sample,
            in case a sample's members are apart. By default the start of each shard decides.
    """
    name = LoadTar.name
    if pipe._info.kind not in (Kind.SHARDS, Kind.UNKNOWN):
        raise GraphError(f"it works on shard names, but gets {pipe._info.kind.value}.", stage=name)
    if interleave is None:
        interleave = 16 if pipe._info.shuffled else 1
    width = checks.whole_number(name, "interleave", interleave, least=1)
    if cache_dir is None and cache_size is not None:
        raise GraphError("cache_size needs a cache_dir.", stage=name)
    if cache_dir is not None and (
        not isinstance(cache_dir, str | os.PathLike) or urls.protocol(str(cache_dir))
    ):
        raise GraphError(f"cache_dir must be a local folder, not {cache_dir!r}.", stage=name)
    reading = ReadOptions(
        None if cache_dir is None else urls.absolute(cache_dir),
        None if cache_size is None else settings.byte_count("cache_size", cache_size),
        None if whole_shards is None else checks.flag(name, "whole_shards", whole_shards),
    )
    stage = LoadTar(width, skip_policy(name, on_error), reading, ways_of_splitting(pipe))
    return pipe._then(stage, kind=Kind.MEMBERS, new_compactor=partial(Compactor, TarFormat().stored_size))


def warn_of_replaced_shards(opener: ShardOpener, run: Run, stage: str) -> None:
    for shard in opener.take_replaced():
        run.report_warning(
            stage,
            f"the shard {shown(shard.url)!r} has been written again since it was listed, and is read as it "
            "is now. If its samples have changed, this epoch may lose or repeat some, and a saved state may "
            "no longer fit. Build the graph again after changing its shards.",
        )


@dataclass
class LoadTar(Stage):
    width: int
    skip: Skip | None
    reading: ReadOptions
    splits: list[str]
    """How each `sharding_filter` ahead of it divides the shards."""
    name = "load_tar"
    defers = True

    def __post_init__(self) -> None:
        self.reports = self.skip is not None

    def run(self, node: Node, context: Context, state: State) -> Stream:
        """The state is that ahead of the current sample, and how many of its members are out."""
        before, given = state or (None, 0)
        for (uid, (url, _, *source), _, (store, members)), after in self.samples(node, context, before, None):
            for count, (name, place) in enumerate(members.items(), 1):
                if count > given:
                    item = mix(uid) + count, (url, name, *source), StoredMember, (store, place)
                    yield item, (after, 0) if count == len(members) else (before, count)
            before, given = after, 0

    def samples(self, node: Node, context: Context, state: State, rule: KeyRule | None) -> Stream:
        """Without a rule, samples whose fields go by the names of their members."""
        context, state = take_notes(context, state)
        naming = TarFormat(
            rule=rule or first_dot, whole_names=rule is None, skips_bad_samples=self.skip is not None
        )
        opener = ShardOpener(naming, self.width, self.reading, context.run.tick)
        budgets = None
        if self.skip is not None:
            single_rank = SingleRank(node, context, lambda whole: self.samples(node, whole, None, rule))
            budgets = _Budgets(
                *(
                    ErrorBudget(
                        self.skip, node.salt + offset, context, single_rank, resumed=state is not None
                    )
                    for offset in range(2)
                )
            )
        reader = _Reader(node, opener, rule, context, budgets)
        stream = self._interleaved(node, context, state, reader)
        try:
            with closing(opener):
                yield from stream if budgets is None else _with_counts(stream, budgets)
        finally:
            close_files()
        if budgets is not None:
            if state is None and not reader.found_any:
                budgets.shards.check_something_passed()
                budgets.samples.check_something_passed()
            budgets.shards.check_share_of_all_ranks()

    def _interleaved(self, node: Node, context: Context, state: State, reader: _Reader) -> Stream:
        shards = partial(node.input.run, replace(context, may_cut=True, tickets=False))
        if node.info.mixed:
            phase = (context.rank + 0.5) / context.world_size
            return spread(shards(None), reader.start, self.width, phase, state, ReplayCheck.of(node, context))
        ahead = max(self.width, OPEN_AHEAD * node.info.remote)
        return interleave(shards, reader.start, self.width, ahead, state)

    def length(self, node: Node, context: Context) -> None:
        return None

    def count(self, node: Node, context: Context) -> int | None:
        """The number of samples."""
        info = node.input.info
        if self.skip or info.endless or not info.counted or info.kind is not Kind.SHARDS:
            return None
        # A function of shard names may be another one on another rank.
        if context.proven and any(upstream.program for upstream in node.walk()):
            return None
        return count_samples(node.input, replace(context, may_cut=True), node.label)

    def length_varies_by_lap(self, node: Node, context: Context) -> bool:
        return samples_vary_by_lap(node.input, context)

    def depends_on_functions(self, node: Node) -> bool:
        return False  # its position has a digest of the shards that it reads

    def signature(self) -> dict[str, Any]:
        return {"interleave": self.width, "split of the shards": ", ".join(self.splits)}


class _Budgets(NamedTuple):
    """Damaged shards and bad samples are counted apart."""

    shards: ErrorBudget
    samples: ErrorBudget


def _with_counts(stream: Stream, budgets: _Budgets) -> Stream:
    shards, samples = budgets
    for item, state in stream:
        yield item, {POSITION: state, shards.name: shards.note, samples.name: samples.note}


@dataclass
class _Reader:
    node: Node
    opener: ShardOpener
    rule: KeyRule | None
    context: Context
    budgets: _Budgets | None
    found_any: bool = False

    def __post_init__(self) -> None:
        self.guard = EmptyStreamGuard(
            self.context.run, self.node.label, endless=self.node.info.endless, advice=str
        )
        self.compactor = Compactor(TarFormat().stored_size)

    @property
    def indexable(self) -> bool:
        """Samples are grouped as an index groups them."""
        return self.rule is first_dot

    def start(self, item: Item) -> OpenShard:
        shard_slice = slice_to_read(item, self.node.label)
        shard = shard_slice.shard if self.indexable else shard_slice.shard._replace(offsets=None)
        opening = self.opener.open(shard)
        items = chain.from_iterable(self._runs(mix(item[0]), shard_slice, opening))
        return OpenShard(items, cache(partial(self._contents, shard.url, opening)))

    def _contents(self, url: str, opening: Future[OpenedShard]) -> int | None:
        """A tar's size is padded, so a sample may have come or gone although the size is the same."""
        if urls.protocol(url) or self.opener.fails_to_open(opening):
            return None  # a failure is raised when the shard's turn comes
        opened = opening.result()
        return opened.catalog.digest() if isinstance(opened, LocalShard) else None

    def _runs(
        self, first: int, shard_slice: ShardSlice, opening: Future[OpenedShard]
    ) -> Iterator[Iterable[Item]]:
        """A local file's samples come a page at a time, which takes no Python code for each."""
        url, choices, count, given = shard_slice.shard.url, shard_slice.choices(), 0, False
        source = () if shard_slice.source is None else (shard_slice.source,)
        with self._blaming(url):
            opened = self.opener.wait(opening)
            warn_of_replaced_shards(self.opener, self.context.run, self.node.label)
            if isinstance(opened, LocalShard) and self.rule is not None:
                for length, items in self._pages(opened.catalog, opened.store, first, url, source):
                    count += length
                    if choices is None or any(chosen := list(islice(choices, length))):
                        given, self.guard.misses = True, 0
                        yield items if choices is None else compress(items, chosen)
            else:
                for count, (key, store, fields) in enumerate(self.opener.samples(opening), 1):
                    if choices is None or next(choices):
                        given, self.guard.misses = True, 0
                        store = store if choices is None else self.compactor(store, fields.values())
                        yield ((first + count - 1, (url, key, *source), StoredSample, (store, fields)),)
        self._judge(shard_slice, opened.catalog, count, given)

    def _pages(
        self, catalog: Catalog, store: Store, first: int, url: str, source: tuple[str, ...]
    ) -> Iterator[tuple[int, Iterator[Item]]]:
        """Each page's number of samples, and their items or tickets."""
        file = store if self.context.tickets and isinstance(store, LocalFile) else None
        kind_of: Callable[[Names], Any] = cache(
            partial(packed_references.heading, first, url, source, file)
            if file
            else partial(PackedSample, store)
        )
        stop = 0
        for keys, layouts, numbers, records in catalog.columns():
            start, stop = stop, stop + len(keys)
            kinds = map([*map(kind_of, layouts)].__getitem__, numbers)
            if file:
                yield (
                    len(keys),
                    packed_references.issue(zip(kinds, range(start, stop), keys, records, strict=True)),
                )
            else:
                origins = zip(repeat(url), keys, *map(repeat, source))
                yield len(keys), zip(range(first + start, first + stop), origins, kinds, records, strict=True)

    @contextmanager
    def _blaming(self, url: str) -> Iterator[None]:
        try:
            yield
        except ShardError as error:
            raise ShardError(
                error.args[0], stage=self.node.label, url=url, key=error.key
            ) from error.__cause__
        except GraphError:
            raise
        except Exception as error:
            raise ShardError(summary(error), stage=self.node.label, url=url) from error

    def _judge(self, shard_slice: ShardSlice, notes: Catalog, count: int, given: bool) -> None:
        error = partial(ShardError, stage=self.node.label, url=shard_slice.shard.url)
        if strays := notes.strays:
            log.warning(
                "%r: %d files belong to no sample, such as %r",
                shown(shard_slice.shard.url),
                len(strays),
                strays[0],
            )
        damage = notes.damage and error(notes.damage.args[0], key=notes.damage.key)
        if self.budgets is not None:
            self.budgets.samples.record_successes(count)
            for fault in notes.dropped:
                self.budgets.samples.record(error(fault.args[0], key=fault.key))
            self.budgets.shards.record(damage)
        elif damage:
            raise damage
        if (
            self.indexable
            and not damage
            and not notes.dropped
            and shard_slice.shard.samples not in (None, count)
        ):
            raise error(
                f"it has {count} samples, but its index or _stats.json says {shard_slice.shard.samples}. Run "
                "`shardpipes index` on it, or pass index=False to list_shards."
            )
        self.found_any |= given
        if not given and self.guard.is_hopeless_after_miss(1):
            seen = f" Its files, such as {strays[0]!r}, have no extension." if strays else ""
            raise error(f"neither this shard nor any other holds a sample.{seen}")
