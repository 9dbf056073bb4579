"""Opening each file of rows in a pass, and making items of its rows."""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from shardpipes._errors import Damage, ShardError
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.routes import ReadOptions
from shardpipes._formats.rows.row_format import Block, Blocks, NoRows, RowFormat, Selection, key_prefix
from shardpipes._formats.rows.shard_file import ShardFile
from shardpipes._formats.rows.text import LinesFormat
from shardpipes._io.disk import spool
from shardpipes._io.remote.source import Source
from shardpipes._io.remote_samples import RemoteSamples, SampleDownloader
from shardpipes._io.thread_pool import ThreadPool
from shardpipes._io.urls import Shard, protocol
from shardpipes._model.blank_lines import BlankLines
from shardpipes._model.blocks import Items
from shardpipes._model.reference_table import Names
from shardpipes._model.rows import references_to
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._order.interleave import OpenShard
from shardpipes._runtime.context import Run
from shardpipes._sources.readers.row_selection import InSection, selection_of
from shardpipes._sources.readers.shard_log import ShardLog
from shardpipes._sources.readers.shard_reader import as_indexed_for

_LOCAL_THREADS, _REMOTE_THREADS = 4, 32
_EXIT_SECONDS = 5
_under_way: weakref.WeakKeyDictionary[Future[Any], threading.Event] = weakref.WeakKeyDictionary()
"""The blocks that threads are making, each with the event that cancels its reader."""
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _let_threads_finish() -> None:
    """A thread that is still inside pyarrow when Python exits would abort the process.

    Its future does not show that it has left, since it may go on to free the file of an abandoned reader.
    """
    for cancel in list(_under_way.values()):
        cancel.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    wait(list(_under_way), _EXIT_SECONDS)
    for thread in list(_threads):
        thread.join(max(deadline - time.monotonic(), 0))


@dataclass
class _SharedFile:
    """What the sections of one file have in common."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    options: ReadOptions | None = None
    known: dict[str, Any] = field(default_factory=dict)


class RowReader:
    """Reads the files of one format of rows, in one pass. A thread keeps a block ahead in each file."""

    def __init__(
        self,
        row_format: RowFormat,
        options: ReadOptions,
        run: Run,
        log: ShardLog,
        *,
        has_long_keys: bool,
    ) -> None:
        self._has_long_keys = has_long_keys
        self._format, self._options, self._run, self._log = row_format, options, run, log
        self._cancel = threading.Event()
        self._local_threads, self._remote_threads = ThreadPool(_LOCAL_THREADS), ThreadPool(_REMOTE_THREADS)
        self._spool = cache(spool.current)
        self._downloader = SampleDownloader(self._remote_threads, run.tick, row_format.stored_size)
        self._in_sections: dict[str, _SharedFile] = {}

    def start(self, first_uid: int, wanted: ShardSlice, skipped: int) -> OpenShard:
        """Begin to read a slice of a file, without its first `skipped` rows."""
        shard = as_indexed_for(self._format, wanted.shard)
        selection = selection_of(wanted, shard.samples, skipped)
        if wanted.section is not None:
            selection = InSection(selection, wanted.section, shard.samples or 0)
            self._in_sections.setdefault(shard.url, _SharedFile())
        start_digest: Future[int | None] = Future()
        blocks: Iterator[Block] = self._blocks(shard, selection, start_digest)
        if self._format.waits_while_reading(shard):
            blocks = self._one_ahead(
                blocks, self._remote_threads if protocol(shard.url) else self._local_threads
            )
        final_count: list[int] = []
        pages = self._pages(first_uid, wanted, selection, blocks, final_count.append, has_given=skipped > 0)
        contents = cache(partial(self._digest_of_start, shard, start_digest))
        return OpenShard(pages, contents, lambda: final_count[0] if final_count else None)

    def counts(self, shard: Shard) -> Iterator[int]:
        """Go through a file, and give the number of its rows so far from time to time."""
        with self._log.naming(shard.url), suppress(*[Damage] * self._format.skips_bad_samples):
            yield from (block.stop for block in self._blocks(shard, NoRows()))

    def close(self) -> None:
        self._cancel.set()

    def _digest_of_start(self, shard: Shard, from_thread: Future[int | None]) -> int | None:
        if protocol(shard.url):
            spool.wait_for(from_thread, self._run.tick)
            return from_thread.result()
        with suppress(ShardError):  # that is raised when the file's turn comes
            return ShardFile(shard, self._options, self._cancel).digest_of_start()
        return None

    def _blocks(
        self, shard: Shard, selection: Selection, start_digest: Future[int | None] | None = None
    ) -> Blocks:
        found = None
        try:
            file = self._opened(shard)
            found = file.digest_of_start() if start_digest is not None and protocol(shard.url) else None
        finally:
            if start_digest is not None:
                start_digest.set_result(found)
        yield from self._format.blocks(file, selection)

    def _opened(self, shard: Shard) -> ShardFile:
        if (shared := self._in_sections.get(shard.url)) is None:
            return ShardFile(shard, self._options, self._cancel)
        with shared.lock:
            shared.options = shared.options or self._options.for_sections_of(shard, self._cancel)
        file = ShardFile(shard, shared.options, self._cancel)
        file.known = shared.known
        return file

    def _one_ahead(self, blocks: Iterator[Block], threads: ThreadPool) -> Iterator[Block]:
        def next_block() -> Block | None:
            _threads.add(threading.current_thread())
            if self._cancel.is_set():
                raise CancelledError
            block = next(blocks, None)
            return block and self._format.spooled_ahead(block, self._spool())

        def request() -> Future[Block | None]:
            future = threads.submit(next_block)
            _under_way[future] = self._cancel
            return future

        def arrivals(future: Future[Block | None]) -> Iterator[Block]:
            while True:
                spool.wait_for(future, self._run.tick)
                if (block := future.result()) is None:
                    return
                future = request()
                yield block

        return arrivals(request())

    def _wait_for_room(self, ranges: list[tuple[int, int]]) -> list[spool.Segment]:
        return self._spool().allocate(ranges, self._run.tick)

    def _pages(
        self,
        first_uid: int,
        wanted: ShardSlice,
        selection: Selection,
        blocks: Iterator[Block],
        note_count: Callable[[int], None],
        *,
        has_given: bool,
    ) -> Iterator[Items]:
        shard, found = as_indexed_for(self._format, wanted.shard), Catalog()
        prefix = (self._has_long_keys and shard.key_prefix) or key_prefix(shard.url)
        names, remote = Names(shard.url, wanted.source, prefix), None
        with self._log.naming(shard.url):
            try:
                for block in blocks:
                    block = self._format.spooled(block, self._wait_for_room)
                    found.count = block.stop
                    if self._run.blank_lines is not None:
                        self._note_lines(self._run.blank_lines.setdefault(shard.url, BlankLines()), block)
                    if len(block.numbers):
                        has_given, self._log.guard.misses = True, 0
                        if remote is None and isinstance(block.contents, Source):
                            remote = RemoteSamples(
                                block.contents.with_own_cancel(), self._spool(), self._downloader
                            )
                        yield references_to(block, self._format, names, first_uid, remote)
                    del block  # its bytes may leave the spool
            except Damage as damage:
                found.damage = damage
        if found.damage is None and selection.stop is not None and found.count >= selection.stop:
            found.count = shard.samples or 0  # the rest of the file is another rank's to check
        elif wanted.section is not None:
            found.count = max(found.count - wanted.section.start, 0)
        note_count(found.count)
        self._log.finish(shard, found, found.count, has_given)

    def _note_lines(self, blank: BlankLines, block: Block) -> None:
        """In other formats a blank line means nothing, so their rows are paired by their numbers."""
        if len(block.numbers) and type(self._format) is LinesFormat:
            blank.note(block.numbers.tolist(), block.records[:, 2].tolist())
