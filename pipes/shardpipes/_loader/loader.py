"""What a loader and its iterator share. Neither is referred to from here, so both go promptly."""

from __future__ import annotations

import copy
import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from shardpipes._exec.services.interface import ReadingServiceInterface, check_service
from shardpipes._graph.pipe import Pipe, shared_epoch_of
from shardpipes._loader import state
from shardpipes._loader.epoch import Epoch, Steps, common_length, context_of, is_datapipe, needs_equal_steps
from shardpipes._loader.iterator import DataLoader2Iterator
from shardpipes._loader.placement import Placement
from shardpipes._loader.schedule import Schedule
from shardpipes._loader.service_session import ServiceSession
from shardpipes._loader.state import LoaderPosition
from shardpipes._loader.statistics import PassStatistics
from shardpipes._model.keyed_random import digest
from shardpipes._plan.fingerprint import fingerprint
from shardpipes._stages.runtime.lengths import length_of

_loaders_by_graph: Counter[int] = Counter()


class Loader:
    def __init__(
        self,
        session: ServiceSession,
        schedule: Schedule,
        placement: Placement | None = None,
        mark_padding: bool = False,
    ) -> None:
        self.session = session
        self.schedule = schedule
        self.placement = placement or Placement(None, pin_memory=False)
        self.statistics = PassStatistics()
        self.lookahead: Callable[[Steps], Steps] | None = None
        """Goes along with each pass, for a trainer that must be told of its progress."""
        self.trainer_reads_ahead = False
        """The trainer holds an item that it has not used yet, which a state must therefore leave out."""
        self._pipe = session.pipe
        self.mark_padding = mark_padding
        self._iterator: weakref.ref[DataLoader2Iterator] | None = None
        self._cached_length: tuple[object, int | None] = None, None
        graph = digest(fingerprint(self._pipe))
        _loaders_by_graph[graph] += 1
        self._instance_number = _loaders_by_graph[graph]

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy starts where this one's next pass would."""
        schedule = copy.copy(self.schedule)
        schedule.current, schedule.running = schedule.upcoming, None
        return Loader, (self.session, schedule, self.placement, self.mark_padding)

    def save(self) -> dict[str, Any]:
        current = self.schedule.current
        position = (
            current
            if isinstance(current, LoaderPosition)
            else current(before_last_item=self.trainer_reads_ahead)
        )
        ranks = self.session.ranks
        is_own = ranks.world_size > 1 and (ranks.group is None or self.session.service_may_keep_position)
        return state.save(self.session.with_checkpoint(position), self._pipe, ranks, is_own=is_own)

    def load(self, saved: Any, *, restart_on_resize: bool = False) -> None:
        position, ranks = state.restore(saved, self._pipe), self.session.ranks
        if restart_on_resize and position.under_way and position.world_size != ranks.world_size:
            position = LoaderPosition(position.seed, position.epoch)
        position.for_rank(
            ranks.rank, ranks.world_size
        )  # so that a state which lacks this rank is refused now
        self.end_pass("a state has been loaded")
        self.schedule.restore(self.session.without_checkpoint(position))

    def length(self) -> int | None:
        """Of the whole epoch that is under way or comes next. Trainers ask often, so it is kept."""
        ranks, start = self.session.ranks, self.schedule.running or self.schedule.upcoming
        pipe = self.session.pipe_with_added_stages()
        context = context_of(pipe, ranks, start._replace(resizes=()))
        if self._cached_length[0] != context:
            evened = needs_equal_steps(pipe, ranks) and (
                is_datapipe(pipe) or length_of(pipe, context, proven=True) is not None
            )
            self._cached_length = (
                context,
                common_length(pipe, ranks, context) if evened else length_of(pipe, context),
            )
        return self._cached_length[1]

    def new_pass(self) -> DataLoader2Iterator:
        if not self.session.alive:
            raise RuntimeError("This loader has been shut down.")
        self.end_pass("the loader has made a newer one")
        iterator = DataLoader2Iterator(self._items(), self.session.notify)
        self._iterator = weakref.ref(iterator)
        return iterator

    def end_pass(self, reason: str) -> None:
        if self._iterator is not None and (iterator := self._iterator()) is not None:
            iterator._end(reason)

    def shutdown(self) -> None:
        self.end_pass("the loader has been shut down")
        self.session.shutdown()

    def _items(self) -> Generator[Any, None, None]:
        """The epoch is bound at the first `next()`: some trainers name it after `iter()`."""
        started, schedule = time.perf_counter(), self.schedule
        start = schedule.begin()
        statistics = self.statistics = PassStatistics(started=started)
        served = self.session.begin(start)
        try:
            if start.finished:
                return schedule.count_pass(start)
            epoch = Epoch(
                self._pipe, served, self.session.ranks, start, self._instance_number, statistics.run
            )
            with closing(epoch.items()) as steps, closing(self._with_lookahead(steps)) as items:
                for value, is_padding, rank_position in items:
                    value = self.placement(value)
                    if statistics.items:
                        schedule.count_pass(start)
                    epoch.advance(rank_position)
                    schedule.current = epoch.position
                    statistics.count(is_padding, started)
                    yield (value, is_padding) if self.mark_padding else value
                    started = time.perf_counter()
            schedule.count_pass(start)
            schedule.current = epoch.position(finished=True)
        finally:
            schedule.running = None
            self.session.end()

    def _with_lookahead(self, steps: Steps) -> Steps:
        return steps if self.lookahead is None else self.lookahead(steps)


@contextmanager
def temporary_loader(pipe: Pipe, service: ReadingServiceInterface, seed: int = 0) -> Iterator[Loader]:
    """A loader for a tool that reads a pipe once, in the epoch that the pipe is set to."""
    loader = Loader(ServiceSession(pipe, copy.copy(check_service(service))), Schedule(seed))
    loader.schedule.set_epoch(shared_epoch_of(pipe).epoch)
    try:
        yield loader
    finally:
        loader.shutdown()
