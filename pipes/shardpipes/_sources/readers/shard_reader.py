"""Opening each shard of a pass, and making items of its samples."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from itertools import compress, count, groupby, islice
from operator import attrgetter
from typing import TypeAlias

import numpy as np

from shardpipes._formats.catalog import PAGE_SAMPLES, Catalog, FieldNames, PageArrays, places_in
from shardpipes._formats.opener import ShardOpener
from shardpipes._formats.registry import format_of
from shardpipes._formats.routes import IndexedRemoteShard, LocalShard, OpenedShard, SpooledShard
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._graph.stage import Drops
from shardpipes._io import urls
from shardpipes._io.compaction import Compactor
from shardpipes._io.stores import stale_index
from shardpipes._io.urls import Shard
from shardpipes._model.blocks import Items
from shardpipes._model.item import Item
from shardpipes._model.reference_table import Heading, Names, References, widened
from shardpipes._model.references import PackedSample, RemoteRecord, StoredSample
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._model.stream_info import Kind
from shardpipes._order.interleave import OpenShard
from shardpipes._runtime.node import Node
from shardpipes._sources.readers.shard_log import ShardLog

_NAME_BYTES = 100
_CATALOG_PAGES_AT_A_TIME = 8
_PAGE_BYTES = 32 << 10
"""Samples that are still arriving are taken only so far ahead, which delays nothing and wastes no request."""

Choices: TypeAlias = Iterator[bool] | None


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
        self._in_sections: dict[str, Future[OpenedShard]] = {}

    def close(self) -> None:
        self._opener.close()

    def start(self, first_uid: int, wanted: ShardSlice, skipped: int) -> OpenShard:
        """Begin to open a shard. Its samples, less the first `skipped`, are read when they are asked for."""
        if wanted.section is None:
            opening = self._opener.open(as_indexed_for(self._opener.shard_format, wanted.shard))
        else:
            if (url := wanted.shard.url) not in self._in_sections:
                self._in_sections[url] = self._opener.open(wanted.shard, in_sections=True)
            opening, first_uid = self._in_sections[url], first_uid + wanted.section.start
        final_count: list[int] = []
        pages = self._pages(first_uid, wanted, skipped, opening, final_count.append)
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
            if wanted.section is not None:
                return wanted.shard.samples
            found = None if urls.protocol(wanted.shard.url) else catalog()
            return final_count[0] if final_count else None if found is None else found.count

        return OpenShard(pages, cache(contents), length, cache(start))

    def counts(self, shard: Shard) -> Iterator[int]:
        """Go through a shard, and give the number of its samples so far."""
        with self._log.naming(shard.url):
            opening = self._opener.open(as_indexed_for(self._opener.shard_format, shard))
            yield from (count for count, _ in enumerate(self._opener.samples(opening), 1))
            if (damage := opening.result().catalog.damage) and Drops.BAD_ITEMS not in self._node.drops:
                raise damage

    def _known_catalog(self, opening: Future[OpenedShard]) -> Catalog | None:
        if self._opener.fails_to_open(opening):
            return None  # a failure is raised when the shard's turn comes
        opened = opening.result()
        return None if isinstance(opened, SpooledShard) else opened.catalog

    def _pages(
        self,
        first_uid: int,
        wanted: ShardSlice,
        skipped: int,
        opening: Future[OpenedShard],
        note_count: Callable[[int], None],
    ) -> Iterator[Items]:
        names, choices, given = Names(wanted.shard.url, wanted.source), wanted.choices(), False
        numbers = count()  # it ends up at the number of samples that the shard has
        with self._log.naming(names.url):
            opened = _section_of(self._opener.wait(opening), wanted)
            if isinstance(opened, LocalShard) and self._node.info.kind is Kind.SAMPLES:
                pages, numbers = _references(opened, names, first_uid, choices), count(opened.catalog.count)
            elif isinstance(opened, IndexedRemoteShard) and self._node.info.kind is Kind.SAMPLES:
                pages = _small_pages(self._remote(opened, names, first_uid, choices))
                numbers = count(opened.catalog.count)
            else:
                pages = _small_pages(self._arriving(opening, names, first_uid, choices, numbers))
            for page in pages:
                if len(page):
                    given, self._log.guard.misses = True, 0
                skipped, page = max(skipped - len(page), 0), page[skipped:]
                yield page
                del page  # its bytes may leave the spool
        note_count(samples := next(numbers))
        if not self._opener.shard_format.loses_stray_files():
            opened.catalog.stray_files.clear()
        shard = as_indexed_for(self._opener.shard_format, wanted.shard)
        self._log.finish(shard, opened.catalog, samples, given)

    def _arriving(
        self,
        opening: Future[OpenedShard],
        names: Names,
        first_uid: int,
        choices: Choices,
        numbers: Iterator[int],
    ) -> Iterator[tuple[Item, int]]:
        """Give the wanted samples as a scan finds them, each with its size."""
        stored_size = self._opener.shard_format.stored_size
        for (key, store, fields), number in zip(self._opener.samples(opening), numbers, strict=False):
            if choices is None or next(choices):
                store = store if choices is None else self._compactor(store, fields.values())
                size = sum([stored_size(place[1]) for place in fields.values()])
                yield (first_uid + number, names.origin(key), StoredSample, (store, fields)), size

    def _remote(
        self, opened: IndexedRemoteShard, names: Names, first_uid: int, choices: Choices
    ) -> Iterator[tuple[Item, int]]:
        """The same for a remote shard that has an index. Each sample has a store of its own."""
        stores, uids = self._opener.remote_samples(opened), count(first_uid)
        for keys, layouts, numbers, records in opened.catalog.columns():
            rows = zip(stores.of_page(*places_in(records)), keys, numbers, records, uids, strict=False)
            for store, key, layout, record, uid in rows if choices is None else compress(rows, choices):
                yield (uid, names.origin(key), RemoteRecord, (store, layouts[layout], record)), store.size


def _section_of(opened: OpenedShard, wanted: ShardSlice) -> OpenedShard:
    if wanted.section is None:
        return opened
    catalog, (start, total) = opened.catalog, wanted.section
    if catalog.damage or catalog.count != total or len(catalog.pages) != -(-total // PAGE_SAMPLES):
        raise stale_index()
    return replace(opened, catalog=catalog.part(start, wanted.shard.samples or 0))


def _references(opened: LocalShard, names: Names, first_uid: int, choices: Choices) -> Iterator[Items]:
    headings: list[Heading] = []

    @cache
    def place_of(layout: FieldNames, numbers_in_a_place: int) -> int:
        own = names._replace(record_length=numbers_in_a_place * len(layout))
        headings.append(Heading(own, PackedSample(opened.store, layout)))
        return len(headings) - 1

    start = 0
    for some in _neighbours(opened.catalog.arrays()):
        places = [[place_of(layout, page.numbers_in_a_place) for layout in page.layouts] for page in some]
        is_mixed = len(headings) > 1
        which = (
            np.concatenate([np.take(one, page.which) for one, page in zip(places, some, strict=True)])
            if is_mixed
            else 0
        )
        rows = np.concatenate(widened([page.rows for page in some]))
        found = References.of_shard(
            headings, which, first_uid, np.arange(start, start := start + len(rows)), rows
        )
        found = found if choices is None else found.taken(np.fromiter(choices, bool, len(found)).nonzero()[0])
        page = list(found) if some[0].is_wide else found  # it would widen a shuffle's whole buffer
        some.clear()
        del rows, found
        yield page


def _neighbours(pages: Iterator[PageArrays]) -> Iterator[list[PageArrays]]:
    for is_wide, alike in groupby(pages, attrgetter("is_wide")):
        while some := list(islice(alike, 1 if is_wide else _CATALOG_PAGES_AT_A_TIME)):
            yield some


def _small_pages(samples: Iterator[tuple[Item, int]]) -> Iterator[Items]:
    """Gather samples up to `_PAGE_BYTES`. An error comes after the samples that precede it."""
    page, total = [], 0
    try:
        for item, size in samples:
            page.append(item)
            del item
            if (total := total + size) >= _PAGE_BYTES:
                yield page
                page, total = [], 0
    except Exception:
        yield page
        raise
    yield page
