"""Samples of an indexed remote shard, whose bytes are downloaded only when a stage needs them."""

from __future__ import annotations

import weakref
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import Unfetched
from shardpipes._io.disk.spool import Segment, Spool, Tick, wait_for
from shardpipes._io.range_download import download_range
from shardpipes._io.remote.source import Source
from shardpipes._io.stores import CHECKED_BYTES, ByteRange, LocalCopy
from shardpipes._io.thread_pool import ThreadPool

_MIN_DENSITY = 1 / 3
"""One request spans several members while at least this share of its bytes is wanted."""
_MAX_GAP = 3 * CHECKED_BYTES
"""Fields at most this many bytes apart are fetched together, which allows for padding and metadata."""
_CHEAP_GAP = 32 << 10
"""Downloading this many bytes that are not wanted costs far less than another request."""
_BLOCK_SEGMENTS = 4
"""A block holds about this many spool segments' worth of samples."""
_MIN_WINDOW = 64 << 10
"""The first downloads of a pass take in the samples of a window of this many bytes."""


@dataclass
class SampleDownloader:
    """The download threads and counters that all the shards of one pass share."""

    threads: ThreadPool
    tick: Tick
    stored_size: Callable[[Any], Any]
    """This function maps the sizes of fields to the numbers of bytes that they take up in their shard."""
    delivered: int = 0
    """The bytes of the samples that have been waited for so far.

    Requests grow with this count. If they started large, the first batch after a shuffle would have to wait
    for a whole buffer to download.
    """


@dataclass
class _Block:
    """A run of neighbouring samples of one shard. A request never covers more than one block."""

    source: Source
    spool: Spool
    downloader: SampleDownloader
    samples: list[weakref.ref[RemoteSample]] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """The position of each sample, as the total size of the samples before it in the block."""
    fetched: list[int] = field(default_factory=list)
    """The sorted shard offsets at which earlier requests started. See `merge_ranges`."""


class RemoteSamples:
    """Makes the stores of one shard's samples, in their order, without downloading anything."""

    def __init__(self, source: Source, spool: Spool, downloader: SampleDownloader) -> None:
        self._block = _Block(source, spool, downloader)
        # A block this size fills whole segments, whose files can be reused, and leaves a small remainder.
        self._block_limit = _BLOCK_SEGMENTS * spool.segment_size + CHECKED_BYTES
        self._block_size = 0

    def of_page(self, places: NDArray[np.int64], field_counts: NDArray[np.int64]) -> Iterator[RemoteSample]:
        """Yield the stores of the next samples. `places` has a row for each field of each of them.

        A store is made only when it is asked for, because every store that exists counts as wanted.
        """
        first_rows = np.concatenate([[0], field_counts.cumsum()])
        sizes = np.concatenate([[0], self._block.downloader.stored_size(places[:, 1]).cumsum()])
        for size, ranges in zip(
            np.diff(sizes[first_rows]).tolist(), _ranges(places, first_rows), strict=True
        ):
            if self._block_size >= self._block_limit:
                self._block, self._block_size = replace(self._block, samples=[], starts=[], fetched=[]), 0
            sample = RemoteSample(self._block, ranges, self._block_size, size)
            self._block.samples.append(weakref.ref(sample))
            self._block.starts.append(self._block_size)
            self._block_size += size
            yield sample


def _ranges(places: NDArray[np.int64], first_rows: NDArray[np.int64]) -> Iterator[list[tuple[int, int]]]:
    """Give the byte ranges that each sample needs. Fields that follow each other closely share a range."""
    starts, stops = places[:, 0] - CHECKED_BYTES, places[:, 0] + places[:, 1]
    gaps = starts[1:] - stops[:-1]
    is_boundary = np.concatenate([[True], (gaps < 0) | (gaps > _MAX_GAP), [True]])
    is_boundary[first_rows] = True
    boundaries = is_boundary.nonzero()[0]
    starts, stops = starts[boundaries[:-1]].clip(0), stops[boundaries[1:] - 1].clip(1)  # none may be empty
    ranges = list(zip(starts.tolist(), stops.tolist(), strict=True))
    return map(ranges.__getitem__, starmap(slice, pairwise(boundaries.searchsorted(first_rows).tolist())))


class _HeldSegments:
    """Keeps alive the segments that hold some samples. `span` is set once they have been downloaded."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self.span: LocalCopy | UnfetchedStore = _UNFETCHED


class RemoteSample:
    """The store of one sample of an indexed remote shard.

    Reading it raises `Unfetched` until `wait` has returned. Its download also fetches the neighbouring
    samples that are still referenced, which are those that no stage has dropped. `ranges` lists the `(start,
    stop)` byte ranges of the shard that the sample needs.
    """

    __slots__ = ("__weakref__", "_block", "_held", "_start", "ranges", "size")

    def __init__(self, block: _Block, ranges: list[tuple[int, int]], start: int, size: int) -> None:
        self._block = block
        self._start = start
        self._held: _HeldSegments | None = None
        self.ranges = ranges
        self.size = size

    @property
    def source(self) -> Source:
        return self._block.source

    @property
    def segments(self) -> list[Segment]:
        """The spool segments that this sample keeps alive. The list is empty until it has been downloaded."""
        return [] if self._held is None or self._held.span is _UNFETCHED else self._held.segments

    def request(self, needed: bool) -> bool:
        """Start the download, and return whether it has started.

        If the spool is short of room, this waits when the sample is `needed` now, and otherwise returns
        false.
        """
        if self._held or self._fetch(self._neighbours(), 0.5):
            return True
        # The spool is short of room. Fetching samples one by one takes more requests but less space.
        # Small ones would fill it with thousands of files, so they wait until their neighbours fit.
        return (needed or self.size > _CHEAP_GAP) and self._fetch([self], None if needed else 0.75)

    def wait(self, size: int | None = None) -> None:
        """Block until the sample has been downloaded, starting the download if necessary."""
        self._block.downloader.delivered += self.size if size is None else size
        if self._held is None:
            self.request(needed=True)
        assert self._held is not None
        if self._held.span is _UNFETCHED:
            for segment in self._held.segments:
                wait_for(segment.filled, self._block.downloader.tick)
                if segment.error is not None:
                    raise segment.error
            self._held.span = LocalCopy(
                tuple([(s.path, s.start, s.start + s.size) for s in self._held.segments])
            )

    def read_fields(self, places: Iterable[ByteRange]) -> list[bytes]:
        return (self._held.span if self._held else _UNFETCHED).read_fields(places)

    def __reduce__(self) -> tuple[Any, ...]:
        return (self._held.span if self._held else _UNFETCHED).__reduce__()

    def _neighbours(self) -> list[RemoteSample]:
        """Return the live samples in this sample's window of the block that have not been requested yet."""
        block = self._block
        window = max(_MIN_WINDOW, 2 << block.downloader.delivered.bit_length())
        start = self._start // window * window
        near = block.samples[bisect_left(block.starts, start) : bisect_left(block.starts, start + window)]
        return [sample for ref in near if (sample := ref()) and sample._held is None]

    def _fetch(self, group: list[RemoteSample], share: float | None) -> bool:
        """Start to download a group of samples if they fit in `share` of the spool's budget.

        Return whether they fit. If `share` is `None`, wait for room instead.
        """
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
        # Samples that lie in the same segments share one `_HeldSegments`, and so one `LocalCopy`.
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


class PartOfSample(NamedTuple):
    """The download of a few of the bytes that a `RemoteSample` stands for, such as one of its documents."""

    whole: RemoteSample
    size: int

    def request(self, needed: bool) -> bool:
        return self.whole.request(needed)

    def wait(self) -> None:
        self.whole.wait(self.size)


class UnfetchedStore:
    """Stands in for a store whose bytes are not available yet. Reading it raises `Unfetched`."""

    def read_fields(self, places: Iterable[ByteRange]) -> list[bytes]:
        raise Unfetched

    def __reduce__(self) -> tuple[Any, ...]:
        return UnfetchedStore, ()


_UNFETCHED = UnfetchedStore()


def _download(source: Source, segments: list[Segment], block: weakref.ref[_Block]) -> None:
    if block():  # otherwise the pass ended while this job was queued
        download_range(source, segments)


def merge_ranges(members: list[tuple[int, int]], fetched: list[int]) -> list[tuple[int, int]]:
    """Merge sorted `(start, stop)` byte ranges into fewer and larger ranges to request.

    A gap of up to `_MAX_GAP` bytes is always bridged. A larger gap is bridged if it is cheap or enough of
    the merged range is wanted, provided that no earlier request starts in it. `fetched` holds the sorted
    starts of those requests.
    """
    ranges: list[tuple[int, int]] = []
    wanted = 0
    for start, stop in members:
        wanted += stop - start
        first, last = ranges[-1] if ranges else (-1, -1)
        is_bridged = start - last <= _MAX_GAP or (
            (start - last <= _CHEAP_GAP or wanted >= (stop - first) * _MIN_DENSITY)
            and bisect_left(fetched, last) == bisect_left(fetched, start)
        )
        if ranges and is_bridged:
            ranges[-1] = first, max(stop, last)
        else:
            ranges.append((start, stop))
            wanted = stop - start
    return ranges
