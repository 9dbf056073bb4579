"""Opening each shard of a pass, and making items of its samples."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cache, partial
from itertools import chain, compress, islice, repeat
from typing import Any

from shardpipes._errors import ShardError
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
from shardpipes._model.packed_references import pack_heading, pack_references
from shardpipes._model.references import PackedSample, RemoteRecord, StoredSample
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._model.stream_info import Kind
from shardpipes._plan.choose import PACKED_REFERENCES
from shardpipes._stages.read.interleave import OpenShard
from shardpipes._stages.read.shard_log import ShardLog
from shardpipes._stages.runtime.node import Node

_NAME_BYTES = 100


def as_indexed_for(shard_format: ShardFormat, shard: Shard) -> Shard:
    """The shard, but without its count and offsets if this format finds other samples than its index."""
    fits = shard_format.counts_like(format_of(shard.url))
    return shard if fits else shard._replace(samples=None, offsets=None)


class ShardReader:
    """Reads the shards of one format that has a catalog for each, such as tars, in one pass."""

    def __init__(self, node: Node, opener: ShardOpener, log: ShardLog) -> None:
        self._node = node
        self._opener = opener
        self._log = log
        self._compactor = Compactor(opener.shard_format.stored_size)

    def close(self) -> None:
        self._opener.close()

    def start(self, first_uid: int, wanted: ShardSlice, skipped: int) -> OpenShard:
        """Begin to open a shard. Its samples, less the first `skipped`, are read when they are asked for."""
        opening = self._opener.open(as_indexed_for(self._opener.shard_format, wanted.shard))
        final_count: list[int] = []
        items = chain.from_iterable(self._runs(first_uid, wanted, opening, final_count.append))
        catalog = cache(partial(self._known_catalog, opening))

        def contents() -> int | None:
            """A shard's size may be padded, and so need not show a change. Its keys do."""
            return None if (found := catalog()) is None else found.digest()

        def start() -> int | None:
            """Where the keys are not known ahead, the first name or the first compressed bytes must do."""
            opened = None if self._opener.fails_to_open(opening) else opening.result()
            return (
                zlib.crc32(opened.head[:_NAME_BYTES])
                if isinstance(opened, SpooledShard) and opened.head
                else None
            )

        def length() -> int | None:
            found = None if urls.protocol(wanted.shard.url) else catalog()
            return final_count[0] if final_count else None if found is None else found.count

        return OpenShard(
            islice(items, skipped, None) if skipped else items, cache(contents), length, cache(start)
        )

    def count(self, shard: Shard) -> tuple[int, ShardError | None]:
        """Count a shard's samples. If that ends with an error, return it with the count so far."""
        count = 0
        try:
            with self._log.naming(shard.url):
                opening = self._opener.open(as_indexed_for(self._opener.shard_format, shard))
                for _ in self._opener.samples(opening):
                    count += 1
                if (damage := opening.result().catalog.damage) and Drops.BAD_ITEMS not in self._node.drops:
                    raise damage
        except ShardError as error:
            return count, error
        return count, None

    def _known_catalog(self, opening: Future[OpenedShard]) -> Catalog | None:
        if self._opener.fails_to_open(opening):
            return None  # a failure is raised when the shard's turn comes
        opened = opening.result()
        return None if isinstance(opened, SpooledShard) else opened.catalog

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
        with self._log.naming(url):
            opened = self._opener.wait(opening)
            if not isinstance(opened, SpooledShard) and self._node.info.kind is Kind.SAMPLES:
                if isinstance(opened, LocalShard):
                    pages = self._pages(opened.catalog, opened.store, first_uid, url, source)
                else:
                    pages = self._remote_pages(opened, first_uid, url, source)
                for length, items in pages:
                    count += length
                    if choices is None or any(chosen := list(islice(choices, length))):
                        given, self._log.guard.misses = True, 0
                        yield items if choices is None else compress(items, chosen)
            else:
                for count, (key, store, fields) in enumerate(self._opener.samples(opening), 1):
                    if choices is None or next(choices):
                        given, self._log.guard.misses = True, 0
                        store = store if choices is None else self._compactor(store, fields.values())
                        yield ((first_uid + count - 1, (url, key, *source), StoredSample, (store, fields)),)
        note_count(count)
        if not self._opener.shard_format.loses_stray_files():
            opened.catalog.stray_files.clear()
        self._log.finish(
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
