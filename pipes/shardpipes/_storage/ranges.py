"""Samples of an indexed remote shard. They are references to nothing local until somebody needs them."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from shardpipes._errors import Unfetched
from shardpipes._storage.catalog import Fields
from shardpipes._storage.crew import Crew
from shardpipes._storage.disk.spool import Segment, Spool, Tick, wait_for
from shardpipes._storage.files import Span
from shardpipes._storage.remote.source import Source
from shardpipes._storage.tar import BLOCK

_LEAST_DENSITY = 1 / 3
"""One request spans several members while at least this share of its bytes is wanted."""
_OVERHEAD = 3 * BLOCK  # padding, and an extended header


class Ranges:
    def __init__(self, source: Source, spool: Spool, crew: Crew, tick: Tick) -> None:
        self.source = source
        self.spool = spool
        self.crew = crew
        self.tick = tick

    def samples(self, rows: Iterable[tuple[str, Fields]]) -> Iterator[tuple[str, RemoteSample, Fields]]:
        neighbours: list[weakref.ref[RemoteSample]] = []
        size, step = 0, self.spool.step
        for key, fields in rows:
            if size >= step:
                neighbours, size = [], 0
            sample = RemoteSample(self, fields, neighbours)
            neighbours.append(weakref.ref(sample))
            size += sample.size
            yield key, sample, fields


class RemoteSample:
    """A store. A request brings along the neighbours that are still alive: that no stage has dropped."""

    __slots__ = ("__weakref__", "_fields", "_neighbours", "_ranges", "_segments", "size")

    def __init__(self, ranges: Ranges, fields: Fields, neighbours: list[weakref.ref[RemoteSample]]) -> None:
        self._ranges = ranges
        self._fields = fields
        self._neighbours = neighbours
        self._segments: list[Segment] = []
        self.size = sum([place[1] + 2 * BLOCK for place in fields.values()])

    def request(self, needed: bool) -> bool:
        """Start the download. Unless it is `needed` now, that depends on room in the spool."""
        if self._segments:
            return True
        ranges, spool = self._ranges, self._ranges.spool
        group = [sample for alive in self._neighbours if (sample := alive()) and not sample._segments]
        segments = spool.offer(_stretches(group), 0.5)
        if segments is None:  # short of room: more requests, for less at a time
            group, stretches = [self], _stretches([self])
            segments = spool.demand(stretches, ranges.tick) if needed else spool.offer(stretches, 0.75)
        if segments is None:
            return False
        for segment in segments:
            ranges.crew.submit(partial(_fetch, ranges.source, weakref.ref(segment)))
        starts = [segment.start for segment in segments]
        for sample in group:
            numbers = {bisect_right(starts, place[0] - BLOCK) - 1 for place in sample._fields.values()}
            sample._segments = [segments[number] for number in sorted(numbers)]
        return True

    def wait(self) -> None:
        self.request(needed=True)
        for segment in self._segments:
            wait_for(segment.filled, self._ranges.tick)
            if segment.error is not None:
                raise segment.error

    def read(self, offset: int, size: int) -> bytes:
        return self._local().read(offset, size)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._local().__reduce__()

    def _local(self) -> Span | _Absent:
        segments = self._segments
        if not segments or not all(segment.filled.done() and not segment.error for segment in segments):
            return _Absent()
        return Span(tuple((s.path, s.start, s.start + s.size) for s in segments))


class _Absent:
    def read(self, offset: int, size: int) -> bytes:
        raise Unfetched

    def __reduce__(self) -> tuple[Any, ...]:
        return _Absent, ()


def _fetch(source: Source, wanted: weakref.ref[Segment]) -> None:
    if segment := wanted():  # else the pass has ended while this waited
        segment.fill(source.chunks(segment.start, segment.start + segment.room))


def _stretches(samples: list[RemoteSample]) -> list[tuple[int, int]]:
    members = sorted({(p[0] - BLOCK, p[0] + p[1]) for sample in samples for p in sample._fields.values()})
    stretches: list[tuple[int, int]] = []
    wanted = 0
    for start, stop in members:
        wanted += stop - start
        if stretches and (
            start - stretches[-1][1] <= _OVERHEAD or wanted >= (stop - stretches[-1][0]) * _LEAST_DENSITY
        ):
            stretches[-1] = stretches[-1][0], max(stop, stretches[-1][1])
        else:
            stretches.append((start, stop))
            wanted = stop - start
    return stretches
