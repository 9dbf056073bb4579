"""A shard that is read in order while it arrives in the spool, and the read-ahead of several."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial

from shardpipes._storage.crew import Crew
from shardpipes._storage.disk.spool import Segment, Spool, Tick, wait_for
from shardpipes._storage.files import Place, Span
from shardpipes._storage.remote.source import Chunks
from shardpipes._storage.streams import Stream

_SPARE_SHARE = 0.5
"""Read-ahead stops at this share of the budget, and leaves the rest for what is needed now."""
_MOST_AHEAD = 48
_AHEAD_WHEN_ALL_IS_NEEDED = 16


class Tape:
    """Segments are requested and read by one thread, and filled by others."""

    def __init__(self, spool: Spool, cancel: threading.Event, size: int | None) -> None:
        self.size = size
        self.requested = self.reached = 0
        """How many segments have been asked for, and how many of them the reader has come to."""
        self.failure: Exception | None = None
        """Set once a read has come short because of it."""
        self.cancel = cancel
        self.all_is_needed = False
        self.tick: Tick = bool
        self._spool = spool
        self._step = spool.step
        self._segments: dict[int, Segment] = {}
        self._released = 0
        self._last: Segment | None = None
        self._spans: dict[tuple[int, ...], Span] = {}

    @property
    def exhausted(self) -> bool:
        """Nothing is left to request."""
        raise NotImplementedError

    def _start(self, segment: Segment) -> None:
        raise NotImplementedError

    def request(self, share: float | None) -> bool:
        """Start on the next segment if it fits in this share of the budget. With `None`, wait for room."""
        start = self.requested * self._step
        stretch = [(start, start + self._step if self.size is None else min(start + self._step, self.size))]
        segments = (
            self._spool.demand(stretch, self.tick) if share is None else self._spool.offer(stretch, share)
        )
        if segments:
            self._segments[self.requested] = segments[0]
            self.requested += 1
            self._start(segments[0])
        return bool(segments)

    def read(self, offset: int, size: int) -> bytes:
        stop = offset + size
        while self._last is None and self.reached * self._step < stop:
            self._advance()
        if self._last is not None and stop > (end := self._last.start + self._last.size):
            self.failure, stop = self._last.error, end
        return self.span([(offset, stop - offset)]).read(offset, stop - offset) if offset < stop else b""

    def span(self, places: Iterable[Place]) -> Span:
        """A store that keeps the segments of these places."""
        step, numbers = self._step, set[int]()
        for place in places:
            numbers.update(range(place[0] // step, (place[0] + place[1] - 1) // step + 1))
        key = tuple(sorted(numbers))
        if key not in self._spans:
            held = [self._segments[number] for number in key]
            self._spans[key] = Span(tuple((s.path, s.start, s.start + s.size) for s in held), held)
        return self._spans[key]

    def release_before(self, offset: int) -> None:
        while self._released < offset // self._step:
            del self._segments[self._released]
            self._released += 1
            self._spans.clear()

    def close(self) -> None:
        self.cancel.set()
        self._segments.clear()
        self._spans.clear()
        self._last = None

    def _advance(self) -> None:
        if self.requested == self.reached:
            self.request(None)
        while self.all_is_needed and not self.exhausted:
            if self.requested - self.reached > _AHEAD_WHEN_ALL_IS_NEEDED or not self.request(1):
                break
        segment = self._segments[self.reached]
        self.reached += 1
        self.tick()
        wait_for(segment.filled, self.tick)
        if segment.error or segment.size < self._step or segment.start + segment.size == self.size:
            self._last = segment


class RangedTape(Tape):
    """Each segment is a request of its own, so several arrive at once and no connection waits."""

    def __init__(
        self,
        spool: Spool,
        cancel: threading.Event,
        size: int,
        fetch: Callable[[int, int], Chunks],
        crew: Crew,
    ) -> None:
        super().__init__(spool, cancel, size)
        self._fetch = fetch
        self._crew = crew

    @property
    def exhausted(self) -> bool:
        return self.requested * self._step >= (self.size or 0)

    def _start(self, segment: Segment) -> None:
        self._crew.submit(partial(segment.fill, self._fetch(segment.start, segment.start + segment.room)))


class StreamedTape(Tape):
    """One thread fills the segments from one stream."""

    def __init__(self, spool: Spool, cancel: threading.Event, chunks: Chunks) -> None:
        super().__init__(spool, cancel, None)
        self._stream = Stream(chunks)
        self._crew = Crew(1)

    @property
    def exhausted(self) -> bool:
        return self._stream.ended

    def close(self) -> None:
        super().close()
        self._crew.submit(self._stream.close)

    def _start(self, segment: Segment) -> None:
        self._crew.submit(partial(segment.fill, self._stream.take(segment.room)))


def read_ahead(tapes: list[Tape], width: int, consumed: int) -> None:
    """Request segments of the first `width` tapes that have any left, evenly.

    The allowance grows with the segments `consumed`, so that a look at a few samples downloads little.
    """
    allowance = max(2 * width, min(consumed + 2, _MOST_AHEAD), 3)
    ahead = sum(tape.requested - tape.reached for tape in tapes)
    while ahead < allowance:
        unfinished = [tape for tape in tapes if not tape.exhausted]
        # The end of a stream is not known ahead, so the next ones start early.
        early = [tape for tape in unfinished[width : width + 2] if tape.size is None and consumed > 1]
        tape = min(unfinished[:width] + early, key=lambda tape: tape.requested - tape.reached, default=None)
        if tape is None or not tape.request(_SPARE_SHARE):
            return
        ahead += 1
