"""The rank store, in which ranks leave values for each other, kept within the process group's store.

No call here waits for another rank.
"""

from __future__ import annotations

import contextlib
import json
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from shardpipes._errors import WorkerError, summary
from shardpipes._exec.services.distributed import Ranks
from shardpipes._io.job_store import store_of
from shardpipes._loader.ranks.attempt import Handshake
from shardpipes._model.keyed_random import digest

_rank_stores: weakref.WeakKeyDictionary[Any, dict[int, RankStore]] = weakref.WeakKeyDictionary()


@dataclass
class _UnsentWrites:
    """What a rank has written before it knew the number of the attempt, which is the prefix of the keys."""

    sums: Counter[str] = field(default_factory=Counter)
    maxima: Counter[str] = field(default_factory=Counter)
    values: dict[str, str] = field(default_factory=dict)

    def send(self, store: Any, attempt: int) -> None:
        store = _prefixed(attempt, store)
        for key, value in self.values.items():
            store.set(key, value)
        for key, least in self.maxima.items():
            _raise_to(store, key, least)
        # The sums go last: a rank that is counted as having run out must have reported all of its steps.
        for key, amount in self.sums.items():
            store.add(key, amount)


class RankStore:
    """The keys that a set of ranks shares in this attempt at the job.

    Until rank 0 has said which attempt this is, a rank keeps its writes to itself and sees those of no other
    rank.
    """

    def __init__(self, ranks: Ranks) -> None:
        # On torch 2.6 to 2.9, the groups that `split_group` makes share one store and one prefix.
        first = dist.get_rank(ranks.group) % ranks.stride
        members = dist.get_process_group_ranks(ranks.group)[first :: ranks.stride]
        self._group_store = _prefixed(f"shardpipes/{digest(members):016x}", store_of(ranks.group))
        self._store: Any = None
        self._unsent = _UnsentWrites()
        self._handshake = Handshake(self._group_store, ranks.rank, ranks.world_size, self._unsent.send)
        weakref.finalize(self, self._handshake.stop)
        self.local_counts: Counter[str] = Counter()
        """This process's own record of what it has done, so that the store is not told anything twice."""

    @property
    def joined(self) -> bool:
        """Whether this rank knows the number of the attempt, and so can see what other ranks write."""
        with self._access() as store:
            return store is not None

    def add(self, key: str, amount: int = 0) -> int:
        """Add to a shared sum and return the result, so that the default amount only reads it."""
        with self._access() as store:
            if store is not None:
                return int(store.add(key, amount))
            self._unsent.sums[key] += amount
            return self._unsent.sums[key]

    def raise_to(self, key: str, least: int = 0) -> int:
        """Raise a shared number to at least `least`, and return its value."""
        with self._access() as store:
            if store is not None:
                return _raise_to(store, key, least)
            self._unsent.maxima[key] = max(self._unsent.maxima[key], least)
            return self._unsent.maxima[key]

    def put(self, key: str, value: Any) -> None:
        text = json.dumps(value, separators=(",", ":"))
        with self._access() as store:
            if store is not None:
                store.set(key, text)
            else:
                self._unsent.values[key] = text

    def has(self, key: str) -> bool:
        with self._access() as store:
            return key in self._unsent.values if store is None else bool(store.check([key]))

    def remove(self, key: str) -> None:
        """Delete a sum to which all ranks have added, which implies that this rank has joined."""
        with self._access() as store:
            store.delete_key(key)

    def values_by_rank(self, prefix: str, world_size: int) -> dict[int, Any]:
        """Return the value under `prefix/rank` for each rank that has put one.

        These keys must never be removed, because getting a missing key would wait for it.
        """
        keys = {rank: f"{prefix}/{rank}" for rank in range(world_size)}
        with self._access() as store:
            if store is None:
                return {}
            if not store.check(list(keys.values())):
                keys = {rank: key for rank, key in keys.items() if store.check([key])}
            values = store.multi_get(list(keys.values())) if keys else []
        return {rank: json.loads(value) for rank, value in zip(keys, values, strict=True)}

    @contextlib.contextmanager
    def _access(self) -> Iterator[Any]:
        """Give this attempt's part of the store, or `None` if the attempt is not known yet."""
        try:
            with self._handshake.lock:
                if self._store is None and (attempt := self._handshake.attempt()) is not None:
                    self._store = _prefixed(attempt, self._group_store)
                yield self._store
        except RuntimeError as error:
            raise WorkerError(
                f"The process group's store cannot be reached, so rank 0 has probably ended: {summary(error)}"
            ) from error


def rank_store_of(ranks: Ranks) -> RankStore:
    """Return the one rank store that all loaders of this process share for these ranks."""
    by_stride = _rank_stores.setdefault(ranks.group, {})
    if ranks.stride not in by_stride:
        by_stride[ranks.stride] = RankStore(ranks)
    return by_stride[ranks.stride]


def _raise_to(store: Any, key: str, least: int) -> int:
    """Raise a number in a torch store by compare-and-set, starting with the guess that it is one less."""
    seen = str(least - 1) if least > 1 else ""
    while True:
        found = store.compare_set(key, seen, str(least)).decode()
        if int(found) >= least:
            return int(found)
        seen = "" if found == seen else found  # for a missing key, the store returns the expected value


def _prefixed(prefix: object, store: Any) -> Any:
    return dist.PrefixStore(str(prefix), store)  # type: ignore[attr-defined]
