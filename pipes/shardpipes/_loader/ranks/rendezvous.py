"""One pass, as all ranks see it.

A pass goes by a digest of its graph, seed and epoch, not by a count, so one rank may look at some batches
alone. Ranks that disagree on any of these never meet, and the error says how they differ.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from shardpipes._errors import PipeError, StateError, WorkerError
from shardpipes._exec.services.distributed import Ranks
from shardpipes._loader.ranks.rank_store import rank_store_of
from shardpipes._model.keyed_random import digest
from shardpipes._plan.fingerprint import difference
from shardpipes._stages.runtime.context import log

_LOOK_SECONDS = 1
_WARN_SECONDS = 30
_ALONE = "To read on one rank alone, give its loader DistributedReadingService(rank=0, world_size=1)."


class Rendezvous:
    def __init__(self, ranks: Ranks, terms: dict[str, Any]) -> None:
        self.ranks = ranks
        self.rank_store = rank_store_of(ranks)
        self._terms = terms
        self._subject = f"{digest(terms):016x}"
        # All ranks end a pass together, so they agree on this count. The same pass may be run again.
        self.name = f"{self._subject}.{self.rank_store.memory[self._subject]}"
        self._all_came = False
        self._started = time.monotonic()
        self._say(waiting=False)
        if self.first_time("came"):
            self.rank_store.add(f"{self.name}/came", 1)

    def first_time(self, event: str) -> bool:
        self.rank_store.memory[f"{self.name}/{event}"] += 1
        return self.rank_store.memory[f"{self.name}/{event}"] == 1

    def check(self) -> None:
        """For a pass that may never end, and so never wait."""
        if not self._all_came and time.monotonic() - self._started > self.ranks.timeout and not self._came():
            raise self._failure(self._others())

    def end(self) -> None:
        self.wait(self._came)
        self.rank_store.memory[self._subject] += 1

    def wait(self, done: Callable[[], bool]) -> None:
        started, looks, stuck = time.monotonic(), 0, None
        try:
            while not done():
                waited = time.monotonic() - started
                if waited > min((looks + 1) * _LOOK_SECONDS, self.ranks.timeout):
                    looks += 1
                    self._say(waiting=started)
                    others = self._others()
                    # If all have been in the same waits for a whole look, none of them can end.
                    hopeless = others == stuck and any(o["name"] != self.name for o in others.values())
                    if (hopeless or waited > self.ranks.timeout) and not done():
                        raise self._failure(others)
                    stuck = others if all(other["waiting"] for other in others.values()) else None
                    if looks * _LOOK_SECONDS == _WARN_SECONDS:
                        log.warning("Still waiting. %s", self._failure(others))
                time.sleep(min(0.0002 + waited / 10, 0.05))
        except (StateError, WorkerError):
            looks = 0  # the note stays, for the other ranks' errors
            raise
        finally:
            if looks:
                self._say(waiting=False)

    def _came(self) -> bool:
        if not self._all_came:
            self._all_came = True  # if the store has gone, there is nobody left to disagree with
            with contextlib.suppress(WorkerError):
                self._all_came = self.rank_store.add(f"{self.name}/came") >= self.ranks.world_size
        return self._all_came

    def _say(self, waiting: float) -> None:
        self.rank_store.put(
            f"status/{self.ranks.rank}", {"name": self.name, "waiting": waiting, **self._terms}
        )

    def _others(self) -> dict[int, dict[str, Any]]:
        silent = {"name": None, "waiting": False}
        if not self.rank_store.joined:  # without rank 0, nothing is known of the others
            return {0: silent}
        said = self.rank_store.of_ranks("status", self.ranks.world_size)
        return {
            rank: said.get(rank, silent) for rank in range(self.ranks.world_size) if rank != self.ranks.rank
        }

    def _failure(self, others: dict[int, dict[str, Any]]) -> PipeError:
        here = f"Rank {self.ranks.rank} is in epoch {self._terms['epoch']}"
        absent = {rank: other for rank, other in others.items() if other["name"] != self.name}
        for rank, other in absent.items():
            if other["name"] is not None and (how := _disagreement(other, self._terms)):
                return StateError(
                    f"{here}, which {_named(absent)} did not start. The latest pass of rank {rank} differs: "
                    f"{how}. All ranks need the same graph, data, seed, epoch and state. {_ALONE}"
                )
        if absent:
            return WorkerError(f"{here}, which {_named(absent)} did not start. {_ALONE}")
        busy = [rank for rank, other in others.items() if not other["waiting"]] or list(others)
        return WorkerError(
            f"{here}, and {_named(busy)} neither took a step nor reached its end. A rank may have died, be "
            f"stuck, or have left the loop alone. The timeout is {self.ranks.timeout:g} s."
        )


def _disagreement(theirs: dict[str, Any], ours: dict[str, Any]) -> str | None:
    for term, value in ours.items():
        if term == "graph" and (changed := difference(theirs[term], value)):
            return f"from there to here, {changed}"
        if term != "graph" and theirs[term] != value:
            return f"its {term} is {theirs[term]!r}, not {value!r}"
    return None


def _named(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    more = f" and {len(numbers) - 16} more" * (len(numbers) > 16)
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers[:16])}{more}"
