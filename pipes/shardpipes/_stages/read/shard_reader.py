"""Opening each shard of a pass, and making items of its samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, compress, islice, repeat
from typing import Any, NamedTuple

from shardpipes._errors import GraphError, ShardError, shown, summary
from shardpipes._formats.catalog import Catalog, FieldNames, places_in
from shardpipes._formats.opener import ShardOpener
from shardpipes._formats.registry import format_of
from shardpipes._formats.routes import IndexedRemoteShard, LocalShard, OpenedShard, SpooledShard
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._graph.stage import Drops
from shardpipes._io import urls
from shardpipes._io.compaction import Compactor
from shardpipes._io.stores import LocalFile, Store
from shardpipes._io.urls import Shard
from shardpipes._model.item import Item
from shardpipes._model.keyed_random import mix
from shardpipes._model.packed_references import pack_heading, pack_references
from shardpipes._model.references import PackedSample, RemoteRecord, StoredSample
from shardpipes._model.shard_slice import ShardSlice, slice_to_read
from shardpipes._model.stream_info import Kind
from shardpipes._plan.choose import PACKED_REFERENCES
from shardpipes._stages.read.interleave import OpenShard
from shardpipes._stages.runtime.context import Context, Run, log
from shardpipes._stages.runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._stages.runtime.error_budget import ErrorBudget
from shardpipes._stages.runtime.node import Node


class Budgets(NamedTuple):
    """The error budgets of a reader, which counts damaged shards and bad samples apart."""

    shards: ErrorBudget
    samples: ErrorBudget


def warn_of_replaced_shards(opener: ShardOpener, run: Run, stage: str) -> None:
    for shard in opener.take_replaced():
        run.report_warning(
            stage,
            f"the shard {shown(shard.url)!r} has been written again since it was listed, and is read as it "
            "is now. If its samples have changed, this epoch may lose or repeat some, and a saved state may "
            "no longer fit. Build the graph again after changing its shards.",
        )


def as_indexed_for(shard_format: ShardFormat, shard: Shard) -> Shard:
    """The shard, but without its count and offsets if this format finds other samples than its index."""
    fits = type(shard_format) is type(format_of(shard.url)) and not shard_format.obstacle_to_index()
    return shard if fits else shard._replace(samples=None, offsets=None)


class ShardReader:
    """It opens the shards of one pass through one node, and keeps count of their faults."""

    def __init__(self, node: Node, context: Context, opener: ShardOpener, budgets: Budgets | None) -> None:
        self.found_any = False
        """Whether any shard has given a sample yet."""
        self._node = node
        self._run = context.run
        self._opener = opener
        self._budgets = budgets
        self._guard = EmptyStreamGuard(context.run, node.label, endless=node.info.endless, advice=str)
        self._compactor = Compactor(opener.shard_format.stored_size)

    def start(self, item: Item) -> OpenShard:
        """Begin to open the shard that an item names. Its samples are read only when they are asked for."""
        wanted = slice_to_read(item, self._node.label)
        opening = self._opener.open(as_indexed_for(self._opener.shard_format, wanted.shard))
        final_count: list[int] = []
        items = chain.from_iterable(self._runs(mix(item[0]), wanted, opening, final_count.append))
        catalog = cache(partial(self._local_catalog, wanted.shard.url, opening))

        def contents() -> int | None:
            """A shard's size may be padded, and so need not show a change. Its keys do."""
            return None if (found := catalog()) is None else found.digest()

        def length() -> int | None:
            return final_count[0] if final_count else None if (found := catalog()) is None else found.count

        return OpenShard(items, cache(contents), length)

    def count(self, shard: Shard) -> tuple[int, ShardError | None]:
        """Count a shard's samples. If that ends with an error, return it with the count so far."""
        count = 0
        try:
            with self._naming_the_shard(shard.url):
                opening = self._opener.open(as_indexed_for(self._opener.shard_format, shard))
                for _ in self._opener.samples(opening):
                    count += 1
                if (damage := opening.result().catalog.damage) and Drops.BAD_ITEMS not in self._node.drops:
                    raise damage
        except ShardError as error:
            return count, error
        return count, None

    def _local_catalog(self, url: str, opening: Future[OpenedShard]) -> Catalog | None:
        if urls.protocol(url) or self._opener.fails_to_open(opening):
            return None  # a failure is raised when the shard's turn comes
        opened = opening.result()
        return opened.catalog if isinstance(opened, LocalShard) else None

    def _runs(
        self,
        first_uid: int,
        wanted: ShardSlice,
        opening: Future[OpenedShard],
        note_count: Callable[[int], None],
    ) -> Iterator[Iterable[Item]]:
        """Give the wanted samples of a shard in runs. Those of a catalog come a page at a time."""
        url, choices, count, given = wanted.shard.url, wanted.choices(), 0, False
        source = () if wanted.source is None else (wanted.source,)
        with self._naming_the_shard(url):
            opened = self._opener.wait(opening)
            warn_of_replaced_shards(self._opener, self._run, self._node.label)
            if not isinstance(opened, SpooledShard) and self._node.info.kind is Kind.SAMPLES:
                if isinstance(opened, LocalShard):
                    pages = self._pages(opened.catalog, opened.store, first_uid, url, source)
                else:
                    pages = self._remote_pages(opened, first_uid, url, source)
                for length, items in pages:
                    count += length
                    if choices is None or any(chosen := list(islice(choices, length))):
                        given, self._guard.misses = True, 0
                        yield items if choices is None else compress(items, chosen)
            else:
                for count, (key, store, fields) in enumerate(self._opener.samples(opening), 1):
                    if choices is None or next(choices):
                        given, self._guard.misses = True, 0
                        store = store if choices is None else self._compactor(store, fields.values())
                        yield ((first_uid + count - 1, (url, key, *source), StoredSample, (store, fields)),)
        note_count(count)
        self._check_finished_shard(
            as_indexed_for(self._opener.shard_format, wanted.shard), opened.catalog, count, given
        )

    def _pages(
        self, catalog: Catalog, store: Store, first_uid: int, url: str, source: tuple[str, ...]
    ) -> Iterator[tuple[int, Iterator[Item]]]:
        """Give the number of samples on each page of a catalog, with their items or packed references.

        The items are made by iterators that run no Python code for each sample.
        """
        file = store if self._node.uses(PACKED_REFERENCES) and isinstance(store, LocalFile) else None
        kind_of: Callable[[FieldNames], Any] = cache(
            partial(pack_heading, first_uid, url, source, file) if file else partial(PackedSample, store)
        )
        stop = 0
        for keys, layouts, numbers, records in catalog.columns():
            start, stop = stop, stop + len(keys)
            kinds = map([*map(kind_of, layouts)].__getitem__, numbers)
            if file:
                items = pack_references(zip(kinds, range(start, stop), keys, records, strict=True))
            else:
                origins = zip(repeat(url), keys, *map(repeat, source))
                items = zip(range(first_uid + start, first_uid + stop), origins, kinds, records, strict=True)
            yield len(keys), items

    def _remote_pages(
        self, opened: IndexedRemoteShard, first_uid: int, url: str, source: tuple[str, ...]
    ) -> Iterator[tuple[int, Iterator[Item]]]:
        """The same for a remote shard, whose samples each have a store of their own."""
        stores = self._opener.remote_samples(opened)
        for keys, layouts, numbers, records in opened.catalog.columns():
            uids, origins = (
                range(first_uid, first_uid + len(keys)),
                zip(repeat(url), keys, *map(repeat, source)),
            )
            data = zip(
                stores.of_page(*places_in(records)), map(layouts.__getitem__, numbers), records, strict=True
            )
            yield len(keys), zip(uids, origins, repeat(RemoteRecord), data)
            first_uid = uids.stop

    @contextmanager
    def _naming_the_shard(self, url: str) -> Iterator[None]:
        try:
            yield
        except ShardError as error:
            raise ShardError(
                error.args[0], stage=self._node.label, url=url, key=error.key
            ) from error.__cause__
        except GraphError:
            raise
        except Exception as error:
            raise ShardError(summary(error), stage=self._node.label, url=url) from error

    def _check_finished_shard(self, shard: Shard, catalog: Catalog, count: int, given: bool) -> None:
        """Raise or count the faults of a shard, now that its `count` whole samples have gone by."""
        error = partial(ShardError, stage=self._node.label, url=shard.url)
        if stray_files := catalog.stray_files:
            log.warning(
                "%r: %d files belong to no sample, such as %r",
                shown(shard.url),
                len(stray_files),
                stray_files[0],
            )
        damage = catalog.damage and error(catalog.damage.args[0], key=catalog.damage.key)
        if self._budgets is not None:
            self._budgets.samples.record_successes(count)
            for fault in catalog.dropped:
                self._budgets.samples.record(error(fault.args[0], key=fault.key))
            self._budgets.shards.record(damage)
        elif damage:
            raise damage
        if not damage and not catalog.dropped and shard.samples not in (None, count):
            raise error(
                f"it has {count} samples, but its index or _stats.json says {shard.samples}. Run "
                "`shardpipes index` on it, or pass index=False to list_shards."
            )
        self.found_any |= given
        if not given and self._guard.is_hopeless_after_miss(1):
            seen = f" Its files, such as {stray_files[0]!r}, have no extension." if stray_files else ""
            raise error(f"neither this shard nor any other holds a sample.{seen}")
