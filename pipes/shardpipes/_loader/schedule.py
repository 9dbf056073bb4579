"""Which epoch comes next, and where the loader stands."""

from __future__ import annotations

from collections.abc import Callable

from shardpipes._loader.state import LoaderPosition


class Schedule:
    """Keeps track of a loader's seed and epoch, and of a loaded state until a pass has used it."""

    def __init__(self, seed: int) -> None:
        self.upcoming = LoaderPosition(seed, 0)
        """Where the next pass starts."""
        self.current: LoaderPosition | Callable[..., LoaderPosition] = self.upcoming
        """The position that a state saves, or during a pass a function that works it out."""
        self.running: LoaderPosition | None = None
        """Where the pass that is under way started."""
        self._restored: LoaderPosition | None = None

    @property
    def restored_epoch(self) -> int:
        """The epoch of the loaded state, or that of the next pass if no state is waiting to be used."""
        return (self._restored or self.upcoming).epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, which keeps a loaded position that is in that epoch."""
        if self._restored is not None and self._restored.epoch == epoch:
            self.current = self.upcoming = self._restored
        else:
            self.current = self.upcoming = LoaderPosition(self.upcoming.seed, epoch)

    def set_seed(self, seed: int) -> None:
        """Start over at epoch 0 of this seed, unless it is the seed of the loaded state."""
        if self._restored is None or self._restored.seed != seed:
            self.current = self.upcoming = LoaderPosition(seed, 0)
            self._restored = None

    def restore(self, position: LoaderPosition) -> None:
        """Make the next pass continue from a position, or start the next epoch if that one is finished."""
        self.current = self._restored = position
        self.upcoming = LoaderPosition(position.seed, position.epoch + 1) if position.finished else position

    def begin(self) -> LoaderPosition:
        """Note that a pass begins, and return its start."""
        self.current = self.running = self.upcoming
        return self.upcoming

    def count_pass(self, start: LoaderPosition) -> None:
        """Move on to the next epoch, because the pass from `start` is more than a peek at its first item."""
        if self.upcoming is start:  # otherwise the user has already chosen what comes next
            self.upcoming = LoaderPosition(start.seed, start.epoch + 1)
            self._restored = None
