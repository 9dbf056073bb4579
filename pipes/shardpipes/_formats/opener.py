"""Opening shards ahead of their use, and reading their samples."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from concurrent.futures import Future, wait
from functools import partial
from itertools import chain

from shardpipes._formats.catalog import places_in
from shardpipes._formats.local_scanner import Offer
from shardpipes._formats.routes import (
    IndexedRemoteShard,
    LocalShard,
    OpenedShard,
    ReadOptions,
    Router,
    SpooledShard,
)
from shardpipes._formats.shard_format import Samples, ShardFormat
from shardpipes._io.disk import spool
from shardpipes._io.remote_samples import RemoteSamples, SampleDownloader
from shardpipes._io.spooled_download import read_ahead
from shardpipes._io.thread_pool import ThreadPool
from shardpipes._io.urls import Shard, protocol
from shardpipes._traffic import traffic

OPEN_AHEAD = 8
"""How many remote shards to open early, since each takes a few round trips."""
_THREADS = 32
_QUICK_SECONDS = 0.01


class ShardOpener:
    """Opens shards in the background, and gives their samples.

    `open` starts the slow work on a thread pool. Everything else happens in the thread that reads the
    samples. `width` is the number of shards that are read at a time, and `tick` is called during waits.
    """

    def __init__(
        self,
        shard_format: ShardFormat,
        width: int,
        reading: ReadOptions,
        tick: spool.Tick = bool,
        offer: Offer | None = None,
    ) -> None:
        self.shard_format = shard_format
        self._width = width
        self._options = reading
        self._tick = tick
        self._cancel = threading.Event()
        self._open_pool = ThreadPool(1)
        self._spare_threads = min(max(width, OPEN_AHEAD), _THREADS) - 1
        self._downloader = SampleDownloader(ThreadPool(_THREADS), tick, shard_format.stored_size)
        self._router = Router(shard_format, reading, self._downloader.threads, self._cancel, offer)
        self._local: weakref.WeakValueDictionary[str, Future[OpenedShard]] = weakref.WeakValueDictionary()
        self._unread: list[Future[OpenedShard]] = []
        self._cache_commits: list[Future[None]] = []
        self._segments_read = 0

    def open(self, shard: Shard, *, in_sections: bool = False) -> Future[OpenedShard]:
        """Start to open a shard. Pass the future to `wait` or `samples` when the shard is needed."""
        future = self._open_pool.submit(partial(self._open, shard, self._local.get(shard.url), in_sections))
        if protocol(shard.url):
            self._add_spare_threads()
        else:
            self._local[shard.url] = future
        self._unread.append(future)
        return future

    def fails_to_open(self, future: Future[OpenedShard]) -> bool:
        """Wait for the attempt to open a shard, and return whether it failed."""
        self._wait_until_done(future)
        return future.exception() is not None

    def wait(self, future: Future[OpenedShard]) -> OpenedShard:
        """Wait until a shard is open and return it, or raise the error that kept it from opening."""
        self._wait_until_done(future)
        if not isinstance(opened := future.result(), SpooledShard) and future in self._unread:
            self._unread.remove(future)
        return opened

    def samples(self, future: Future[OpenedShard]) -> Samples:
        """Wait until a shard is open, and return an iterator over its samples."""
        opened = self.wait(future)
        if isinstance(opened, SpooledShard):
            return self._scan_download(future, opened)
        if isinstance(opened, IndexedRemoteShard):
            stores = self.remote_samples(opened)
            pages = (stores.of_page(*places_in(records)) for *_, records in opened.catalog.columns())
            rows = zip(opened.catalog, chain.from_iterable(pages), strict=True)
            return ((key, store, fields) for (key, fields), store in rows)
        return ((key, opened.store, fields) for key, fields in opened.catalog)

    def remote_samples(self, opened: IndexedRemoteShard) -> RemoteSamples:
        return RemoteSamples(opened.source, spool.current(), self._downloader)

    def _wait_until_done(self, future: Future[OpenedShard]) -> None:
        if self._spare_threads and not _finishes_quickly(future):
            self._add_spare_threads()
        spool.wait_for(future, self._while_waiting)

    def _add_spare_threads(self) -> None:
        """Grow the pool that opens shards from one thread to its full size.

        More threads help only by overlapping waits. With nothing to wait for, they just use more CPU time.
        """
        self._open_pool.grow(self._spare_threads)
        self._spare_threads = 0

    def _scan_download(self, future: Future[OpenedShard], opened: SpooledShard) -> Samples:
        """Yield a shard's samples as it arrives, and then commit any cached copy if it is undamaged."""
        opened.download.tick = self._while_waiting
        yield from self.shard_format.scan_download(
            opened.download, opened.restart, opened.catalog, self._options.whole_shards
        )
        self._unread.remove(future)
        self._segments_read += opened.download.reached
        opened.download.close()
        if opened.draft is not None and opened.catalog.damage is None:
            self._cache_commits = [commit for commit in self._cache_commits if not commit.done()]
            self._cache_commits.append(self._downloader.threads.submit(opened.draft.commit))

    def close(self) -> None:
        """Cancel all unread shards and wait for cache commits. Samples already given stay readable."""
        self._cancel.set()
        for future in self._unread:
            future.cancel()
            future.add_done_callback(_discard)
        self._unread.clear()
        if not sys.is_finalizing():  # when Python is exiting, the threads have already been stopped
            wait(self._cache_commits)

    def _while_waiting(self) -> bool:
        """Request more segments of the open downloads, and then call `tick`."""
        ready = [future.result() for future in self._unread if future.done() and not future.exception()]
        downloads = [
            opened.download
            for opened in ready
            if isinstance(opened, SpooledShard) and not opened.download.cancel.is_set()
        ]
        downloads.sort(key=lambda download: not download.reached)  # those being read come first
        # A mixture may be reading more than `width` shards at once.
        width = max(self._width, sum(bool(download.reached) for download in downloads))
        read_ahead(downloads, width, self._segments_read + sum(download.reached for download in downloads))
        return self._tick()

    def _open(self, shard: Shard, earlier: Future[OpenedShard] | None, in_sections: bool) -> OpenedShard:
        # If a local shard is asked for again while it is still open, reuse its scan.
        if earlier is not None and isinstance(opened := earlier.result(), LocalShard):
            return opened
        return self._router.open(shard, in_sections=in_sections)


def _finishes_quickly(future: Future[OpenedShard]) -> bool:
    """Wait a moment, and return whether the future finished with most of that time spent on the CPU."""
    if future.done():
        return True
    started, cpu_started = time.perf_counter(), time.process_time()
    done = wait([future], _QUICK_SECONDS).done
    traffic.get().waited += (elapsed := time.perf_counter() - started)
    return bool(done) and 2 * (time.process_time() - cpu_started) > elapsed


def _discard(future: Future[OpenedShard]) -> None:
    """Stop the download of a shard that will not be read, and delete its unfinished cache entry."""
    if future.cancelled() or future.exception():
        return
    if isinstance(opened := future.result(), SpooledShard):
        opened.download.close()
        if opened.draft is not None:
            opened.draft.discard()
