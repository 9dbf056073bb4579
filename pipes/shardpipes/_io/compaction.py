"""Copies samples out of spool segments that hold little else that is wanted, so the segments can be freed."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from shardpipes._errors import ShardError
from shardpipes._io.disk import spool
from shardpipes._io.stores import ByteRange, LocalCopy, Store
from shardpipes._traffic import traffic

_DENSE_ENOUGH = 0.5
"""While at least this share of the segments' bytes is kept, copying is not worth its time."""
_REMEMBERED_SEGMENTS = 256
"""The byte counts are halved after this many segments' worth, so that recent samples weigh the most."""


class CopiedSample:
    """The store of one sample whose members have been copied, side by side, into a segment."""

    __slots__ = ("_path", "_places", "segments")

    def __init__(
        self, path: str, places: dict[int, ByteRange], segments: Iterable[spool.Segment] = ()
    ) -> None:
        self._path = path
        self._places = places
        """This maps each member's offset in its shard to its place in the file."""
        self.segments = list(segments)

    def __reduce__(self) -> tuple[Any, ...]:
        return CopiedSample, (self._path, self._places)

    def read_fields(self, places: Iterable[ByteRange]) -> list[bytes]:
        wanted = [self._places[place[0]] for place in places]
        end = max((offset + size for offset, size in wanted), default=0)
        return LocalCopy(((self._path, 0, end),)).read_fields(wanted)


class Compactor:
    """Copies the samples that a stage passes on, when the stage drops most of the samples around them.

    Call it with the store and the places of each sample that is passed on. It returns the store to use for
    that sample from then on.
    """

    def __init__(self, stored_size: Callable[[int], int]) -> None:
        self._stored_size = stored_size
        self._seen: weakref.WeakSet[spool.Segment] = weakref.WeakSet()
        self._seen_bytes = self._kept_bytes = 0
        self._target: weakref.ref[spool.Segment] | None = None
        """The segment that is being filled. Like any segment, it is freed with the last sample in it."""
        self._filled = 0

    def __call__(self, store: Store, places: Iterable[ByteRange]) -> Store:
        segments: list[spool.Segment] = getattr(store, "segments", [])
        if not segments:
            return store
        wanted = list(places)
        self._count(segments, wanted, with_headers=not isinstance(store, CopiedSample))
        if self._kept_bytes >= _DENSE_ENOUGH * self._seen_bytes:
            return store
        try:
            return self._copy(store, wanted, segments[0].spool) or store
        except (ShardError, OSError):
            return store  # a damaged sample raises when it is read, and a full disk at the next download

    def _count(self, segments: list[spool.Segment], places: list[ByteRange], *, with_headers: bool) -> None:
        """Add a kept sample, and those of its segments that are new, to the byte counts."""
        for segment in segments:
            if segment not in self._seen:
                self._seen.add(segment)
                self._seen_bytes += segment.capacity
        for _, size, *_ in places:
            self._kept_bytes += self._stored_size(size) if with_headers else size
        if self._seen_bytes > _REMEMBERED_SEGMENTS * segments[0].spool.segment_size:
            self._seen_bytes, self._kept_bytes = self._seen_bytes // 2, self._kept_bytes // 2

    def _copy(self, store: Store, places: list[ByteRange], owner: spool.Spool) -> CopiedSample | None:
        """Append a sample to the target segment and return its new store, or `None` if the spool is full."""
        members = store.read_fields(places)
        size = sum(map(len, members))
        traffic.get().read -= size  # the sample counts once, when it is loaded
        target = None if self._target is None else self._target()
        if target is None or self._filled + size > target.capacity:
            if (allocated := owner.try_allocate([(0, max(size, owner.segment_size))], 1)) is None:
                return None
            [target], self._filled = allocated, 0
            self._target = weakref.ref(target)
        copies: dict[int, ByteRange] = {}
        with open(target.path, "r+b" if os.path.exists(target.path) else "wb") as file:
            file.seek(self._filled)
            for place, data in zip(places, members, strict=True):
                copies[place[0]] = self._filled, len(data)
                self._filled += file.write(data)
        return CopiedSample(target.path, copies, [target])
