"""The positions from which the ranks begin after a handover, which each rank works out only for itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardpipes._model.state import RankPosition


class PositionsOnDemand(Mapping[int, RankPosition]):
    """A position is worked out when it is first wanted, unless its rank has published it by then."""

    def __init__(self, world_size: int, work_out: Callable[[int], RankPosition]) -> None:
        self._ranks, self._work_out = range(world_size), work_out
        self.known: dict[int, RankPosition] = {}

    def __getitem__(self, rank: int) -> RankPosition:
        if rank not in self._ranks:
            raise KeyError(rank)
        if rank not in self.known:
            self.known[rank] = self._work_out(rank)
        return self.known[rank]

    def __contains__(self, rank: object) -> bool:
        return rank in self._ranks

    def __iter__(self) -> Iterator[int]:
        return iter(self._ranks)

    def __len__(self) -> int:
        return len(self._ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
