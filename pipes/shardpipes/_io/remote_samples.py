"""Samples of an indexed remote shard. They are references to nothing local until somebody needs them."""

from __future__ import annotations

import weakref
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardpipes._errors import Unfetched
from shardpipes._io.disk.spool import Segment, Spool, Tick, fill_segments, wait_for
from shardpipes._io.remote.source import Source
from shardpipes._io.stores import CHECKED_BYTES, Fields, Place, Span
from shardpipes._io.thread_pool import ThreadPool

_MIN_DENSITY = 1 / 3
"""One request spans several members while at least this share of its bytes is wanted."""
_MAX_GAP = 3 * CHECKED_BYTES
"""Fields with no more than this between them are neighbours. It allows for padding and metadata."""
_BLOCK_SEGMENTS = 4
_MIN_WINDOW = 64 << 10


@dataclass
class SampleDownloader:
    """What the shards of one pass share."""

    threads: ThreadPool
    tick: Tick
    stored_size: Callable[[int], int]
    """From the size of a field to the number of bytes that it takes in its shard."""
    delivered: int = 0
    """Requests grow with it. After a shuffle, large ones would make the first batch wait for a buffer."""


@dataclass
class _Block:
    """Neighbouring samples, as many as one request may bring."""

    source: Source
    spool: Spool
    downloader: SampleDownloader
    samples: list[weakref.ref[RemoteSample]] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """Of the samples, counted from the block's."""
    fetched: list[int] = field(default_factory=list)
    """Where earlier requests start. No later one spans them."""


def remote_samples(
    source: Source, spool: Spool, downloader: SampleDownloader, rows: Iterable[tuple[str, Fields]]
) -> Iterator[tuple[str, RemoteSample, Fields]]:
    block, size = _Block(source, spool, downloader), 0
    limit = _BLOCK_SEGMENTS * spool.segment_size
    for key, fields in rows:
        if size >= limit + CHECKED_BYTES:  # whole segments, whose files can be reused, and a small rest
            block, size = _Block(source, spool, downloader), 0
        sample = RemoteSample(block, fields, size)
        block.samples.append(weakref.ref(sample))
        block.starts.append(size)
        size += sample.size
        yield key, sample, fields


class _HeldSegments:
    """The segments that some samples are in."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self.span: Span | UnfetchedStore = _UNFETCHED


class RemoteSample:
    """A store. A request brings along the neighbours that are still alive: that no stage has dropped."""

    __slots__ = ("__weakref__", "_block", "_held", "_start", "size", "stretches")

    def __init__(self, block: _Block, fields: Fields, start: int) -> None:
        self._block = block
        self._start = start
        self._held: _HeldSegments | None = None
        self.ranges: list[tuple[int, int]] = []
        self.size = 0
        first = last = -_MAX_GAP - 1
        for offset, size, _ in fields.values():
            self.size += block.downloader.stored_size(size)
            if 0 <= offset - CHECKED_BYTES - last <= _MAX_GAP:
                self.ranges.pop()
            else:
                first = max(offset - CHECKED_BYTES, 0)
            last = offset + size or 1  # a request cannot be empty
            self.ranges.append((first, last))

    @property
    def source(self) -> Source:
        return self._block.source

    @property
    def segments(self) -> list[Segment]:
        """Those that it keeps, once it has been downloaded."""
        return [] if self._held is None or self._held.span is _UNFETCHED else self._held.segments

    def request(self, needed: bool) -> bool:
        """Start the download. Unless it is `needed` now, that depends on room in the spool."""
        if self._held or self._fetch(self._neighbours(), 0.5):
            return True
        return self._fetch([self], None if needed else 0.75)  # short of room: more requests, for less

    def wait(self) -> None:
        self._block.downloader.delivered += self.size
        if self._held is None:
            self.request(needed=True)
        assert self._held is not None
        if self._held.span is _UNFETCHED:
            for segment in self._held.segments:
                wait_for(segment.filled, self._block.downloader.tick)
                if segment.error is not None:
                    raise segment.error
            self._held.span = Span(tuple([(s.path, s.start, s.start + s.size) for s in self._held.segments]))

    def members(self, places: Iterable[Place]) -> list[bytes]:
        return (self._held.span if self._held else _UNFETCHED).members(places)

    def __reduce__(self) -> tuple[Any, ...]:
        return (self._held.span if self._held else _UNFETCHED).__reduce__()

    def _neighbours(self) -> list[RemoteSample]:
        block = self._block
        window = max(_MIN_WINDOW, 2 << block.downloader.delivered.bit_length())
        start = self._start // window * window
        near = block.samples[bisect_left(block.starts, start) : bisect_left(block.starts, start + window)]
        return [sample for ref in near if (sample := ref()) and sample._held is None]

    def _fetch(self, group: list[RemoteSample], share: float | None) -> bool:
        block, spool = self._block, self._block.spool
        tick = block.downloader.tick
        wanted = sorted([byte_range for sample in group for byte_range in sample.ranges])
        requests = [
            [(at, min(at + spool.segment_size, stop)) for at in range(start, stop, spool.segment_size)]
            for start, stop in merge_ranges(wanted, block.fetched)
        ]
        ranges = [byte_range for request in requests for byte_range in request]
        segments = spool.allocate(ranges, tick) if share is None else spool.try_allocate(ranges, share)
        if segments is None:
            return False
        starts = [start for start, _ in ranges]
        shared: dict[tuple[range, ...], _HeldSegments] = {}
        for sample in group:
            key = tuple(
                [range(bisect_right(starts, a) - 1, bisect_left(starts, b)) for a, b in sample.ranges]
            )
            if key not in shared:
                shared[key] = _HeldSegments([segments[number] for number in sorted(set().union(*key))])
            sample._held = shared[key]
        remaining = iter(segments)
        for request in requests:
            insort(block.fetched, request[0][0])
            own = [next(remaining) for _ in request]
            block.downloader.threads.submit(partial(_download, block.source, own, weakref.ref(block)))
        return True


class UnfetchedStore:
    def members(self, places: Iterable[Place]) -> list[bytes]:
        raise Unfetched

    def __reduce__(self) -> tuple[Any, ...]:
        return UnfetchedStore, ()


_UNFETCHED = UnfetchedStore()


def _download(source: Source, segments: list[Segment], block: weakref.ref[_Block]) -> None:
    if block():  # else the pass has ended while this waited
        fill_segments(segments, source.chunks(segments[0].start, segments[-1].start + segments[-1].capacity))


def merge_ranges(members: list[tuple[int, int]], fetched: list[int]) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    wanted = 0
    for start, stop in members:
        wanted += stop - start
        first, last = ranges[-1] if ranges else (-1, -1)
        dense = wanted >= (stop - first) * _MIN_DENSITY
        can_span_gap = dense and bisect_left(fetched, last) == bisect_left(fetched, start)
        if ranges and (start - last <= _MAX_GAP or can_span_gap):
            ranges[-1] = first, max(stop, last)
        else:
            ranges.append((start, stop))
            wanted = stop - start
    return ranges
