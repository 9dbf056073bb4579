"""Going on after bad data, within bounds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from shardpipes._errors import GraphError
from shardpipes._graph.checks import whole_number


@dataclass(frozen=True)
class Skip:
    """An `on_error` that skips, with limits of your own. `"skip"` is `Skip()`.

    The stage raises after all once more than `allowance` of its items have failed in an epoch, and they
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
    """The `Skip` that an `on_error` argument stands for, or `None` if errors are to be raised."""
    if isinstance(on_error, Skip):
        return on_error
    if on_error not in ("raise", "skip"):
        raise GraphError(f'on_error must be "raise", "skip" or an sp.Skip, not {on_error!r}.', stage=stage)
    return Skip() if on_error == "skip" else None
