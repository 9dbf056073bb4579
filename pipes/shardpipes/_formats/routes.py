"""Choosing how to read a shard: in place, by ranges that an index lists, or through a spooled download."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

from shardpipes._errors import ShardError
from shardpipes._formats import index
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.local_scanner import LocalScanner, Offer
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._io.compression import compression, decompressed
from shardpipes._io.disk import spool
from shardpipes._io.disk.cache import Cache, Draft, Pin
from shardpipes._io.range_download import download_range
from shardpipes._io.remote.routes import source_of
from shardpipes._io.remote.source import HEAD_BYTES, Chunks, Source
from shardpipes._io.spooled_download import RangedDownload, SpooledDownload, StreamedDownload
from shardpipes._io.stores import (
    LocalCopy,
    LocalFile,
    OpenFile,
    Read,
    Store,
    checksum_before,
    stale_index,
    unreadable,
)
from shardpipes._io.thread_pool import ThreadPool, concurrently
from shardpipes._io.urls import Shard, protocol


class ReadOptions(NamedTuple):
    """The options of `load_tar` that control caching, and whether to wait for whole shards."""

    cache_dir: str | None = None
    cache_size: int | None = None
    whole_shards: bool | None = None

    def for_sections_of(self, shard: Shard, cancel: threading.Event) -> ReadOptions:
        """Fill the cache with a file whose sections will be read, and do without it if that fails."""
        if self.cache_dir is None or not protocol(shard.url):
            return self
        cache, source = Cache(self.cache_dir, self.cache_size), source_of(shard, cancel)
        check_as_listed(shard, *source.stat[:2])
        cache.fill(source)
        return self if cache.find(source) else self._replace(cache_dir=None)


@dataclass
class LocalShard:
    """An uncompressed file on a local disk or in the cache, whose catalog is complete."""

    catalog: Catalog
    store: Store
    seekable = True


@dataclass
class IndexedRemoteShard:
    """A remote shard whose catalog came from an index, so only the samples in use are fetched."""

    catalog: Catalog
    source: Source
    seekable = True


@dataclass
class SpooledShard:
    """A remote or compressed shard, which is scanned while it arrives in the spool."""

    download: SpooledDownload
    restart: Callable[[], SpooledDownload]
    """Starts another download of the shard from its beginning."""
    draft: Draft | None
    """The unfinished cache entry that the download is copied into, if there is a cache."""
    seekable: bool
    """Whether the catalog's offsets are known to apply to the stored bytes, as an index needs."""
    head: bytes | None
    """The first of the stored bytes, if they are known ahead."""
    catalog: Catalog = field(default_factory=Catalog)
    """What the scan finds besides the samples. It is complete once they have all been read."""


OpenedShard: TypeAlias = LocalShard | IndexedRemoteShard | SpooledShard


class Router:
    """Opens each shard in the way that suits it. `open` may run on many threads at once."""

    def __init__(
        self,
        shard_format: ShardFormat,
        options: ReadOptions,
        downloaders: ThreadPool,
        cancel: threading.Event,
        offer: Offer | None = None,
    ) -> None:
        self._format = shard_format
        self._options = options
        self._downloaders = downloaders
        self._cancel = cancel
        self._scanner = LocalScanner(shard_format, cancel, offer)
        self._cache: Cache | None = None

    def open(self, shard: Shard, *, in_sections: bool = False) -> OpenedShard:
        try:
            if protocol(shard.url):
                options = self._options.for_sections_of(shard, self._cancel) if in_sections else self._options
                return self._open_remote(shard, options)
            stat = os.stat(shard.path)
            check_as_listed(shard, stat.st_size, str(stat.st_mtime_ns))
            return self._open_file(shard.path, partial(index.read_offsets, shard))
        except OSError as error:
            raise unreadable(error) from error

    def _open_file(
        self, path: str, get_offsets: Callable[[], index.Offsets | None], pin: Pin | None = None
    ) -> OpenedShard:
        """Open a local shard or a cached copy. `pin` keeps a cached copy from being evicted."""
        file = OpenFile(path, is_cache_entry=pin is not None)
        size = file.stat.st_size
        if compression(head := file.read(0, HEAD_BYTES)):

            def download(pin: Pin | None = pin) -> SpooledDownload:  # the entry must outlast the download
                return StreamedDownload(spool.current(), threading.Event(), decompressed(file_chunks(file)))

            return SpooledShard(download(), download, None, seekable=False, head=head)
        catalog = _verified_catalog(self._format, get_offsets(), size, file.read) or self._scanner.scan(file)
        store = LocalCopy(((path, 0, size),), pin) if pin else LocalFile(path, size, file.stat.st_mtime_ns)
        return LocalShard(catalog, store)

    def _open_remote(self, shard: Shard, options: ReadOptions) -> OpenedShard:
        """Open a remote shard from the cache, or else by its index, or else as a spooled download."""
        source = source_of(shard, self._cancel)
        draft = None
        get_offsets: Callable[[], index.Offsets | None] = partial(index.read_offsets, shard)
        if shard.offsets is not None:  # read the index while the first request for the shard is made
            get_offsets = ThreadPool(1).submit(get_offsets).result
        size, version, ranged, head = source.stat[:4]
        check_as_listed(shard, size, version)
        if options.cache_dir is not None:
            self._cache = self._cache or Cache(options.cache_dir, options.cache_size)
            if pin := self._cache.find(source):
                return self._open_file(pin.path, get_offsets, pin)
            draft = self._cache.begin(source)
        elif ranged and size:
            catalog = _verified_catalog(
                self._format, get_offsets(), size, lambda at, n: source.read(at, at + n), remote=True
            )
            if catalog is not None:
                return IndexedRemoteShard(catalog, source.with_own_cancel())
        if head is None and ranged:
            head = source.read(0, HEAD_BYTES)
        seekable = head is not None and not compression(head)
        download = partial(self._new_download, source, ranged and seekable)
        return SpooledShard(download(draft), partial(download, None), draft, seekable, head)

    def _new_download(self, source: Source, ranged: bool, draft: Draft | None) -> SpooledDownload:
        """Make a spooled download, which also copies the stored bytes into `draft` if there is one."""
        source = source.with_own_cancel()
        if ranged and source.stat.size:
            fetch = partial(download_range, source, draft=draft)
            return RangedDownload(spool.current(), source.cancel, source.stat.size, fetch, self._downloaders)
        chunks = source.chunks() if draft is None else draft.copy(source.chunks(), 0)
        return StreamedDownload(spool.current(), source.cancel, decompressed(chunks))


def check_as_listed(shard: Shard, size: int | None, version: str | None) -> None:
    """Raise if a shard that has this size and version now was listed with others."""
    resized = shard.size is not None and size is not None and shard.size != size
    # A store's listing and its answer for one object may give different kinds of version, so only versions of
    # the same length are compared.
    listed, found = (shard.version or "").strip('"'), (version or "").strip('"')
    if resized or (len(listed) == len(found) and listed != found):
        raise ShardError(
            "it has been written again since it was listed, so going on could lose or repeat samples. Build "
            "the graph again after you change its shards."
        )


def _verified_catalog(
    shard_format: ShardFormat, offsets: index.Offsets | None, size: int, read: Read, *, remote: bool = False
) -> Catalog | None:
    """Return an index's catalog after checking it against the shard, or `None` if there is no index.

    This checks the shard's size, its first and last fields and its end, and raises if any has changed. The
    other fields are checked when they are read. For a `remote` shard the reads are made concurrently.
    """
    if offsets is None:
        return None
    indexed_size, catalog = offsets
    expected = shard_format.checksums_at_end(catalog)
    if catalog.pages:
        first_place, last_place = min(catalog.fields_at(0).values()), max(catalog.fields_at(-1).values())
        expected |= {offset: crc for offset, _, crc in (first_place, last_place)}
    checksum = partial(checksum_before, read)
    checksums = concurrently(checksum, expected) if remote else list(map(checksum, expected))
    if indexed_size != size or checksums != list(expected.values()):
        raise stale_index()
    return catalog


def file_chunks(file: OpenFile, offset: int = 0, size: int = 1 << 20) -> Chunks:
    """Yield a file's bytes from an offset on in chunks, and raise if the file changes meanwhile."""
    try:
        while chunk := file.read(offset, size):
            offset += len(chunk)
            file.check_unchanged()
            yield chunk
        file.check_unchanged()
    except OSError as error:
        raise unreadable(error) from None
