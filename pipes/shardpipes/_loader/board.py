"""The process group's store, as a board on which ranks leave notes. No call here waits for another rank."""

from __future__ import annotations

import contextlib
import json
import os
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from shardpipes._errors import WorkerError, summary

_boards: weakref.WeakKeyDictionary[Any, Board] = weakref.WeakKeyDictionary()


class Board:
    def __init__(self, group: Any) -> None:
        # A restarted job may find the store of the attempt before it.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"shardpipes/{attempt}", _store_of(group))  # type: ignore[attr-defined]
        self.memory: Counter[str] = Counter()
        """What this process has done, which the store must not be told twice."""

    def add(self, key: str, amount: int = 0) -> int:
        with _reaching():
            return self._store.add(key, amount)

    def raise_to(self, key: str, least: int = 0) -> int:
        """A number that only grows. Returns it."""
        with _reaching():
            seen = str(least - 1) if least > 1 else ""
            while True:
                found = self._store.compare_set(key, seen, str(least)).decode()
                if int(found) >= least:
                    return int(found)
                seen = "" if found == seen else found  # for a missing key, the answer is what was expected

    def put(self, key: str, value: Any) -> None:
        with _reaching():
            self._store.set(key, json.dumps(value, separators=(",", ":")))

    def has(self, key: str) -> bool:
        with _reaching():
            return self._store.check([key])

    def remove(self, key: str) -> None:
        with _reaching():
            self._store.delete_key(key)

    def of_ranks(self, prefix: str, world_size: int) -> dict[int, Any]:
        """What each rank has put. These keys are never removed, or getting one could wait."""
        keys = {rank: f"{prefix}/{rank}" for rank in range(world_size)}
        with _reaching():
            if not self._store.check(list(keys.values())):
                keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
            values = self._store.multi_get(list(keys.values())) if keys else []
        return {rank: json.loads(value) for rank, value in zip(keys, values, strict=True)}


def _store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)  # before torch had that method


def board_of(group: Any) -> Board:
    if group not in _boards:
        _boards[group] = Board(group)
    return _boards[group]


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerError(
            f"The process group's store cannot be reached, so rank 0 has probably ended: {summary(error)}"
        ) from error
