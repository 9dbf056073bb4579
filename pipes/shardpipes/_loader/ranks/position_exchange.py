"""Sharing where each rank stands, so that any one rank's state resumes them all."""

from __future__ import annotations

import contextlib
import time
from collections import deque

from shardpipes._errors import WorkerError
from shardpipes._exec.services.distributed import Ranks
from shardpipes._loader.ranks.rank_store import board_of
from shardpipes._loader.state import Position
from shardpipes._model.keyed_random import digest
from shardpipes._stages.runtime.context import Mark

_KEPT = 3  # another rank may be a step or two ahead of the one that saves
_LEAST_INTERVAL, _INTERVAL_A_RANK = 0.02, 0.001


class MarkExchange:
    """A mark that is some steps old will do, since a resumed rank passes over the items in between."""

    def __init__(self, ranks: Ranks, loader: str, start: Position) -> None:
        self._ranks = ranks
        self._board = board_of(ranks)
        self._prefix = f"marks/{loader}/{start.epoch % 2}"  # a rank may be in the next epoch already
        self._pass = digest(start.seed, start.epoch, start.counted, start.eras)
        self._inherited = start.marks
        self._recent: deque[Mark] = deque(maxlen=_KEPT)
        self._interval = max(_LEAST_INTERVAL, _INTERVAL_A_RANK * ranks.world_size)
        self._due = 0.0

    def publish(self, mark: Mark) -> bool:
        """False if it is too soon after the last."""
        if time.monotonic() < self._due:
            return False
        self._due = time.monotonic() + self._interval
        self._recent.append(mark)
        with contextlib.suppress(WorkerError):  # if rank 0 has ended, reading can go on without it
            self._board.put(f"{self._prefix}/{self._ranks.rank}", [self._pass, list(self._recent)])
        return True

    def collect(self, own: Mark) -> dict[int, Mark]:
        """Marks that bring every rank to this one's step."""
        published = {}
        with contextlib.suppress(WorkerError):  # a checkpoint after a failure is slower to resume, but exact
            published = self._board.of_ranks(self._prefix, self._ranks.world_size)
        marks = {}
        for rank in range(self._ranks.world_size):
            name, recent = published.get(rank, (None, ()))
            known = [
                Mark(),
                self._inherited.get(rank, Mark()),
                *(Mark(*mark) for mark in recent if name == self._pass),
            ]
            latest = max((mark for mark in known if mark.taken <= own.steps), key=lambda mark: mark.taken)
            marks[rank] = latest._replace(steps=own.steps)
        return marks | {self._ranks.rank: own}
