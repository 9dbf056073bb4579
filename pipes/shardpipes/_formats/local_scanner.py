"""Walking local shards on several threads."""

from __future__ import annotations

import threading
import time
from concurrent.futures import CancelledError

from shardpipes._formats.catalog import Catalog, Naming, scan
from shardpipes._formats.tar.vectorised_scan import vectorised_scan
from shardpipes._io.stores import Descriptor

_SLOW_READ = 200e-6


class Scanner:
    """On a cold or network disk the threads overlap their waits.

    Where reads are quick they take turns, a shard each, because threads that drop the GIL at every header
    slow each other down many times over.
    """

    def __init__(self, naming: Naming, cancel: threading.Event) -> None:
        self._naming = naming
        self._cancel = cancel
        self._turn = threading.Lock()

    def scan(self, file: Descriptor) -> Catalog:
        slow = False

        def read(offset: int, size: int) -> bytes:
            nonlocal slow
            if self._cancel.is_set():
                raise CancelledError
            overlap = slow
            if overlap:
                self._turn.release()
            try:
                started = time.perf_counter()
                data = file.read(offset, size)
                slow = time.perf_counter() - started > _SLOW_READ
            finally:
                if overlap:
                    self._turn.acquire()
            return data

        with self._turn:
            is_usual = self._naming._replace(drops_bad_samples=False) == Naming()
            catalog = (vectorised_scan(read) if is_usual else None) or scan(read, self._naming)
        file.check_unchanged()  # or a shard that is being written would pass for a damaged one
        return catalog
