"""Downloads that are read in order while they arrive in the spool, and read-ahead across several of them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial

from shardpipes._io.compression import ChunkReader
from shardpipes._io.disk.spool import SEGMENTS_PER_REQUEST, Segment, Spool, Tick, wait_for
from shardpipes._io.remote.source import Chunks
from shardpipes._io.stores import ByteRange, LocalCopy, OpenFile, first_byte_needed
from shardpipes._io.thread_pool import ThreadPool

_READ_AHEAD_SHARE = 0.5
"""Read-ahead stops at this share of the budget, and leaves the rest for what is needed now."""
_MAX_AHEAD = 64
_AHEAD_WHEN_ALL_IS_NEEDED = 16


class SpooledDownload:
    """A shard that is being downloaded into consecutive spool segments.

    One thread requests and reads the segments, and other threads fill them. The reader sets `all_is_needed`
    if it will read to the end, which lets the download run further ahead.
    """

    def __init__(self, spool: Spool, cancel: threading.Event, size: int | None) -> None:
        self.size = size
        self.requested = self.reached = 0
        """The number of segments that have been requested, and the number that the reader has reached."""
        self.failure: Exception | None = None
        """The error that ended the download. It is set only once it has cut a read short."""
        self.cancel = cancel
        self.all_is_needed = False
        self.tick: Tick = bool
        self._spool = spool
        self._segment_size = spool.segment_size
        self._segments: dict[int, Segment] = {}
        self._released = 0
        self._final: Segment | None = None
        """The segment in which the shard ends or the download failed, once the reader has reached it."""
        self._file: tuple[Segment, OpenFile] | None = None
        self._spans: dict[tuple[tuple[int, int], ...], LocalCopy] = {}

    @property
    def exhausted(self) -> bool:
        """Whether every segment of the shard has been requested."""
        raise NotImplementedError

    def _start(self, segments: list[Segment]) -> None:
        """Start to fill newly allocated segments on another thread."""
        raise NotImplementedError

    def request(self, share: float | None, count: int = 1) -> bool:
        """Request the next `count` segments if they fit in `share` of the spool's budget.

        Return whether any were requested. If `share` is `None`, wait for room.
        """
        step = self._segment_size
        stop = min((self.requested + count) * step, self.size or sys.maxsize)
        ranges = [(at, min(at + step, stop)) for at in range(self.requested * step, stop, step)]
        if share is None:
            segments: list[Segment] | None = self._spool.allocate(ranges, self.tick)
        else:
            segments = self._spool.try_allocate(ranges, share)
        if segments:
            self._segments.update(enumerate(segments, self.requested))
            self.requested += len(segments)
            self._start(segments)
        return bool(segments)

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes at `offset` once they arrive, or fewer at the shard's end or a failure."""
        stop = offset + size
        while self._final is None and self.reached * self._segment_size < stop:
            self._advance()
        if self._final is not None and stop > (end := self._final.start + self._final.size):
            self.failure, stop = self._final.error, end
        if offset >= stop:
            return b""
        data = b""
        for number in range(offset // self._segment_size, (stop - 1) // self._segment_size + 1):
            segment = self._segments[number]
            if self._file is None or self._file[0] is not segment:
                self._file = segment, OpenFile(segment.path)
            start = max(offset, segment.start)
            data += self._file[1].read(start - segment.start, min(stop, segment.start + segment.size) - start)
        return data

    def span(self, places: Iterable[ByteRange]) -> LocalCopy:
        """Return a store for these places, which keeps their segments alive."""
        step = self._segment_size
        key = tuple(
            [(first_byte_needed(place) // step, (place[0] + place[1] - 1) // step) for place in places]
        )
        if key not in self._spans:
            numbers = {number for first, last in key for number in range(first, last + 1)}
            held = [self._segments[number] for number in sorted(numbers)]
            self._spans[key] = LocalCopy(tuple((s.path, s.start, s.start + s.size) for s in held), held)
        return self._spans[key]

    def release_before(self, offset: int) -> None:
        """Drop the segments that end at or before `offset`. Those that a store refers to stay alive."""
        while self._released < offset // self._segment_size:
            del self._segments[self._released]
            self._released += 1
            self._spans.clear()

    def close(self) -> None:
        """Cancel the download and drop its segments. The stores that `span` has returned stay readable."""
        self.cancel.set()
        self._segments.clear()
        self._spans.clear()
        self._final = self._file = None

    def _advance(self) -> None:
        """Move the reader to the next segment, and wait until that segment is filled."""
        if self.requested == self.reached:
            self.request(None)
        while self.all_is_needed and not self.exhausted:
            ahead = self.requested - self.reached
            if ahead > _AHEAD_WHEN_ALL_IS_NEEDED or not self.request(1, SEGMENTS_PER_REQUEST):
                break
        segment = self._segments[self.reached]
        self.reached += 1
        self.tick()
        wait_for(segment.filled, self.tick)
        if segment.error or segment.size < self._segment_size or segment.start + segment.size == self.size:
            self._final = segment


class RangedDownload(SpooledDownload):
    """A download that makes one range request for every few segments.

    Several ranges can arrive at once, and no connection sits idle while it waits for the reader.
    """

    def __init__(
        self,
        spool: Spool,
        cancel: threading.Event,
        size: int,
        fetch: Callable[[list[Segment]], None],
        threads: ThreadPool,
    ) -> None:
        super().__init__(spool, cancel, size)
        self._fetch = fetch
        self._threads = threads

    @property
    def exhausted(self) -> bool:
        return self.requested * self._segment_size >= (self.size or 0)

    def _start(self, segments: list[Segment]) -> None:
        self._threads.submit(partial(self._fetch, segments))


class StreamedDownload(SpooledDownload):
    """A download of unknown size, whose segments one thread fills from one stream."""

    def __init__(self, spool: Spool, cancel: threading.Event, chunks: Chunks) -> None:
        super().__init__(spool, cancel, None)
        self._stream = ChunkReader(chunks)
        self._threads = ThreadPool(1)

    @property
    def exhausted(self) -> bool:
        return self._stream.ended

    def close(self) -> None:
        super().close()
        self._threads.submit(self._stream.close)

    def _start(self, segments: list[Segment]) -> None:
        for segment in segments:
            self._threads.submit(partial(segment.fill, self._stream.take(segment.capacity)))


def read_ahead(downloads: list[SpooledDownload], width: int, consumed: int) -> None:
    """Request segments ahead of the reader, evenly over the first `width` downloads that have any left.

    The allowance grows with the number of segments `consumed` so far, so that a peek at a few samples
    downloads little.
    """
    allowance = max(2 * width, min(max(consumed + 2, 4 * consumed - 10), max(_MAX_AHEAD, 6 * width)), 3)
    count = max(1, min(allowance // (2 * width), allowance // 4, SEGMENTS_PER_REQUEST))
    ahead = sum(download.requested - download.reached for download in downloads)
    while ahead + count <= allowance:
        unfinished = [download for download in downloads if not download.exhausted]
        # The end of a stream is not known in advance, so the streams that come next start early.
        upcoming = unfinished[width : width + 2] if consumed > 1 else []
        candidates = unfinished[:width] + [download for download in upcoming if download.size is None]
        download = min(candidates, key=lambda download: download.requested - download.reached, default=None)
        if download is None or not download.request(_READ_AHEAD_SHARE, count):
            return
        ahead += count
