"""Noticing a stage that takes items and gives none."""

from __future__ import annotations

from collections.abc import Callable

from shardpipes._errors import SampleError, plural
from shardpipes._runtime.context import Run

# Draws with replacement miss a given input throughout 20 laps with a chance of 2 in a billion.
_LAPS = 20
_HOPELESS_MISSES = 20_000
_SUSPICIOUS_MISSES = 100_000


class EmptyStreamGuard:
    """Counts the inputs in a row from which a stage has made nothing.

    In a stream that is known to be endless, the wait would last for ever, so that is an error. Any other
    stream may yet give something, or end, so it gets a warning. `advice` is called for the last sentences of
    either message.
    """

    def __init__(self, run: Run, stage: str, *, endless: bool, advice: Callable[[], str]) -> None:
        self._run = run
        self._stage = stage
        self._endless = endless
        self._advice = advice
        self._first_lap = 0
        self._inputs_missed = 0
        self.misses = 0
        """Set this to 0 whenever an input gives something."""

    def count_miss(self) -> None:
        if self.is_hopeless_after_miss(_HOPELESS_MISSES):
            raise SampleError(
                f"nothing passed in {self.misses} items of an endless stream, which is many laps of the "
                f"data. {self._advice()}",
                stage=self._stage,
            )
        if self.misses == _SUSPICIOUS_MISSES:
            self._run.report_warning(
                self._stage, f"nothing has passed in {self.misses:,} items in a row. {self._advice()}"
            )

    def is_hopeless_after_miss(self, least_misses: int) -> bool:
        if not self.misses:
            self._first_lap = self._run.laps
        self.misses += 1
        self._inputs_missed += 1
        return self._endless and self.misses >= least_misses and self._run.laps - self._first_lap >= _LAPS

    def report_empty_pass(self) -> None:
        """Warn at the end of the epoch. Call this after a whole pass in which the stage has given nothing."""
        if self._inputs_missed:
            self._run.report_at_end(
                self._stage,
                f"it was given {plural(self._inputs_missed, 'item')} in this epoch, and nothing passed. "
                f"{self._advice()}",
            )


def report_no_batch(run: Run, stage: str, items: int, size: int) -> None:
    """Warn at the end of an epoch in which `drop_last` has dropped the only batch."""
    run.report_at_end(
        stage,
        f"it was given {plural(items, 'item')} in this epoch, too few for one batch of {size}, so nothing "
        "passed. Use a smaller batch, or drop_last=False.",
    )
