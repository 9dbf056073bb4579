"""Opening shards ahead of their use, several at a time."""

from __future__ import annotations

import threading
import time
import weakref
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import NamedTuple

from shardpipes._storage.catalog import Catalog, scan
from shardpipes._storage.files import Descriptor, LocalFile, Store, unreadable
from shardpipes._storage.listing import local_path
from shardpipes._storage.names import KeyRule
from shardpipes._storage.spool import GZIP_MAGIC, unpack

_MOST_THREADS = 32
_SLOW_READ = 200e-6


class OpenShard(NamedTuple):
    store: Store
    catalog: Catalog


class Opener:
    """Scans shards on threads.

    On a cold or network disk the threads overlap their waits. Where reads are quick they take turns, a
    shard each, because threads that drop the GIL at every header slow each other down many times over.
    """

    def __init__(self, rule: KeyRule, *, whole_names: bool, threads: int, scratch: str | None) -> None:
        self._rule = rule
        self._whole_names = whole_names
        self._scratch = scratch
        self._threads = ThreadPoolExecutor(min(threads, _MOST_THREADS), "shardpipes-scan")
        self._turn = threading.Lock()
        self._closed = False
        self._in_use: weakref.WeakValueDictionary[str, Future[OpenShard]] = weakref.WeakValueDictionary()

    def open(self, url: str) -> Future[OpenShard]:
        """A shard that is drawn again while its future is held is scanned once."""
        future = self._in_use.get(url)
        if future is None:
            future = self._in_use[url] = self._threads.submit(self._open, url)
        return future

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _check_wanted(self) -> None:
        if self._closed or not threading.main_thread().is_alive():
            raise CancelledError

    def _open(self, url: str) -> OpenShard:
        path = local_path(url)
        try:
            file = Descriptor(path)
            if file.read(0, len(GZIP_MAGIC)) != GZIP_MAGIC:
                return OpenShard(LocalFile(path, file.stat.st_size, file.stat.st_mtime_ns), self._scan(file))
            spooled, damage = unpack(path, self._scratch, self._check_wanted)
            catalog = self._scan(Descriptor(spooled.path))
            catalog.damage = damage or catalog.damage
            return OpenShard(spooled, catalog)
        except OSError as error:
            raise unreadable(error) from error

    def _scan(self, file: Descriptor) -> Catalog:
        slow = False

        def read(offset: int, size: int) -> bytes:
            nonlocal slow
            self._check_wanted()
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
            return scan(read, self._rule, whole_names=self._whole_names)
