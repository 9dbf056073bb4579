"""Downloads that are read in order while they arrive in the spool, and read-ahead across several of them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from shardpipes._io.compression import ChunkReader
from shardpipes._io.disk.spool import SEGMENTS_PER_REQUEST, Segment, Spool, Tick, wait_for
from shardpipes._io.remote.source import Chunks
from shardpipes._io.stores import CHECKED_BYTES, ByteRange, LocalCopy, OpenFile, first_byte_needed
from shardpipes._io.thread_pool import ThreadPool

SMALL_SHARD = 4 << 20
"""A shard of up to this size arrives so soon that nothing is gained by reading a part of it first."""

_READ_AHEAD_SHARE = 0.5
"""Read-ahead stops at this share of the budget, and leaves the rest for what is needed now."""
_HOLDING_SHARE = 0.6
"""A shard that could also be read twice is held whole only within this share of the budget."""
_END_BYTES, _MAX_END_BYTES = 512 << 10, 32 << 20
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
        self._stop = size or sys.maxsize
        """The offset from which the shard has been requested out of turn, or else its end."""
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
        start = self.requested * self._segment_size
        return self._request_range(start, min(start + count * self._segment_size, self._stop), share)

    def _request_range(self, start: int, stop: int, share: float | None) -> bool:
        step = self._segment_size
        ranges = [(at, min(at + step, stop)) for at in range(start, stop, step)]
        if share is None:
            segments: list[Segment] | None = self._spool.allocate(ranges, self.tick)
        else:
            segments = self._spool.try_allocate(ranges, share)
        if segments:
            self._segments.update(enumerate(segments, start // step))
            while self.requested in self._segments:
                self.requested += 1
            self._start(segments)
        return bool(segments)

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes at `offset` once they arrive, or fewer at the shard's end or a failure."""
        stop = offset + size
        while self._final is None and self.reached * self._segment_size < stop:
            self._advance()
        if self._final is not None and stop > (end := self._final.start + self._final.size):
            self.failure, stop = self._final.error, end
        return self._stored_bytes(offset, stop) if offset < stop else b""

    def _stored_bytes(self, offset: int, stop: int) -> bytes:
        data = b""
        for number in range(offset // self._segment_size, (stop - 1) // self._segment_size + 1):
            segment = self._segments[number]
            if self._file is None or self._file[0] is not segment:
                self._file = segment, OpenFile(segment.path)
            start = max(offset, segment.start)
            data += self._file[1].read(start - segment.start, min(stop, segment.start + segment.size) - start)
        return data

    def read_and_release(self, offset: int, size: int) -> bytes:
        """Read for a caller that will not go back by more than a few bytes, and drop what lies before."""
        unwanted = offset - CHECKED_BYTES
        while self._final is None and (arrived := self.reached * self._segment_size) < unwanted:
            self.release_before(arrived)
            self._advance()
        self.release_before(min(unwanted, self.reached * self._segment_size))
        return self.read(offset, size)

    def is_small(self) -> bool:
        return not self.read(SMALL_SHARD, 1) if self.size is None else self.size <= SMALL_SHARD

    def try_to_hold(self) -> bool:
        """Wait until the whole shard has arrived, or return false as soon as the spool is short of room."""
        self.all_is_needed = True
        while self._final is None and (self.requested > self.reached or self.request(_HOLDING_SHARE)):
            self._advance()
        self.all_is_needed = self._final is not None
        return self.all_is_needed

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
            if ahead > _AHEAD_WHEN_ALL_IS_NEEDED or not self.request(_HOLDING_SHARE, SEGMENTS_PER_REQUEST):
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
        self.end_is_needed = False
        self._end_size = min(_END_BYTES, self._segment_size // 2)

    @property
    def exhausted(self) -> bool:
        return self.requested * self._segment_size >= (self.size or 0)

    def request_end(self) -> None:
        """Start to fetch the shard's last bytes out of turn, if the spool has room for reading ahead."""
        if not (self.end_is_needed or self.is_small()):
            self.end_is_needed = True
            self._request_last(self._end_size, _READ_AHEAD_SHARE)

    def longer_and_longer_ends(self) -> Iterator[bytes]:
        """Yield the shard's last bytes, and each time four times as many, while the spool has room."""
        size, stop = self._end_size, self.size or 0
        while size <= min(stop, _MAX_END_BYTES) and self._request_last(size, _HOLDING_SHARE):
            for number in range((stop - size) // self._segment_size, (stop - 1) // self._segment_size + 1):
                wait_for(self._segments[number].filled, self.tick)
                if error := self._segments[number].error:
                    raise error
            yield self._stored_bytes(stop - size, stop)
            size *= 4

    def _request_last(self, size: int, share: float) -> bool:
        """Request the segments of the last `size` bytes, and return false if there is no room for them."""
        start = max(((self.size or 0) - size) // self._segment_size, self.requested) * self._segment_size
        if start < self._stop and self._request_range(start, self._stop, share):
            self._stop = start
        return start >= self._stop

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
    downloads little. What the reader needs of one shard, its end or all of it, it will need of the next too.
    """
    ranged = [download for download in downloads[: 2 * width] if isinstance(download, RangedDownload)]
    if any(download.end_is_needed for download in ranged):
        for one in ranged:
            one.request_end()
    allowance = max(2 * width, min(max(consumed + 2, 4 * consumed - 10), max(_MAX_AHEAD, 6 * width)), 3)
    allowance = max([allowance, *(width * one.reached for one in downloads if one.all_is_needed)])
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
