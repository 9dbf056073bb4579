"""Downloading a range of a remote object into segments of the spool, here or in another process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeAlias

from shardpipes._io.disk.cache import Draft
from shardpipes._io.disk.spool import Segment
from shardpipes._io.disk.spool_files import Written, write_files
from shardpipes._io.remote.source import Source

Delegate: TypeAlias = Callable[[Source, int, list[tuple[str, int]]], Iterator[Written]]
"""It is given a source, an offset and files, and does what `write_files` does, but it may stop early."""

delegate: ContextVar[Delegate | None] = ContextVar("delegate", default=None)
"""A planner process sets this, so that moving the bytes takes none of its own time."""


def download_range(source: Source, segments: list[Segment], draft: Draft | None = None) -> None:
    """Fill consecutive segments with one request, and copy the bytes into `draft` if there is one."""
    files, done = [(segment.path, segment.capacity) for segment in segments], 0
    stop = segments[-1].start + segments[-1].capacity
    if (elsewhere := delegate.get()) is not None and source.is_portable and draft is None:
        for written in elsewhere(source, segments[0].start, files):
            segments[done].finish(written)
            done += 1
    if done < len(segments):
        start = segments[done].start
        chunks = source.chunks(start, stop)
        results = write_files(files[done:], chunks if draft is None else draft.copy(chunks, start))
        for segment, written in zip(segments[done:], results, strict=True):
            segment.finish(written)
