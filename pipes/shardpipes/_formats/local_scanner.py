"""Scanning local shards on several threads."""

from __future__ import annotations

import threading
import time
from concurrent.futures import CancelledError

from shardpipes._formats.catalog import Catalog
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._io.stores import OpenFile

_SLOW_READ_SECONDS = 200e-6


class LocalScanner:
    """Scans local shards for several threads, and lets them run together only while reads are slow.

    On a cold or network disk, a thread releases the lock during its reads, so that the waits overlap. Where
    reads are quick, a thread keeps the lock for a whole shard, because threads that drop the GIL at every
    read slow each other down many times over.
    """

    def __init__(self, shard_format: ShardFormat, cancel: threading.Event) -> None:
        self._format = shard_format
        self._cancel = cancel
        self._lock = threading.Lock()

    def scan(self, file: OpenFile) -> Catalog:
        last_read_was_slow = False

        def read(offset: int, size: int) -> bytes:
            nonlocal last_read_was_slow
            if self._cancel.is_set():
                raise CancelledError
            unlocked = last_read_was_slow
            if unlocked:
                self._lock.release()
            try:
                started = time.perf_counter()
                data = file.read(offset, size)
                last_read_was_slow = time.perf_counter() - started > _SLOW_READ_SECONDS
            finally:
                if unlocked:
                    self._lock.acquire()
            return data

        with self._lock:
            catalog = self._format.scan(read)
        file.check_unchanged()  # otherwise a shard that is being written would look damaged
        return catalog
