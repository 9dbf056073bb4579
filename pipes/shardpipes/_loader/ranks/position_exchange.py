"""Sharing where each rank stands, so that any one rank's state resumes them all."""

from __future__ import annotations

import contextlib
import time
from collections import deque

from shardpipes._errors import WorkerError
from shardpipes._exec.services.distributed import Ranks
from shardpipes._loader.on_demand import PositionsOnDemand
from shardpipes._loader.position import LoaderPosition
from shardpipes._loader.ranks.rank_store import rank_store_of
from shardpipes._loader.users_objects import has_own_states
from shardpipes._model.keyed_random import digest
from shardpipes._model.state import RankPosition

_POSITIONS_KEPT = 3  # another rank may be a step or two ahead of the one that saves
_LEAST_INTERVAL, _INTERVAL_PER_RANK = 0.02, 0.001
_LONGEST_WAIT = 30


class PositionExchange:
    """Publishes this rank's positions in the rank store, and collects those of the other ranks.

    A position that is some steps old is good enough, since a resumed rank passes over the items in between.
    The start of the epoch is not, if the graph has an object of the user's with a state, which may have
    lasted from earlier epochs. So each rank's first position is then kept, and waited for.
    """

    def __init__(self, ranks: Ranks, loader_name: str, start: LoaderPosition) -> None:
        self._ranks = ranks
        self._store = rank_store_of(ranks)
        # Neighbouring epochs have separate keys, since another rank may be in the next epoch already.
        self._prefix = f"positions/{loader_name}/{start.epoch % 2}"
        self._pass_digest = digest(
            start.seed,
            start.epoch,
            start.counted,
            start.resizes,
            start.ledger and start.ledger.digest,
            start.dealt,
            start.step if start.dealt else 0,
        )
        self._start_positions = start.rank_positions
        self._recent: deque[RankPosition] = deque(maxlen=_POSITIONS_KEPT)
        self._interval = max(_LEAST_INTERVAL, _INTERVAL_PER_RANK * ranks.world_size)
        self._next_publication = 0.0
        self._first: list[RankPosition] = []
        self._wait_until: float | None = None
        if isinstance(start.rank_positions, PositionsOnDemand):
            with contextlib.suppress(WorkerError):
                own = [self._pass_digest, start.rank_positions[ranks.rank]]
                self._store.put(f"{self._prefix}/starts/{ranks.rank}", own)

    def publish(self, position: RankPosition, *, at_once: bool = False) -> bool:
        """Publish the position unless it is too soon after the last one, and return whether it was time."""
        if time.monotonic() < self._next_publication and not at_once:
            return False
        self._next_publication = time.monotonic() + self._interval
        if not self._recent and has_own_states(position):
            self._first.append(position)
        self._recent.append(position)
        with contextlib.suppress(WorkerError):  # if rank 0 has ended, reading can go on without it
            self._store.put(
                f"{self._prefix}/{self._ranks.rank}", [self._pass_digest, [*self._first, *self._recent]]
            )
        return True

    def collect(self, own: RankPosition) -> dict[int, RankPosition]:
        """Return for every rank a position from which it can resume at this rank's step."""
        positions = self._published(own)
        while self._first and own.taken and not all(position.taken for position in positions.values()):
            self._wait_until = self._wait_until or time.monotonic() + _LONGEST_WAIT
            if time.monotonic() > self._wait_until:
                break
            time.sleep(_LEAST_INTERVAL)
            positions = self._published(own)
        return positions

    def _learn_starts(self) -> None:
        """Take the other ranks' word for where they began, which would be costly to work out here."""
        starts = self._start_positions
        if isinstance(starts, PositionsOnDemand) and len(starts.known) < len(starts):
            published = self._store.values_by_rank(f"{self._prefix}/starts", len(starts))
            for rank, (pass_digest, fields) in published.items():
                if pass_digest == self._pass_digest:
                    starts.known.setdefault(rank, RankPosition(*fields))

    def _published(self, own: RankPosition) -> dict[int, RankPosition]:
        published = {}
        # If the store has gone, older positions are used. The state is then slower to resume, but exact.
        with contextlib.suppress(WorkerError):
            published = self._store.values_by_rank(self._prefix, self._ranks.world_size)
            self._learn_starts()
        positions = {}
        for rank in range(self._ranks.world_size):
            known = [RankPosition(), self._start_positions.get(rank, RankPosition())]
            pass_digest, recent = published.get(rank, (None, ()))
            if pass_digest == self._pass_digest:
                known += [RankPosition(*fields) for fields in recent]
            not_ahead = [position for position in known if position.taken <= own.steps]
            positions[rank] = max(reversed(not_ahead), key=lambda position: position.taken)._replace(
                steps=own.steps
            )
        return positions | {self._ranks.rank: own}
