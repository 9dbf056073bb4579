"""How the ranks of a job agree on a key prefix that no earlier attempt at the job has used.

torchrun's store can outlive a restart, and nothing that torchrun tells a rank identifies the attempt: each
node counts restarts by itself, and a restart for a node that joins or leaves is not counted at all. Nor can a
rank tell from the store whether a key was written by a live rank or a dead one. So the ranks shake hands:

1. Every rank draws a serial number from a counter in the store. Rank 0's is the number of the attempt.
2. Rank 0 keeps announcing that number, with the latest serial number drawn, until all ranks have joined.
3. Another rank believes an announcement whose latest serial number is at least its own, since rank 0 must
   have been alive after that rank drew its number.

A thread does the announcing and the listening, because a rank may be inside a collective at the time, waiting
for the very rank that needs to hear from it.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5


class Handshake:
    """One rank's side of the agreement on the number of the attempt.

    When the rank learns that number, `on_join(store, attempt)` is called once, with `lock` held.
    """

    def __init__(self, store: Any, rank: int, world_size: int, on_join: Callable[[Any, int], None]) -> None:
        self.lock = threading.RLock()
        self._store = store
        self._rank, self._world_size = rank, world_size
        self._on_join = on_join
        self._serial = 0
        self._attempt: int | None = None
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="shardpipes-handshake", daemon=True)
        # If the store has gone, the rank finds that out, and reports it, when it needs the store.
        with contextlib.suppress(RuntimeError):
            if not self._exchange(store):
                self._thread.start()

    def attempt(self) -> int | None:
        """Return the number of this attempt without waiting, or `None` if rank 0 has not answered yet."""
        if self._attempt is None:
            self._exchange(self._store)
        return self._attempt

    def stop(self) -> None:
        """End the thread, which would abort the process if it were inside torch when Python exits."""
        self._stopped = True
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout=10 * _LONGEST_PAUSE)

    def _run(self) -> None:
        started = time.monotonic()
        with contextlib.suppress(RuntimeError):
            store = _own_connection(self._store)
            while not self._stopped and not self._exchange(store):
                time.sleep(min(_SHORTEST_PAUSE + (time.monotonic() - started) / 10, _LONGEST_PAUSE))

    def _exchange(self, store: Any) -> bool:
        """Announce or listen once, and return whether this rank's part is done."""
        self._serial = self._serial or store.add("serial", 1)
        if self._rank == 0:
            self._join(store, self._serial)
            store.set("announcement", json.dumps([self._serial, store.add("serial", 0)]))
            return bool(store.add(f"{self._serial}/joined", 0) >= self._world_size)
        if self._attempt is None and store.check(["announcement"]):
            attempt, latest_serial = json.loads(store.get("announcement"))
            if latest_serial >= self._serial:
                self._join(store, attempt)
        return self._attempt is not None

    def _join(self, store: Any, attempt: int) -> None:
        with self.lock:
            if self._attempt is None:
                self._on_join(store, attempt)
                store.add(f"{attempt}/joined", 1)
                self._attempt = attempt


def _own_connection(store: Any) -> Any:
    """Return a second connection to the store for the thread, if the store can make one.

    A backend that connects lazily occupies the rank's own connection while it waits for the other ranks.
    """
    try:
        return store.clone()
    except (AttributeError, RuntimeError):  # older versions of torch and custom stores cannot clone
        return store
