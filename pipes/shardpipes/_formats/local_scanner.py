"""Scanning local shards, on the planner's threads and on workers that are idle."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import TypeAlias

from shardpipes._formats.catalog import Catalog
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._io.stores import OpenFile

Offer: TypeAlias = Callable[[Callable[[], Catalog]], Future[Catalog | None] | None]
"""It gives a job to an idle worker, or returns `None` if there is none. A job that fails gives `None`."""

_SLOW_READ_SECONDS = 200e-6
_PATIENCE_SECONDS = 0.1
_MANY_SAMPLES = 2000
"""A smaller shard is scanned in less time than its catalog would take to come back from a worker."""


class LocalScanner:
    """Scans local shards for several threads, and lets them run together only while reads are slow.

    On a cold or network disk, a thread releases the lock during its reads, so that the waits overlap. Where
    reads are quick, a thread keeps the lock for a whole shard, because threads that drop the GIL at every
    read slow each other down many times over. An idle worker shows that the planner is the limit, and so
    takes the next scan, if the last one has found many samples.
    """

    def __init__(self, shard_format: ShardFormat, cancel: threading.Event, offer: Offer | None) -> None:
        self._format = shard_format
        self._cancel = cancel
        self._offer = offer
        self._lock = threading.Lock()
        self._last_count = 0

    def scan(self, file: OpenFile) -> Catalog:
        job = partial(_scan_on_a_worker, self._format, file.path)
        with self._lock:
            is_worthwhile = self._last_count >= _MANY_SAMPLES and not self._cancel.is_set()
            elsewhere = self._offer(job) if self._offer is not None and is_worthwhile else None
            catalog = self._scan_here(file) if elsewhere is None else None
        if (catalog := catalog if elsewhere is None else elsewhere.result()) is None:
            self._offer = None
            return self.scan(file)
        file.check_unchanged()  # otherwise a shard that is being written would look damaged
        self._last_count = catalog.count
        return catalog

    def _scan_here(self, file: OpenFile) -> Catalog:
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

        return self._format.scan(read)


def _scan_on_a_worker(shard_format: ShardFormat, path: str) -> Catalog:
    """Give up if most of the time goes into waiting for the disk, which threads can do side by side."""
    file, started, cpu_started = OpenFile(path), time.perf_counter(), time.thread_time()

    def read(offset: int, size: int) -> bytes:
        elapsed = time.perf_counter() - started
        if elapsed > _PATIENCE_SECONDS and elapsed > 4 * (time.thread_time() - cpu_started):
            raise CancelledError
        return file.read(offset, size)

    return shard_format.scan(read)
