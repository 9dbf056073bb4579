"""Samples of an indexed remote shard. They are references to nothing local until somebody needs them."""

from __future__ import annotations

import weakref
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardpipes._errors import Unfetched
from shardpipes._io.disk.spool import Segment, Spool, Tick, fill_in_turn, wait_for
from shardpipes._io.remote.source import Source
from shardpipes._io.stores import CHECKED_BYTES, Fields, Place, Span
from shardpipes._io.thread_pool import ThreadPool

_LEAST_DENSITY = 1 / 3
"""One request spans several members while at least this share of its bytes is wanted."""
_OVERHEAD = 3 * CHECKED_BYTES
"""Fields with no more than this between them are neighbours. It allows for padding and metadata."""
_BLOCK_SEGMENTS = 4
_FIRST_REACH = 64 << 10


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
    fetcher: SampleDownloader
    samples: list[weakref.ref[RemoteSample]] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """Of the samples, counted from the block's."""
    fetched: list[int] = field(default_factory=list)
    """Where earlier requests start. No later one spans them."""


def remote_samples(
    source: Source, spool: Spool, fetcher: SampleDownloader, rows: Iterable[tuple[str, Fields]]
) -> Iterator[tuple[str, RemoteSample, Fields]]:
    block, size, most = _Block(source, spool, fetcher), 0, _BLOCK_SEGMENTS * spool.step
    for key, fields in rows:
        if size >= most + CHECKED_BYTES:  # whole segments, whose files can be reused, and a small rest
            block, size = _Block(source, spool, fetcher), 0
        sample = RemoteSample(block, fields, size)
        block.samples.append(weakref.ref(sample))
        block.starts.append(size)
        size += sample.size
        yield key, sample, fields


class _Held:
    """The segments that some samples are in."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self.span: Span | Absent = _ABSENT


class RemoteSample:
    """A store. A request brings along the neighbours that are still alive: that no stage has dropped."""

    __slots__ = ("__weakref__", "_block", "_held", "_start", "size", "stretches")

    def __init__(self, block: _Block, fields: Fields, start: int) -> None:
        self._block = block
        self._start = start
        self._held: _Held | None = None
        self.stretches: list[tuple[int, int]] = []
        self.size = 0
        first = last = -_OVERHEAD - 1
        for offset, size, _ in fields.values():
            self.size += block.fetcher.stored_size(size)
            if 0 <= offset - CHECKED_BYTES - last <= _OVERHEAD:
                self.stretches.pop()
            else:
                first = max(offset - CHECKED_BYTES, 0)
            last = offset + size or 1  # a request cannot be empty
            self.stretches.append((first, last))

    @property
    def source(self) -> Source:
        return self._block.source

    @property
    def segments(self) -> list[Segment]:
        """Those that it keeps, once it has been downloaded."""
        return [] if self._held is None or self._held.span is _ABSENT else self._held.segments

    def request(self, needed: bool) -> bool:
        """Start the download. Unless it is `needed` now, that depends on room in the spool."""
        if self._held or self._fetch(self._neighbours(), 0.5):
            return True
        return self._fetch([self], None if needed else 0.75)  # short of room: more requests, for less

    def wait(self) -> None:
        self._block.fetcher.delivered += self.size
        if self._held is None:
            self.request(needed=True)
        assert self._held is not None
        if self._held.span is _ABSENT:
            for segment in self._held.segments:
                wait_for(segment.filled, self._block.fetcher.tick)
                if segment.error is not None:
                    raise segment.error
            self._held.span = Span(tuple([(s.path, s.start, s.start + s.size) for s in self._held.segments]))

    def members(self, places: Iterable[Place]) -> list[bytes]:
        return (self._held.span if self._held else _ABSENT).members(places)

    def __reduce__(self) -> tuple[Any, ...]:
        return (self._held.span if self._held else _ABSENT).__reduce__()

    def _neighbours(self) -> list[RemoteSample]:
        block = self._block
        reach = max(_FIRST_REACH, 2 << block.fetcher.delivered.bit_length())
        start = self._start // reach * reach
        near = block.samples[bisect_left(block.starts, start) : bisect_left(block.starts, start + reach)]
        return [sample for alive in near if (sample := alive()) and sample._held is None]

    def _fetch(self, group: list[RemoteSample], share: float | None) -> bool:
        block, spool = self._block, self._block.spool
        wanted = sorted([stretch for sample in group for stretch in sample.stretches])
        requests = [
            [(at, min(at + spool.step, stop)) for at in range(start, stop, spool.step)]
            for start, stop in merged(wanted, block.fetched)
        ]
        stretches = [stretch for request in requests for stretch in request]
        segments = (
            spool.demand(stretches, block.fetcher.tick) if share is None else spool.offer(stretches, share)
        )
        if segments is None:
            return False
        starts = [start for start, _ in stretches]
        shared: dict[tuple[range, ...], _Held] = {}
        for sample in group:
            key = tuple(
                [range(bisect_right(starts, a) - 1, bisect_left(starts, b)) for a, b in sample.stretches]
            )
            if key not in shared:
                shared[key] = _Held([segments[number] for number in sorted(set().union(*key))])
            sample._held = shared[key]
        remaining = iter(segments)
        for request in requests:
            insort(block.fetched, request[0][0])
            own = [next(remaining) for _ in request]
            block.fetcher.threads.submit(partial(_download, block.source, own, weakref.ref(block)))
        return True


class Absent:
    def members(self, places: Iterable[Place]) -> list[bytes]:
        raise Unfetched

    def __reduce__(self) -> tuple[Any, ...]:
        return Absent, ()


_ABSENT = Absent()


def _download(source: Source, segments: list[Segment], block: weakref.ref[_Block]) -> None:
    if block():  # else the pass has ended while this waited
        fill_in_turn(segments, source.chunks(segments[0].start, segments[-1].start + segments[-1].room))


def merged(members: list[tuple[int, int]], fetched: list[int]) -> list[tuple[int, int]]:
    stretches: list[tuple[int, int]] = []
    wanted = 0
    for start, stop in members:
        wanted += stop - start
        first, last = stretches[-1] if stretches else (-1, -1)
        dense = wanted >= (stop - first) * _LEAST_DENSITY and bisect_left(fetched, last) == bisect_left(
            fetched, start
        )
        if stretches and (start - last <= _OVERHEAD or dense):
            stretches[-1] = first, max(stop, last)
        else:
            stretches.append((start, stop))
            wanted = stop - start
    return stretches
