"""The samples of a shard that is still arriving."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice

from shardpipes._errors import ShardError
from shardpipes._formats.catalog import Catalog, Fields, Naming, repeated, scan
from shardpipes._formats.tar.headers import BLOCK, END, FILE, Damage, walk
from shardpipes._formats.tar.member_names import is_litter, tidy
from shardpipes._io.compression import Corrupt
from shardpipes._io.spooled_download import SpooledDownload
from shardpipes._io.stores import Store

Samples = Iterator[tuple[str, Store, Fields]]

_PROBE_BYTES = 4 << 20
_PROBE_SAMPLES = 64


class _Link(Exception):
    """Its target may have left the spool, or be yet to come."""


class _Apart(ShardError):
    def __init__(self, key: str | None) -> None:
        super().__init__(
            "a sample's members are apart or repeated, and the first of them have already been given out. "
            "Use load_tar(whole_shards=True), which waits for each shard's end.",
            key=key,
        )


def streaming_scan(
    download: SpooledDownload,
    again: Callable[[], SpooledDownload],
    naming: Naming,
    whole: bool | None,
    catalog: Catalog,
) -> Samples:
    """What a local file would give, without waiting for the end where the start of the shard is orderly.

    `catalog` receives all that a catalog has besides its samples.
    """
    rows = _neighbours(download, naming, catalog)
    head = None if whole else _probe(download, rows, trust_singles=whole is False)
    if head is None:
        yield from _whole(download, naming, catalog)
        return
    samples = members = 0
    try:
        for key, fields in chain(head, rows):
            span = download.span(fields.values())
            download.release_before(max(fields.values())[0] - BLOCK)
            samples, members = samples + 1, members + len(fields)
            yield key, span, fields
    except Damage as damage:
        catalog.damage = damage
    except _Link:
        download.close()
        everything = _whole(again(), naming, catalog)
        if sum(len(fields) for _, _, fields in islice(everything, samples)) != members:
            raise _Apart(None) from None
        yield from everything
        return
    _blame_the_source(download, catalog)


def _probe(
    download: SpooledDownload, rows: Iterator[tuple[str, Fields]], trust_singles: bool
) -> list[tuple[str, Fields]] | None:
    """The first samples, if they suggest that members are adjacent. `None` too for a small shard.

    Samples of one member each are how `tar cf x.tar *.jpg *.txt` and `tar cf x.tar folder` begin.
    """
    if (download.size <= _PROBE_BYTES) if download.size is not None else not download.read(_PROBE_BYTES, 1):
        return None
    head = []
    try:
        for row in islice(rows, _PROBE_SAMPLES):
            head.append(row)
            if max(row[1].values())[0] > _PROBE_BYTES:
                break
    except (_Link, _Apart, Damage):
        return None
    singles = sum(len(fields) == 1 for _, fields in head)
    return head if trust_singles or 2 * singles < len(head) else None


def _whole(download: SpooledDownload, naming: Naming, catalog: Catalog) -> Samples:
    download.all_is_needed = True
    catalog = scan(download.read, naming)
    catalog.damage, catalog.strays, catalog.end = catalog.damage, catalog.strays, catalog.end
    catalog.dropped = catalog.dropped
    _blame_the_source(download, catalog)
    rows = () if isinstance(catalog.damage, Corrupt) else catalog
    spans = deque(download.span(fields.values()) for _, fields in rows)
    download.close()  # from here each segment lasts as long as its samples
    for key, fields in rows:
        yield key, spans.popleft(), fields


def _blame_the_source(download: SpooledDownload, catalog: Catalog) -> None:
    """To the walk a failed download looks like a cut, which could be skipped."""
    if isinstance(download.failure, Damage):
        download.failure.key = catalog.damage.key if catalog.damage else None
        catalog.damage = download.failure
    elif download.failure is not None:
        raise download.failure


def _neighbours(download: SpooledDownload, naming: Naming, catalog: Catalog) -> Iterator[tuple[str, Fields]]:
    rule, whole_names, checks, drops_bad_samples = naming
    last, seen = "", set[int]()
    fields: Fields = {}
    is_whole = True
    try:
        for kind, name, offset, size, header in walk(download.read):
            if kind == END:
                if fields and is_whole:
                    yield last, fields
                fields, seen, catalog.end = {}, set(), offset
                continue
            if is_litter(name := tidy(name)):
                continue
            if (parts := rule(name)) is None:
                catalog.strays.append(name)
                continue
            if kind != FILE:
                raise _Link
            key, label = parts[0], name if whole_names else parts[1].lower()
            if key != last or not fields:
                if hash(key) in seen:
                    raise _Apart(key)
                if fields and is_whole:
                    yield last, fields
                seen.add(hash(key))
                last, fields, is_whole = key, {}, True
            if label in fields and is_whole:
                if not drops_bad_samples:
                    raise repeated(name, offset, key)
                catalog.dropped.append(repeated(name, offset, key))
                is_whole = False
            fields[label] = (offset, size, zlib.crc32(header)) if checks else (offset, size)
    except Damage as damage:
        damage.key = damage.key or (last if fields else None)
        raise
