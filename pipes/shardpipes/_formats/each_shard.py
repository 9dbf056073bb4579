"""Reading shards one after another, outside any graph, to index, check or inspect them."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

from shardpipes._formats.catalog import Catalog
from shardpipes._formats.folder_rule import stray_damage
from shardpipes._formats.opener import OPEN_AHEAD, ShardOpener
from shardpipes._formats.registry import format_of
from shardpipes._formats.routes import OpenedShard, ReadOptions
from shardpipes._formats.rows.row_format import RowFormat, open_alone
from shardpipes._formats.shard_format import Samples, errors_name_shard
from shardpipes._io.thread_pool import concurrently
from shardpipes._io.urls import Shard


def each_shard(
    shards: list[Shard], whole_shards: bool | None = True
) -> Iterator[tuple[Shard, Samples, OpenedShard]]:
    """Yield each shard with an iterator over its samples, and with its opened form.

    A shard is read in the format that its name suggests. Read all of its samples before asking for the next
    shard. Damage is not raised: it is in the opened shard's catalog once the samples have been read.
    """
    options = ReadOptions(whole_shards=whole_shards)
    for shard_format, same_format in groupby(shards, lambda shard: format_of(shard.url)):
        opener = ShardOpener(replace(shard_format, with_checksums=True), 1, options)
        opening = ((shard, opener.open(shard)) for shard in same_format)
        with contextlib.closing(opener):
            waiting = deque(islice(opening, OPEN_AHEAD))
            while waiting:
                shard, future = waiting.popleft()
                waiting.extend(islice(opening, 1))
                with errors_name_shard(shard):
                    opened = future.result()
                yield shard, _samples(opener, shard, future), opened


def catalogs_of(shards: list[Shard]) -> Iterator[tuple[Shard, Catalog, bool]]:
    """Yield each shard with what an index records of it, and whether those offsets fit its stored bytes."""
    for shard_format, same_format in groupby(shards, lambda shard: format_of(shard.url)):
        if isinstance(shard_format, RowFormat):
            while some := list(islice(same_format, OPEN_AHEAD)):
                yield from concurrently(partial(_catalog_of_rows, shard_format), some)
            continue
        for shard, samples, opened in each_shard(list(same_format)):
            catalog = Catalog()
            catalog.add((key, fields) for key, _, fields in samples)
            catalog.end, catalog.damage = (
                opened.catalog.end,
                opened.catalog.damage or stray_damage(opened.catalog),
            )
            if catalog.damage is not None:
                catalog.damage.url = shard.url
            yield shard, catalog, opened.seekable


def _catalog_of_rows(row_format: RowFormat, shard: Shard) -> tuple[Shard, Catalog, bool]:
    with errors_name_shard(shard):
        catalog = row_format.catalog(file := open_alone(shard))
    if catalog.damage is not None:
        catalog.damage.url = shard.url
    return shard, catalog, file.size is not None


def _samples(opener: ShardOpener, shard: Shard, future: Future[OpenedShard]) -> Samples:
    with errors_name_shard(shard):
        yield from opener.samples(future)
    if damage := future.result().catalog.damage:
        damage.url = shard.url
