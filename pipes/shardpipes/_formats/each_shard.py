"""Reading shards one after another, outside any graph, to index, check or inspect them."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import groupby, islice

from shardpipes._errors import ShardError
from shardpipes._formats.opener import OPEN_AHEAD, ShardOpener
from shardpipes._formats.registry import format_of
from shardpipes._formats.routes import OpenedShard, ReadOptions
from shardpipes._formats.shard_format import Samples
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
                with _errors_name_shard(shard):
                    opened = future.result()
                yield shard, _samples(opener, shard, future), opened


def _samples(opener: ShardOpener, shard: Shard, future: Future[OpenedShard]) -> Samples:
    with _errors_name_shard(shard):
        yield from opener.samples(future)
    if damage := future.result().catalog.damage:
        damage.url = shard.url


@contextlib.contextmanager
def _errors_name_shard(shard: Shard) -> Iterator[None]:
    """Add the shard's URL to any `ShardError` that the block raises."""
    try:
        yield
    except ShardError as error:
        error.url = shard.url
        raise
