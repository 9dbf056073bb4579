"""How ranks find each other in a pass, wait for each other, and explain a wait that cannot end.

A pass is identified by a digest of its settings, such as the graph, seed and epoch, and not by a count of
passes. So one rank may peek at some batches without the others. Ranks that disagree on a setting never find
each other, and the error says how they differ.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from shardpipes._errors import PipeError, StateError, WorkerError
from shardpipes._exec.services.distributed import Ranks
from shardpipes._loader.ranks.rank_store import rank_store_of
from shardpipes._model.keyed_random import MASK, digest
from shardpipes._plan.fingerprint import difference
from shardpipes._runtime.context import SharedByRanks, log

_POLL_SECONDS = 1
_WARN_SECONDS = 30
_ALONE_HINT = "To read on one rank alone, give its loader DistributedReadingService(rank=0, world_size=1)."


class Rendezvous:
    """One rank's part in a pass that all ranks make together, whose keys in the store start with `name`."""

    def __init__(self, ranks: Ranks, settings: dict[str, Any]) -> None:
        self.ranks = ranks
        self.rank_store = rank_store_of(ranks)
        self._settings = settings
        self._settings_digest = f"{digest(settings):016x}"
        counts = self.rank_store.local_counts
        # The same pass may be run again, so its name includes how often it has ended before. All ranks end a
        # pass together, so they agree on that count.
        self.name = f"{self._settings_digest}.{counts[self._settings_digest]}"
        self._all_arrived = False
        self._compared: dict[str, SharedByRanks] = {}
        self._started = time.monotonic()
        self._publish_status()
        if not counts[arrived := f"{self.name}/arrived"]:  # a rank that starts the pass again counts once
            counts[arrived] = 1
            self.rank_store.add(arrived, 1)

    def check_arrivals(self) -> None:
        """Raise if some rank has not started this pass within the timeout.

        An endless pass never waits for the other ranks, so it would not notice that otherwise.
        """
        if time.monotonic() - self._started > self.ranks.timeout and not self._have_all_arrived():
            raise self._diagnosis(self._other_statuses())

    def compare(self, shared: SharedByRanks) -> None:
        """Raise if another rank has found other items in a source that the ranks divide."""
        self._compared[shared.name] = shared
        with contextlib.suppress(WorkerError):  # if rank 0 has ended, reading can go on without it
            # The digests of all ranks are equal if this one is both the highest and the lowest.
            for side, number in ("high", shared.digest + 1), ("low", MASK + 1 - shared.digest):
                if self.rank_store.raise_to(f"{self.name}/{side}/{shared.name}", number) != number:
                    raise StateError(
                        "it gives other items on this rank than on another, so sharding_filter would lose "
                        "some and repeat others. Give its shuffles the same seed on all ranks, or turn them "
                        "off and use detshuffle. If it has been split already, leave that split out.",
                        stage=shared.stage,
                    )

    def end(self) -> None:
        """Wait until all ranks have at least started this pass, and count it as ended."""
        self.wait(self._have_all_arrived)
        for shared in list(self._compared.values()):  # before it had heard from rank 0, a rank saw no other
            self.compare(shared)
        self.rank_store.local_counts[self._settings_digest] += 1

    def wait(self, done: Callable[[], bool]) -> None:
        """Poll until `done()` is true, and raise if the ranks are deadlocked or the timeout is over."""
        started, polls = time.monotonic(), 0
        blocked = None  # the others' statuses at the last poll, if all of those ranks were waiting
        try:
            while not done():
                waited = time.monotonic() - started
                if waited > min((polls + 1) * _POLL_SECONDS, self.ranks.timeout):
                    polls += 1
                    self._publish_status(waiting_since=started)
                    others = self._other_statuses()
                    # If every rank is still in the same wait as at the last poll, and some are in another
                    # pass, then none of the waits can end.
                    is_deadlock = others == blocked and any(o["name"] != self.name for o in others.values())
                    if (is_deadlock or waited > self.ranks.timeout) and not done():
                        raise self._diagnosis(others)
                    blocked = others if all(other["waiting"] for other in others.values()) else None
                    if polls * _POLL_SECONDS == _WARN_SECONDS:
                        log.warning("Still waiting. %s", self._diagnosis(others))
                time.sleep(min(0.0002 + waited / 10, 0.05))
        except (StateError, WorkerError):
            polls = 0  # the status stays "waiting", so that the other ranks can explain their own errors
            raise
        finally:
            if polls:
                self._publish_status()

    def _have_all_arrived(self) -> bool:
        if not self._all_arrived:
            self._all_arrived = True  # if the store has gone, there is nobody left to disagree with
            with contextlib.suppress(WorkerError):
                self._all_arrived = self.rank_store.add(f"{self.name}/arrived") >= self.ranks.world_size
        return self._all_arrived

    def _publish_status(self, waiting_since: float | None = None) -> None:
        """Tell the other ranks which pass this one is in, and whether it is waiting."""
        status = {"name": self.name, "waiting": waiting_since, **self._settings}
        self.rank_store.put(f"status/{self.ranks.rank}", status)

    def _other_statuses(self) -> dict[int, dict[str, Any]]:
        """Return the latest status of each other rank, whose name is `None` if it has published none."""
        silent = {"name": None, "waiting": None}
        if not self.rank_store.joined:  # without rank 0, nothing is known of the others
            return {0: silent}
        statuses = self.rank_store.values_by_rank("status", self.ranks.world_size)
        others = [rank for rank in range(self.ranks.world_size) if rank != self.ranks.rank]
        return {rank: statuses.get(rank, silent) for rank in others}

    def _diagnosis(self, others: dict[int, dict[str, Any]]) -> PipeError:
        """Return the error that best explains why this rank is still waiting."""
        here = f"Rank {self.ranks.rank} is in epoch {self._settings['epoch']}"
        absent = {rank: other for rank, other in others.items() if other["name"] != self.name}
        not_started = f"{here}, which {_list_ranks(absent)} did not start."
        for rank, other in absent.items():
            if other["name"] is not None and (how := _disagreement(other, self._settings)):
                return StateError(
                    f"{not_started} The latest pass of rank {rank} differs: {how}. All ranks need the same "
                    f"graph, data, seed, epoch and state. {_ALONE_HINT}"
                )
        if absent:
            return WorkerError(f"{not_started} {_ALONE_HINT}")
        busy = [rank for rank, other in others.items() if not other["waiting"]] or list(others)
        return WorkerError(
            f"{here}, and {_list_ranks(busy)} neither took a step nor reached its end. A rank may have died, "
            f"be stuck, or have left the loop alone. The timeout is {self.ranks.timeout:g} s."
        )


def seed_of_rank_0(ranks: Ranks, own: int) -> int:
    """Return the seed with which rank 0 has first called this. Ranks that cannot talk all take 0."""
    if ranks.group is None:
        return 0
    store, deadline = rank_store_of(ranks), time.monotonic() + ranks.timeout
    if ranks.rank == 0 and not store.has("seed/0"):
        store.put("seed/0", own)
    while not (seeds := store.values_by_rank("seed", 1)):
        if time.monotonic() > deadline:
            raise WorkerError(f"Rank 0 has not started a pass, and so has not told its seed. {_ALONE_HINT}")
        time.sleep(0.01)
    return int(seeds[0])


def _disagreement(theirs: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """Describe the first setting in which another rank differs from this one, if there is any."""
    for setting, value in ours.items():
        if setting == "graph" and (changed := difference(theirs[setting], value)):
            return f"from there to here, {changed}"
        if setting != "graph" and theirs[setting] != value:
            return f"its {setting} is {theirs[setting]!r}, not {value!r}"
    return None


def _list_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    noun = "ranks" if len(numbers) > 1 else "rank"
    more = f" and {len(numbers) - 16} more" if len(numbers) > 16 else ""
    return f"{noun} {', '.join(numbers[:16])}{more}"
