"""Which epoch comes next, and where the loader stands."""

from __future__ import annotations

from collections.abc import Callable

from shardpipes._loader.state import LoaderPosition


class Schedule:
    def __init__(self, seed: int) -> None:
        self.upcoming = LoaderPosition(seed, 0)
        """Where the next pass starts."""
        self.current: LoaderPosition | Callable[..., LoaderPosition] = self.upcoming
        """What a state saves. Within a pass it is worked out on demand."""
        self.running: LoaderPosition | None = None
        """Where the pass that is under way started."""
        self._restored: LoaderPosition | None = None

    @property
    def restored_epoch(self) -> int:
        return (self._restored or self.upcoming).epoch

    def set_epoch(self, epoch: int) -> None:
        if self._restored is not None and self._restored.epoch == epoch:
            self.current = self.upcoming = self._restored
        else:
            self.current = self.upcoming = LoaderPosition(self.upcoming.seed, epoch)

    def set_seed(self, seed: int) -> None:
        if self._restored is None or self._restored.seed != seed:
            self.current = self.upcoming = LoaderPosition(seed, 0)
            self._restored = None

    def restore(self, position: LoaderPosition) -> None:
        self.current = self._restored = position
        self.upcoming = LoaderPosition(position.seed, position.epoch + 1) if position.finished else position

    def begin(self) -> LoaderPosition:
        self.current = self.running = self.upcoming
        return self.upcoming

    def count_pass(self, start: LoaderPosition) -> None:
        """The pass from `start` is more than a look at its first item."""
        if self.upcoming is start:  # else the user has already said what comes next
            self.upcoming = LoaderPosition(start.seed, start.epoch + 1)
            self._restored = None
