"""Opening shards ahead of their use, each in the way that suits where and what it is."""

from __future__ import annotations

import contextlib
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

from shardpipes._errors import ShardError
from shardpipes._storage import index
from shardpipes._storage.catalog import Catalog, Naming
from shardpipes._storage.crew import Crew, concurrently
from shardpipes._storage.disk import spool
from shardpipes._storage.disk.cache import Cache, Draft, Pin
from shardpipes._storage.files import Descriptor, LocalFile, Span, Store, stale_index, unreadable
from shardpipes._storage.following import Samples, follow
from shardpipes._storage.ranges import Fetcher, remote_samples
from shardpipes._storage.remote.routes import source_of
from shardpipes._storage.remote.source import Chunks, Source
from shardpipes._storage.scanning import Scanner
from shardpipes._storage.streams import compression, unpacked
from shardpipes._storage.tape import RangedTape, StreamedTape, Tape, read_ahead
from shardpipes._storage.tar import BLOCK, Read
from shardpipes._storage.urls import Shard, protocol

OPEN_AHEAD = 8
"""How many remote shards to open early, since each takes a few round trips."""
_THREADS = 32


class Reading(NamedTuple):
    """`load_tar`'s options for where bytes wait."""

    cache_dir: str | None = None
    cache_size: int | None = None
    whole_shards: bool | None = None


@dataclass
class Opened:
    notes: Catalog = field(default_factory=Catalog)
    """Whole once the samples have been read."""
    store: Store | None = None
    source: Source | None = None
    """To fetch ranges from."""
    tape: Tape | None = None
    again: Callable[[], Tape] | None = None
    draft: Draft | None = None
    seekable: bool = True
    """Its offsets are those of the stored bytes."""


class Opener:
    """`open` starts slow work on threads. All else happens in the thread that reads the samples."""

    def __init__(self, naming: Naming, width: int, reading: Reading, tick: spool.Tick = bool) -> None:
        self._naming = naming
        self._width = width
        self._reading = reading
        self._tick = tick
        self._cancel = threading.Event()
        self._scanner = Scanner(naming, self._cancel)
        self._openers = Crew(min(max(width, OPEN_AHEAD), _THREADS))
        self._fetcher = Fetcher(Crew(_THREADS), tick)
        self._cache: Cache | None = None
        self._local: weakref.WeakValueDictionary[str, Future[Opened]] = weakref.WeakValueDictionary()
        self._unread: list[Future[Opened]] = []
        self._commits: list[Future[None]] = []
        self._consumed = 0

    def open(self, shard: Shard) -> Future[Opened]:
        future = self._openers.submit(partial(self._open, shard, self._local.get(shard.url)))
        if not protocol(shard.url):
            self._local[shard.url] = future
        self._unread.append(future)
        return future

    def samples(self, future: Future[Opened]) -> Samples:
        spool.wait_for(future, self._keep_busy)
        opened = future.result()
        if opened.tape is None or opened.again is None:
            self._unread.remove(future)
            store = opened.store
            if store is not None:
                yield from ((key, store, fields) for key, fields in opened.notes)
            elif opened.source is not None:
                yield from remote_samples(opened.source, spool.current(), self._fetcher, opened.notes)
            return
        opened.tape.tick = self._keep_busy
        yield from follow(opened.tape, opened.again, self._naming, self._reading.whole_shards, opened.notes)
        self._unread.remove(future)
        self._consumed += opened.tape.reached
        opened.tape.close()
        if opened.draft is not None and opened.notes.damage is None:
            self._commits = [commit for commit in self._commits if not commit.done()]
            self._commits.append(self._fetcher.crew.submit(opened.draft.commit))

    def close(self) -> None:
        """Samples that have been given stay readable."""
        self._cancel.set()
        for future in self._unread:
            future.cancel()
            future.add_done_callback(_discard)
        self._unread.clear()
        wait(self._commits)

    def _keep_busy(self) -> bool:
        ready = [future.result() for future in self._unread if future.done() and not future.exception()]
        tapes = [opened.tape for opened in ready if opened.tape and not opened.tape.cancel.is_set()]
        tapes.sort(key=lambda tape: not tape.reached)
        width = max(self._width, sum(bool(tape.reached) for tape in tapes))  # a mixture may have more open
        read_ahead(tapes, width, self._consumed + sum(tape.reached for tape in tapes))
        return self._tick()

    def _open(self, shard: Shard, earlier: Future[Opened] | None) -> Opened:
        # A shard that is drawn again while it is open is scanned once.
        if earlier is not None and (opened := earlier.result()).tape is None:
            return opened
        try:
            return self._open_remote(shard) if protocol(shard.url) else self._open_file(shard, shard.path)
        except OSError as error:
            raise unreadable(error) from error

    def _open_file(
        self,
        shard: Shard,
        path: str,
        pin: Pin | None = None,
        offsets: Future[index.Offsets | None] | None = None,
    ) -> Opened:
        file = Descriptor(path)
        size = file.stat.st_size
        if compression(file.read(0, BLOCK)):

            def tape() -> Tape:
                return StreamedTape(spool.current(), threading.Event(), unpacked(_file_chunks(file)))

            return Opened(tape=tape(), again=tape, seekable=False)
        catalog = _checked(
            index.read_offsets(shard) if offsets is None else offsets.result(), size, file.read
        ) or self._scanner.scan(file)
        return Opened(
            catalog, Span(((path, 0, size),), pin) if pin else LocalFile(path, size, file.stat.st_mtime_ns)
        )

    def _open_remote(self, shard: Shard) -> Opened:
        source, draft = source_of(shard, self._cancel), None
        offsets = Crew(1).submit(partial(index.read_offsets, shard))  # beside the first request
        size, _, ranged, head = source.stat
        if self._reading.cache_dir is not None:
            self._cache = self._cache or Cache(self._reading.cache_dir, self._reading.cache_size)
            if pin := self._cache.find(source):
                return self._open_file(shard, pin.path, pin, offsets)
            draft = self._cache.begin(source)
        elif (
            ranged
            and size
            and (
                catalog := _checked(offsets.result(), size, lambda at, n: source.read(at, at + n), slow=True)
            )
        ):
            return Opened(catalog, source=source.with_own_cancel())
        if head is None and ranged:
            head = source.read(0, BLOCK)
        seekable = head is not None and not compression(head)
        tape = partial(self._tape, source, ranged and seekable)
        return Opened(tape=tape(draft), again=partial(tape, None), draft=draft, seekable=seekable)

    def _tape(self, source: Source, ranged: bool, draft: Draft | None) -> Tape:
        source = source.with_own_cancel()

        def fetch(start: int, stop: int | None) -> Chunks:
            return (
                source.chunks(start, stop) if draft is None else draft.copy(source.chunks(start, stop), start)
            )

        if ranged and source.stat.size:
            return RangedTape(spool.current(), source.cancel, source.stat.size, fetch, self._fetcher.crew)
        return StreamedTape(spool.current(), source.cancel, unpacked(fetch(0, None)))


def each_shard(shards: list[Shard], whole: bool | None = True) -> Iterator[tuple[Shard, Samples, Opened]]:
    """For tools that go through shards in order. Read a shard's samples before asking for the next."""
    opener = Opener(Naming(checks=True), 1, Reading(whole_shards=whole))
    opening = ((shard, opener.open(shard)) for shard in shards)

    def samples(shard: Shard, future: Future[Opened]) -> Samples:
        with _blaming(shard):
            yield from opener.samples(future)
        if damage := future.result().notes.damage:
            damage.url = shard.url

    with contextlib.closing(opener):
        waiting = deque(islice(opening, OPEN_AHEAD))
        while waiting:
            shard, future = waiting.popleft()
            waiting.extend(islice(opening, 1))
            with _blaming(shard):
                opened = future.result()
            yield shard, samples(shard, future), opened


@contextlib.contextmanager
def _blaming(shard: Shard) -> Iterator[None]:
    try:
        yield
    except ShardError as error:
        error.url = shard.url
        raise


def _checked(found: index.Offsets | None, size: int, read: Read, *, slow: bool = False) -> Catalog | None:
    """Each member's header is checked when it is read. Here the first, the last, and that none follows."""
    if found is None:
        return None
    indexed_size, catalog = found
    expected = {catalog.end: zlib.crc32(bytes(BLOCK))}
    if catalog.pages:
        rows = list(Catalog(pages=[catalog.pages[0], catalog.pages[-1]]))
        expected |= {
            place[0] - BLOCK: place[2] for place in (min(rows[0][1].values()), max(rows[-1][1].values()))
        }
    blocks = (
        concurrently(lambda at: read(at, BLOCK), expected) if slow else [read(at, BLOCK) for at in expected]
    )
    if indexed_size != size or list(map(zlib.crc32, blocks)) != list(expected.values()):
        raise stale_index()
    return catalog


def _file_chunks(file: Descriptor) -> Chunks:
    offset = 0
    try:
        while chunk := file.read(offset, 1 << 20):
            offset += len(chunk)
            yield chunk
    except OSError as error:
        raise unreadable(error) from None


def _discard(future: Future[Opened]) -> None:
    if not future.cancelled() and not future.exception():
        opened = future.result()
        if opened.tape is not None:
            opened.tape.close()
        if opened.draft is not None:
            opened.draft.discard()
