"""Cutting large files into sections, where there are too few files for a good shuffle.

The result follows from the files' bytes alone, and not from where they are or what is cached. Only a tar
needs an index for it.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from shardpipes._errors import Damage, ShardError, shown
from shardpipes._formats.counts import counted_in_the_cache
from shardpipes._formats.registry import format_of
from shardpipes._formats.rows.row_format import open_alone
from shardpipes._formats.shard_format import LEAST_SECTION, ShardFormat, errors_name_shard
from shardpipes._io.thread_pool import concurrently
from shardpipes._io.urls import Shard, protocol

ENOUGH_FILES = 32
LARGE_FILE = 32_768
"""A file with no more samples than this is left whole."""
_SECTIONS = 1024
"""The large files of a list are cut into about so many sections together."""
_MOST_BYTES_TO_COUNT = 2 << 30

_log = logging.getLogger("shardpipes")


class Sections(NamedTuple):
    sizes: dict[int, list[int]]
    """For each file that is cut, by its place in the list, the number of samples in each section."""
    offsets: dict[str, str | None]
    """By URL, the index with which a reader finds a section without reading what precedes it."""


def find_sections(shards: Sequence[Shard], shard_format: ShardFormat) -> Sections:
    def may_be_large(shard: Shard) -> bool:
        own = shard_format.for_shard(shard.url)
        if not own.counts_like(format_of(shard.url)) or shard.damage or protocol(shard.url) == "pipe":
            return False
        with errors_name_shard(shard):
            count = own.estimated_count(shard, LARGE_FILE) if shard.samples is None else shard.samples
            return count > LARGE_FILE and open_alone(shard).size is not None

    def seek_points(shard: Shard) -> list[int]:
        with errors_name_shard(shard), contextlib.suppress(Damage):  # the reader reports that in its place
            return shard_format.for_shard(shard.url).seek_points(shard, ENOUGH_FILES // len(shards))
        return []

    candidates = shards if len(shards) < ENOUGH_FILES else ()
    large = _counted({place: shard for place, shard in enumerate(candidates) if may_be_large(shard)})
    points = dict(zip(large, concurrently(seek_points, large.values()), strict=True))
    points = {place: own for place, own in points.items() if own and own[-1] > LARGE_FILE}
    least = max(sum(own[-1] for own in points.values()) // _SECTIONS, LEAST_SECTION)
    sizes = {
        place: [stop - start for start, stop in pairwise(_spaced(own, least))]
        for place, own in points.items()
    }
    sizes = {place: own for place, own in sizes.items() if len(own) > 1}
    return Sections(sizes, {shards[place].url: large[place].offsets for place in sizes})


def _counted(large: dict[int, Shard]) -> dict[int, Shard]:
    """Count the rows of the texts that have no index, or leave them out if that would take too long."""
    uncounted = {place: shard for place, shard in large.items() if shard.samples is None}
    if sum(shard.size or 0 for shard in uncounted.values()) > _MOST_BYTES_TO_COUNT:
        _log.warning(
            "Files such as %r are large and few, and are shuffled well only with an index. Run `shardpipes "
            "index` on them.",
            shown(next(iter(uncounted.values())).url),
        )
        return {place: shard for place, shard in large.items() if place not in uncounted}
    with contextlib.suppress(ShardError):  # with no place for a cache, `seek_points` counts by itself
        return large | dict(zip(uncounted, counted_in_the_cache(list(uncounted.values())), strict=True))
    return large


def _spaced(points: list[int], least: int) -> Iterator[int]:
    """Give the first and the last point, and some between them that are about `least` apart."""
    latest = -least
    for point in points[:-1]:
        if point - latest >= least and 2 * (points[-1] - point) >= least:
            yield (latest := point)
    yield from points[-1:]
