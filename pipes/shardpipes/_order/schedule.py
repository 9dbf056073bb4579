"""Weights that change during a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from shardpipes._errors import GraphError
from shardpipes._graph import checks


class Schedule:
    """Weights for `mux` and the named graphs that change at chosen points of a run.

    Args:
        phases: For each count of the items that `mux` has given on all ranks together, the weights from there
            on. The first count is 0. In dicts of weights, a source that is left out has the weight 0.

    >>> weights = sp.Schedule({0: {"web": 1}, 3: {"web": 1, "code": 2}})
    >>> "".join(sp.from_iterable("w").cycle().mux(sp.from_iterable("C").cycle(), weights=weights).peek(9))
    'wwwCwCCwC'
    """

    def __init__(self, phases: Mapping[int, Sequence[float] | Mapping[str, float]]) -> None:
        given = phases if isinstance(phases, Mapping) else {}
        counts = {checks.whole_number("Schedule", "a count", count): one for count, one in given.items()}
        if 0 not in counts:
            raise GraphError(
                "it takes a dict from counts of items to weights, with the count 0 among them, as in "
                f"{{0: [3, 1], 1_000_000: [1, 1]}}, not {phases!r:.80}.",
                stage="Schedule",
            )
        self.phases: dict[int, Any] = dict(sorted(counts.items()))
        """The weights from each count on. Where they are dicts, each has all the names, in one order."""
        if len({isinstance(weights, Mapping) for weights in self.phases.values()}) > 1:
            raise GraphError("its weights must be all lists, or all dicts.", stage="Schedule")
        if isinstance(phases[0], Mapping):
            nothing = {name: 0 for weights in self.phases.values() for name in weights}
            self.phases = {count: {**nothing, **weights} for count, weights in self.phases.items()}

    def __repr__(self) -> str:
        return f"Schedule({self.phases!r})"
