"""Sharing where each rank stands, so that any one rank's state resumes them all."""

from __future__ import annotations

import contextlib
import time
from collections import deque

from shardpipes._errors import WorkerError
from shardpipes._exec.services.distributed import Ranks
from shardpipes._loader.ranks.rank_store import rank_store_of
from shardpipes._loader.state import LoaderPosition
from shardpipes._model.keyed_random import digest
from shardpipes._model.state import RankPosition

_KEPT = 3  # another rank may be a step or two ahead of the one that saves
_LEAST_INTERVAL, _INTERVAL_A_RANK = 0.02, 0.001


class PositionExchange:
    """A mark that is some steps old will do, since a resumed rank passes over the items in between."""

    def __init__(self, ranks: Ranks, loader: str, start: LoaderPosition) -> None:
        self._ranks = ranks
        self._rank_store = rank_store_of(ranks)
        self._prefix = f"marks/{loader}/{start.epoch % 2}"  # a rank may be in the next epoch already
        self._pass = digest(start.seed, start.epoch, start.counted, start.resizes)
        self._inherited = start.rank_positions
        self._recent: deque[RankPosition] = deque(maxlen=_KEPT)
        self._interval = max(_LEAST_INTERVAL, _INTERVAL_A_RANK * ranks.world_size)
        self._due = 0.0

    def publish(self, rank_position: RankPosition) -> bool:
        """False if it is too soon after the last."""
        if time.monotonic() < self._due:
            return False
        self._due = time.monotonic() + self._interval
        self._recent.append(rank_position)
        with contextlib.suppress(WorkerError):  # if rank 0 has ended, reading can go on without it
            self._rank_store.put(f"{self._prefix}/{self._ranks.rank}", [self._pass, list(self._recent)])
        return True

    def collect(self, own: RankPosition) -> dict[int, RankPosition]:
        """Marks that bring every rank to this one's step."""
        published = {}
        with contextlib.suppress(WorkerError):  # a checkpoint after a failure is slower to resume, but exact
            published = self._rank_store.of_ranks(self._prefix, self._ranks.world_size)
        rank_positions = {}
        for rank in range(self._ranks.world_size):
            name, recent = published.get(rank, (None, ()))
            known = [
                RankPosition(),
                self._inherited.get(rank, RankPosition()),
                *(RankPosition(*rank_position) for rank_position in recent if name == self._pass),
            ]
            latest = max(
                (rank_position for rank_position in known if rank_position.taken <= own.steps),
                key=lambda rank_position: rank_position.taken,
            )
            rank_positions[rank] = latest._replace(steps=own.steps)
        return rank_positions | {self._ranks.rank: own}
