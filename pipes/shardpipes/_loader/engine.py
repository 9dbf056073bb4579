"""What a loader and its iterator share. Neither is referred to from here, so both go promptly."""

from __future__ import annotations

import time
import warnings
import weakref
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from shardpipes._core.keys import digest
from shardpipes._core.pipe import Pipe
from shardpipes._errors import GraphError
from shardpipes._loader.epoch import Epoch, common_length, context_of, is_evened
from shardpipes._loader.placement import Placement
from shardpipes._loader.schedule import Schedule
from shardpipes._loader.state import Position, fingerprint
from shardpipes._services.distributed import Ranks, ranks_of
from shardpipes._services.interface import ReadingServiceInterface, SeedGenerator

_loaders_by_graph: Counter[int] = Counter()


def as_pipe(pipe: Any, source: str) -> Pipe:
    if not isinstance(pipe, Pipe):
        raise GraphError(f"{source} {type(pipe).__name__}, not a pipe. Wrap it in sp.from_iterable(...).")
    return pipe


class Engine:
    def __init__(
        self, pipe: Pipe, service: ReadingServiceInterface, seed: int, place: Placement, mark_padding: bool
    ) -> None:
        self.schedule = Schedule(seed)
        self.stats: dict[str, float] = {"items": 0, "padding": 0, "wait_seconds": 0.0}
        self.skipped: Counter[str] = Counter()
        self._pipe = pipe
        self._service = service
        self._place = place
        self._mark_padding = mark_padding
        self._served: Pipe | None = None
        self._pass: weakref.ref[_Pass] | None = None
        self._length: tuple[object, int | None] = None, None
        graph = digest(fingerprint(pipe))
        _loaders_by_graph[graph] += 1
        self._number = _loaders_by_graph[graph]
        self._finalize = weakref.finalize(self, service.finalize)

    @property
    def ranks(self) -> Ranks:
        return ranks_of(self._service)

    def position(self) -> Position:
        current = self.schedule.current
        return current if isinstance(current, Position) else current()

    def length(self) -> int | None:
        """Of the whole epoch that is under way or comes next. Trainers ask often, so it is kept."""
        ranks, start = self.ranks, self.schedule.running or self.schedule.upcoming
        context = context_of(self._pipe, ranks, start._replace(eras=()))
        if self._length[0] != context:
            evened = (
                is_evened(self._pipe, ranks) and self._pipe._length(replace(context, proven=True)) is not None
            )
            self._length = (
                context,
                common_length(self._pipe, ranks, context) if evened else self._pipe._length(context),
            )
        return self._length[1]

    def new_pass(self) -> _Pass:
        if not self._finalize.alive:
            raise RuntimeError("This loader has been shut down.")
        self.end_pass("the loader has made a newer one")
        iterator = _Pass(self._items())
        self._pass = weakref.ref(iterator)
        return iterator

    def end_pass(self, reason: str) -> None:
        if self._pass is not None and (iterator := self._pass()) is not None:
            iterator.end(reason)

    def shutdown(self) -> None:
        self.end_pass("the loader has been shut down")
        self._finalize()

    def _items(self) -> Generator[Any, None, None]:
        """The epoch is bound at the first `next()`: some trainers name it after `iter()`."""
        started, schedule = time.perf_counter(), self.schedule
        start = schedule.begin()
        stats = self.stats = {"items": 0, "padding": 0, "wait_seconds": 0.0}
        served = self._prepare(start)
        try:
            if start.finished:
                return schedule.count_pass(start)
            epoch = Epoch(self._pipe, self.ranks, start, self._number)
            self.skipped = epoch.context.run.skipped
            with closing(epoch.items(served)) as items:
                for value, is_padding, mark in items:
                    value = self._place(value)
                    if stats["items"]:
                        schedule.count_pass(start)
                    epoch.advance(mark)
                    schedule.current = epoch.position
                    stats["items"] += 1
                    stats["padding"] += is_padding
                    stats["wait_seconds"] += time.perf_counter() - started
                    yield (value, is_padding) if self._mark_padding else value
                    started = time.perf_counter()
            schedule.count_pass(start)
            schedule.current = epoch.position(finished=True)
        finally:
            schedule.running = None
            self._service.finalize_iteration()

    def _prepare(self, start: Position) -> Pipe:
        if self._served is None:
            if self.ranks.world_size > 1 and not self._pipe._flow.differs_by_rank:
                warnings.warn("The graph has no sharding_filter, so every rank reads all data.", stacklevel=4)
            self._served = as_pipe(self._service.initialize(self._pipe), "The reading service returned")
        adapt = self._service.initialize_iteration(SeedGenerator(digest(start.seed, start.epoch)))
        return self._served if adapt is None else as_pipe(adapt(self._served), "The reading service returned")


class _Pass(Iterator[Any]):
    def __init__(self, items: Generator[Any, None, None]) -> None:
        self._items = items
        self._ended: str | None = None

    def __next__(self) -> Any:
        if self._ended is not None:
            raise RuntimeError(f"This iterator has ended: {self._ended}.")
        try:
            return next(self._items)
        except StopIteration:
            raise
        except BaseException as error:
            # A StopIteration from now on would pass for the end of the epoch.
            self._ended = f"it raised {type(error).__name__}. To go on from there, load loader.state_dict()"
            raise

    def end(self, reason: str) -> None:
        if self._items.gi_frame is not None:  # type: ignore[attr-defined]
            self._ended = reason
            self._items.close()
