"""Finding the branches of a graph that every rank would read whole."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardpipes._graph.pipe import Pipe


def warn_of_unsplit_branches(pipe: Pipe) -> None:
    """For a job of several ranks: warn wherever a branch that is split meets one that is not."""
    waiting = [pipe]
    while waiting:
        part = waiting.pop()
        if not part._info.differs_by_rank or part._stage.name in ("sharding_filter", "resample"):
            continue  # all ranks are meant to see the same stream ahead of these two
        waiting += part._inputs
        for number, source in enumerate(part._inputs, 1):
            # An endless input of `zip` supplies something for each item of the others, such as a constant.
            is_companion = part._stage.name == "zip" and source._info.endless
            if len(part._inputs) > 1 and not source._info.differs_by_rank and not is_companion:
                warnings.warn(
                    f"stage {part._label}: its input number {number} is not split among the ranks, though "
                    "another is, so every rank reads all of it. Add .sharding_filter() to that input, or "
                    f"split once, after {part._stage.name}.",
                    stacklevel=2,
                )
