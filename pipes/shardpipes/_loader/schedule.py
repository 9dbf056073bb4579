"""Which epoch comes next, and where the loader stands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardpipes._errors import StateError
from shardpipes._loader.position import LoaderPosition
from shardpipes._loader.users_objects import has_own_states
from shardpipes._model.state import RankPosition


class PassSchedule:
    """Keeps track of a loader's seed and epoch, and of a loaded state until a pass has used it."""

    def __init__(self, seed: int, *, carries: bool = False, has_own_seed: bool = False) -> None:
        self.has_own_seed = has_own_seed
        """Whether the seed is that of this process, which the ranks have yet to agree on."""
        self.upcoming = LoaderPosition(seed, 0)
        """Where the next pass starts."""
        self.current: LoaderPosition | Callable[..., LoaderPosition] = self.upcoming
        """The position that a state saves, or during a pass a function that works it out."""
        self.running: LoaderPosition | None = None
        """Where the pass that is under way started."""
        self._restored: LoaderPosition | None = None
        self.may_go_back = False
        """Whether the loader is for evaluation, where to repeat an epoch does no harm."""
        self._carries = carries
        self._reached: list[LoaderPosition | Callable[..., LoaderPosition]] = []
        """The start of the latest pass and its latest position, from which a pipe that carries goes on."""

    @property
    def restored_epoch(self) -> int:
        """The epoch of the loaded state, or that of the next pass if no state is waiting to be used."""
        return (self._restored or self.upcoming).epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, which keeps a loaded position that is in that epoch."""
        if self._restored is not None and epoch < self._restored.epoch and not self.may_go_back:
            raise StateError(
                f"The loaded state is in epoch {self._restored.epoch}, and set_epoch({epoch}) would drop it "
                "and repeat that data. Start your loop at loader.epoch, as in `for epoch in "
                "range(loader.epoch, epochs)`. To go back on purpose, use a loader that has loaded no state."
            )
        if self._restored is not None and self._restored.epoch == epoch:
            self.current = self.upcoming = self._restored
        else:
            self.current = self.upcoming = self._start_of(self.upcoming.seed, epoch)

    def set_seed(self, seed: int) -> None:
        """Start over at epoch 0 of this seed, unless it is the seed of the loaded state."""
        self.has_own_seed = False
        if self._restored is None or self._restored.seed != seed:
            if self._restored is self.upcoming and self.upcoming.under_way:
                raise StateError(
                    f"The loaded state is in the middle of an epoch with the seed {self.upcoming.seed}, and "
                    f"seed({seed}) would drop it. Call seed before load_state_dict, or with the state's own "
                    "seed. To give up the rest of that epoch, call set_epoch(loader.epoch + 1) first."
                )
            self.current = self.upcoming = self._start_of(seed, 0)
            self._restored = None

    def agree_on(self, seed: int) -> None:
        self.current = self.upcoming = self.upcoming._replace(seed=seed)
        self.has_own_seed = False

    def restore(self, position: LoaderPosition) -> None:
        """Make the next pass continue from a position, or start the next epoch if that one is finished."""
        self.current = self._restored = position
        self._reached, self.has_own_seed = [position], False
        self.upcoming = self._start_of(position.seed, position.epoch + 1) if position.finished else position

    def begin(self) -> LoaderPosition:
        """Note that a pass begins, and return its start."""
        self.current = self.running = self.upcoming
        return self.upcoming

    def note_progress(
        self, start: LoaderPosition, position: LoaderPosition | Callable[..., LoaderPosition]
    ) -> None:
        """Note how far the pass that has started at `start` has got."""
        self.current, self._reached = position, [start, position]

    def carried(self, start: LoaderPosition) -> LoaderPosition:
        """If the pipe carries on, return an epoch's start with the ranks' streams from an earlier epoch."""
        if not self._carries or start.counted is not None:
            return start
        for reached in reversed(self._reached):
            earlier: LoaderPosition = reached() if callable(reached) else reached
            is_ahead_of_start = earlier.epoch < start.epoch or (
                earlier.epoch == start.epoch and not earlier.step
            )
            if earlier.seed == start.seed and earlier.rank_positions and is_ahead_of_start:
                streams = {
                    rank: RankPosition(stream=at.stream) for rank, at in earlier.rank_positions.items()
                }
                return earlier._replace(epoch=start.epoch, step=0, finished=False, rank_positions=streams)
        return start

    def to_save(self, position: LoaderPosition) -> LoaderPosition:
        """Return the position with all that it needs of the epoch before it, if it is an epoch's start."""
        if self._carries or position.counted is not None or not self._reached:
            return self.carried(position)
        earlier = self._reached[-1]() if callable(self._reached[-1]) else self._reached[-1]
        is_next = (earlier.seed, earlier.epoch + 1) == (position.seed, position.epoch)
        return (
            earlier._replace(finished=True)
            if is_next and has_own_states(earlier.rank_positions)
            else position
        )

    def detached(self) -> PassSchedule:
        """Return a copy that starts where the next pass would, and refers to no running one."""
        copy = PassSchedule(self.upcoming.seed, carries=self._carries, has_own_seed=self.has_own_seed)
        copy.current = copy.upcoming = self.carried(self.upcoming)
        copy._restored = self._restored
        return copy

    def count_pass(self, start: LoaderPosition) -> None:
        """Move on to the next epoch, because the pass from `start` is more than a peek at its first item."""
        if self.upcoming is start:  # otherwise the user has already chosen what comes next
            self.upcoming = self._start_of(start.seed, start.epoch + 1)
            self._restored = None

    def _start_of(self, seed: int, epoch: int) -> LoaderPosition:
        """Return the start of an epoch that has the lanes of the latest pass, or of the loaded state."""
        latest: Any = self._reached[0] if self._reached else self.upcoming
        lanes = 0 if latest.service_digest or latest.lane_count == 1 else latest.lane_count
        return LoaderPosition(seed, epoch, lanes=lanes)
