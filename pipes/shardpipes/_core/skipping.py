"""Going on after bad data, within bounds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from shardpipes._core.checks import whole_number
from shardpipes._core.context import Run
from shardpipes._errors import GraphError, PipeError


@dataclass(frozen=True)
class Skip:
    """An `on_error` that skips, with limits of your own. `"skip"` is `Skip()`.

    The stage raises after all once more than `allowance` of its items have failed in a pass, and they
    are more than `share` of those that it has tried. `Skip(share=1)` never raises.
    """

    share: float = 0.1
    allowance: int = 20

    def __post_init__(self) -> None:
        whole_number("Skip", "allowance", self.allowance)
        if not isinstance(self.share, int | float) or not 0 <= self.share <= 1:
            raise GraphError(f"share must be between 0 and 1, not {self.share!r}.", stage="Skip")


OnError: TypeAlias = Literal["raise", "skip"] | Skip


def skip_policy(stage: str, on_error: OnError) -> Skip | None:
    if isinstance(on_error, Skip):
        return on_error
    if on_error not in ("raise", "skip"):
        raise GraphError(f'on_error must be "raise", "skip" or an sp.Skip, not {on_error!r}.', stage=stage)
    return Skip() if on_error == "skip" else None


class Tally:
    """One stage's failures in one pass."""

    def __init__(self, policy: Skip, run: Run) -> None:
        self._policy = policy
        self._run = run
        self._tried = self._failed = 0
        self._last: PipeError | None = None

    def record(self, error: PipeError | None) -> None:
        self._tried += 1
        if error is None:
            return
        self._failed += 1
        self._last = error
        if self._failed > max(self._policy.allowance, self._policy.share * self._tried):
            raise self._give_up(error, f"more than the {self._policy.share:.0%} that may be skipped")
        self._run.report_skip(error.stage or "", str(error))

    def check_some_passed(self) -> None:
        """For the end of a whole pass, which may be shorter than the allowance."""
        if self._last is not None and self._failed == self._tried and self._policy.share < 1:
            raise self._give_up(self._last, "so nothing is left")

    def _give_up(self, last: PipeError, reason: str) -> PipeError:
        last.args = (
            f"{self._failed} of {self._tried} have failed, {reason}. Mend the cause, or allow more with "
            f"on_error=sp.Skip(share=...). The last failure: {last.args[0]}",
        )
        return last


class Drought:
    """Notices an endless stream from which nothing comes, where waiting would be for ever."""

    # Draws with replacement miss a given input throughout 20 laps with a chance of 2 in a billion.
    _LAPS = 20

    def __init__(self, run: Run, patience: int) -> None:
        self._run = run
        self._patience = patience
        self._since = 0
        self.misses = 0
        """Inputs in a row that gave nothing. Set it to 0 when one gives something."""

    def hopeless(self) -> bool:
        """Count an input that gave nothing."""
        if not self.misses:
            self._since = self._run.laps
        self.misses += 1
        return self.misses >= self._patience and self._run.laps - self._since >= self._LAPS
