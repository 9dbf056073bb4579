"""The core of a loader, which `DataLoader2` and its iterator share.

Nothing here holds a strong reference to either of them, so each is collected as soon as the user drops it.
"""

from __future__ import annotations

import copy
import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from typing import Any

from shardpipes._errors import GraphError, StateError
from shardpipes._exec.services.interface import ReadingServiceInterface, check_service
from shardpipes._graph.pipe import Pipe, carries, exclusions_of, info_of, objects_of, shared_epoch_of
from shardpipes._loader import state
from shardpipes._loader.devices.placement import Placement
from shardpipes._loader.devices.prefetch import prefetcher_for
from shardpipes._loader.epoch import Epoch, Steps, context_of, counted_length, epoch_length, most_dropped
from shardpipes._loader.iterator import DataLoader2Iterator
from shardpipes._loader.position import LoaderPosition
from shardpipes._loader.ranks.rendezvous import seed_of_rank_0
from shardpipes._loader.resuming.continuation import OnChange, continued, on_ranks
from shardpipes._loader.resuming.handover import started_on
from shardpipes._loader.schedule import PassSchedule
from shardpipes._loader.service_session import ServiceSession
from shardpipes._loader.statistics import PassStatistics
from shardpipes._loader.trainers.callers import is_within_a_trainer
from shardpipes._loader.users_objects import (
    ObjectsInPass,
    check_has_own_states,
    end_earlier_epoch,
    own_position,
)
from shardpipes._model.keyed_random import digest
from shardpipes._plan.fingerprint import fingerprint
from shardpipes._plan.planner import make_plan
from shardpipes._runtime.context import Context
from shardpipes._runtime.noted_objects import outermost_note

_loaders_by_graph: Counter[int] = Counter()
"""How many loaders this process has made for each graph, by the digest of its fingerprint."""


class Loader:
    """Runs passes over a pipe on a reading service, and saves and loads its position."""

    def __init__(
        self,
        session: ServiceSession,
        schedule: PassSchedule,
        placement: Placement | None = None,
        mark_padding: bool = False,
        on_change: OnChange = "raise",
    ) -> None:
        self.session = session
        self.schedule = schedule
        schedule.may_go_back = info_of(session.pipe).is_for_evaluation
        self.placement = placement or Placement(None, pin_memory=False)
        self.statistics = PassStatistics()
        self.lookahead: Callable[[Steps], Steps] | None = None
        """If set, this wraps the steps of each pass, for a trainer that must be told of its progress."""
        self.trainer_reads_ahead = False
        """Whether the trainer holds an item that it has not used yet, which a state must leave out."""
        self.mark_padding = session.marks_padding = mark_padding
        self.why_no_padding: str | None = None
        """If this is set, the trainer can neither do without padding nor leave it out of its results."""
        self.on_change = on_change
        self._writer = state.StateWriter(session.pipe)
        self._resized: tuple[LoaderPosition, LoaderPosition] | None = None
        """The latest start that was fitted to today's ranks, with the result, which may have been costly."""
        self._iterator: weakref.ref[DataLoader2Iterator] | None = None
        self._epoch: Epoch | None = None
        """The epoch of the running pass."""
        self._to_skip = 0
        """How many steps the user has skipped since the running pass gave its last item."""
        self._has_failed = False
        """Whether the latest pass has ended with an error."""
        self._unfinished: LoaderPosition | None = None
        """A position that has been loaded, or at which a pass may have ended, until a pass has used it."""
        self._has_left_objects = False
        self._length: int | None = None
        self._length_for: tuple[Context, int, str | None, bool] | None = None
        graph = digest(fingerprint(session.pipe))
        _loaders_by_graph[graph] += 1
        self._instance_number = _loaders_by_graph[graph]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the loader so that the copy starts where this loader's next pass would."""
        return Loader, (
            self.session,
            self.schedule.detached(),
            self.placement,
            self.mark_padding,
            self.on_change,
        )

    def save(self) -> dict[str, Any]:
        """Return the state after the last item that the trainer has used."""
        session, ranks, position = self.session, self.session.ranks, self.schedule.current
        if not isinstance(position, LoaderPosition):
            position = position(before_last_item=self.trainer_reads_ahead)
        elif position.under_way and position.world_size != ranks.world_size:
            with suppress(StateError):  # the next pass reports that
                position = self._on_todays_ranks(position)
        is_own = ranks.world_size > 1 and (ranks.group is None or session.service_may_keep_position)
        return self._writer.save(
            session.with_checkpoint(self.schedule.to_save(position)), ranks, is_own=is_own
        )

    def load(self, saved: Any, *, restart_on_resize: bool = False, on_change: OnChange | None = None) -> None:
        """End any running pass, and make the next one continue from a state or a list of states."""
        session, ranks = self.session, self.session.ranks
        restored = state.restore(saved).upgraded_for(session.pipe).with_its_sections(session.pipe)
        position = restored.position
        if restart_on_resize and position.under_way and position.world_size != ranks.world_size:
            restored = restored._replace(position=LoaderPosition(position.seed, position.epoch))
        has_added_stages = session.hides_stages(restored.position)
        position = continued(
            restored, session.pipe, on_change or self.on_change, ranks, has_added_stages=has_added_stages
        )
        position.check_has(ranks.rank, ranks.world_size)
        check_has_own_states(position, ranks.rank)
        self.end_pass("a state has been loaded")
        self.schedule.restore(self.session.without_checkpoint(position))
        self._unfinished, self._has_left_objects = position, True
        stream = own_position(position, ranks.rank).stream
        # At the end of an epoch the objects move at once, so that the program can then change them.
        has_ended = (note := outermost_note(stream)) is not None and note.has_ended
        ObjectsInPass(session.pipe, stream).leave(stream, runs_here=session.plans_here and has_ended)

    def skip(self, count: int) -> None:
        """Pass over the next items of a pass that is running or has failed, or else of the next pass."""
        session, ranks = self.session, self.session.ranks
        if session.service_may_keep_position:
            raise StateError("This reading service keeps a position of its own, which cannot be moved ahead.")
        if self._epoch is not None:
            self._epoch.skip(count)
            self._to_skip += count
        elif count:
            self._agree_on_the_seed()
            current = self.schedule.current
            start = current() if self._has_failed and callable(current) else self.schedule.upcoming
            start = self._on_todays_ranks(start)
            if not start.under_way:
                start = start._replace(exclusions=exclusions_of(session.pipe))
            counted = context_of(session.pipe, ranks, start).counted
            self.schedule.restore(start.skipping(count, ranks.world_size, counted=counted))

    def length(self) -> int | None:
        """Return the length of the whole epoch that is running or comes next, if it is known.

        The result is cached, because trainers ask for it often.
        """
        ranks, start = self.session.ranks, self.schedule.running or self.schedule.upcoming
        pipe = self.session.pipe_with_added_stages()
        start = start._replace(resizes=(), ledger=None)
        may_count = not is_within_a_trainer()
        wanted = context_of(pipe, ranks, start), start.lane_count, ranks.uneven, may_count
        if wanted != self._length_for:
            context = context_of(pipe, ranks, started_on(start, pipe, ranks.world_size))
            if (length := epoch_length(pipe, ranks, context)) is None and may_count:
                length = counted_length(pipe, ranks, context)
            self._length, self._length_for = length, wanted
        return self._length

    def steps_left(self) -> int | None:
        """Return how many steps the next pass has, if it goes on after a change and that is known."""
        pipe, ranks = self.session.pipe_with_added_stages(), self.session.ranks
        start = self._on_todays_ranks(self.schedule.upcoming)
        if not start.under_way or not (start.resizes or start.ledger or start.dealt):
            return None
        length = epoch_length(pipe, ranks, context_of(pipe, ranks, start))
        return None if length is None else max(length - start.rank_positions[ranks.rank].steps, 0)

    def new_pass(self) -> DataLoader2Iterator:
        """End any running pass, and return the iterator of a new one."""
        if not self.session.alive:
            raise RuntimeError("This loader has been shut down.")
        self.end_pass("the loader has made a newer one")
        iterator = DataLoader2Iterator(self._items(), self.session.notify)
        self._iterator = weakref.ref(iterator)
        return iterator

    def end_pass(self, reason: str) -> None:
        """End the running pass, if any, so that its iterator raises an error that gives this reason."""
        if self._iterator is not None and (iterator := self._iterator()) is not None:
            iterator._end(reason)

    def shutdown(self) -> None:
        self.end_pass("the loader has been shut down")
        self.session.shutdown()

    def _on_todays_ranks(self, start: LoaderPosition) -> LoaderPosition:
        """Fit a start to the number of ranks. That waits until it is needed, since trainers set it late."""
        session, ranks = self.session, self.session.ranks
        if (
            self._resized is None
            or self._resized[0] is not start
            or self._resized[1].world_size != ranks.world_size
        ):
            carried = self.schedule.carried(start)
            self._resized = (
                start,
                on_ranks(carried, session.pipe, ranks, has_added_stages=session.hides_stages(carried)),
            )
        return self._resized[1]

    def _agree_on_the_seed(self) -> None:
        if self.schedule.has_own_seed and (ranks := self.session.ranks).world_size > 1:
            self.schedule.agree_on(seed_of_rank_0(ranks, self.schedule.upcoming.seed))

    def _prepare_objects(self, served: Pipe, start: LoaderPosition) -> None:
        """Bring the user's objects up to date, if the pass from `start` leaves an unfinished epoch."""
        session, earlier = self.session, self._unfinished
        if not (objects := objects_of(served)):
            return
        for one in objects if self._has_left_objects and not session.plans_here else ():
            one.note(None, one.state())  # the workers have their own copy, so changes to this one are moot
        if (
            earlier is None
            or (earlier.seed, earlier.epoch) == (start.seed, start.epoch)
            or carries(session.pipe)
        ):
            return
        pipe, ranks = session.pipe, session.ranks
        is_over = earlier.finished or earlier.step == epoch_length(
            pipe, ranks, context_of(pipe, ranks, earlier)
        )
        unused = most_dropped(pipe, ranks, earlier.step) * is_over + 1
        end_earlier_epoch(served, earlier, ranks.rank, unused, runs_here=session.plans_here)

    def _leave_objects(self, epoch: Epoch, *, was_a_look: bool) -> None:
        runs_here, reads_ahead = self.session.plans_here, self.trainer_reads_ahead
        self._unfinished = epoch.leave(
            runs_here=runs_here, was_a_look=was_a_look, before_last_item=reads_ahead
        )
        self._has_left_objects = True

    def _items(self) -> Generator[Any, None, None]:
        """Give the items of one pass.

        The epoch is chosen at the first `next()`, because some trainers call `set_epoch` after `iter()`.
        """
        schedule, session = self.schedule, self.session
        requested_at = time.perf_counter()
        self._agree_on_the_seed()
        start, self._has_failed = schedule.begin(), False
        statistics = self.statistics = PassStatistics(started=requested_at)
        served = session.begin(start)
        try:
            if start.finished:
                return schedule.count_pass(start)
            self._prepare_objects(served, start)
            epoch = Epoch(
                session.pipe,
                served,
                session.ranks,
                self._on_todays_ranks(start),
                self._instance_number,
                statistics.run,
            )
            stages = info_of(served).device_stages
            # A service that keeps its own position would count a batch that is read ahead as given.
            reads_ahead = not session.service_may_keep_position
            statistics.prefetcher = prefetcher_for(self.placement.device, stages, reads_ahead=reads_ahead)
            self._epoch = epoch
            with closing(self._steps(epoch)) as steps:
                for value, is_padding, rank_position in steps:
                    if is_padding and self.why_no_padding:
                        raise GraphError(self.why_no_padding)
                    value = self.placement(value)
                    if statistics.items:  # a peek at the first item does not use up the epoch
                        schedule.count_pass(start)
                    epoch.advance(rank_position)
                    schedule.note_progress(epoch.start, epoch.position)
                    statistics.count(is_padding, requested_at)
                    statistics.stream_state = rank_position.stream
                    yield (value, is_padding) if self.mark_padding else value
                    requested_at = time.perf_counter()
            schedule.count_pass(start)
            schedule.note_progress(epoch.start, epoch.position(finished=True))
        except Exception:
            self._has_failed = True
            raise
        finally:
            epoch_or_none, schedule.running, self._epoch = self._epoch, None, None
            if epoch_or_none is not None and not sys.is_finalizing():
                self._leave_objects(epoch_or_none, was_a_look=schedule.upcoming is start)
            session.end()

    def _steps(self, epoch: Epoch) -> Steps:
        """Give the steps of the epoch that the user has not skipped.

        After a skip, the stream starts again from the new position if that spares the work on the skipped
        items. Otherwise those items are made, and dropped.
        """
        while True:
            self._to_skip = 0
            with ExitStack() as stack:
                steps = stack.enter_context(closing(epoch.items()))
                for wrap in filter(None, [self.statistics.prefetcher, self.lookahead]):
                    steps = stack.enter_context(closing(wrap(steps)))
                for step in steps:
                    yield step
                    if self._to_skip:
                        if make_plan(self.session.pipe).skips_without_decoding:
                            break
                        deque(islice(steps, self._to_skip), maxlen=0)
                        self._to_skip = 0
                else:
                    return


@contextmanager
def temporary_loader(pipe: Pipe, service: ReadingServiceInterface, seed: int = 0) -> Iterator[Loader]:
    """Make a loader for a tool that reads a pipe once, in the epoch that the pipe is set to."""
    session = ServiceSession(pipe, copy.copy(check_service(service)), is_for_a_tool=True)
    loader = Loader(session, PassSchedule(seed, carries=carries(pipe)))
    loader.schedule.set_epoch(shared_epoch_of(pipe).epoch)
    try:
        yield loader
    finally:
        loader.shutdown()
