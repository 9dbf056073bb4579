"""The samples of a shard that is still arriving."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice

from shardpipes._errors import Damage, ShardError
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.shard_format import Samples
from shardpipes._formats.tar.careful_scan import repeated
from shardpipes._formats.tar.headers import BLOCK, END, FILE, walk
from shardpipes._formats.tar.member_names import Grouping, is_litter, tidy
from shardpipes._io.spooled_download import SpooledDownload
from shardpipes._io.stores import Fields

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
    restart: Callable[[], SpooledDownload],
    grouping: Grouping,
    whole: bool | None,
    catalog: Catalog,
    scan_whole: Callable[[SpooledDownload], Samples],
) -> Samples:
    """What a local file would give, without waiting for the end where the start of the shard is orderly.

    `catalog` receives all that a catalog has besides its samples.
    """
    rows = _neighbours(download, grouping, catalog)
    head = None if whole else _probe(download, rows, trust_singles=whole is False)
    if head is None:
        yield from scan_whole(download)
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
        everything = scan_whole(restart())
        if sum(len(fields) for _, _, fields in islice(everything, samples)) != members:
            raise _Apart(None) from None
        yield from everything
        return
    catalog.take_failure(download.failure)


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


def _neighbours(
    download: SpooledDownload, grouping: Grouping, catalog: Catalog
) -> Iterator[tuple[str, Fields]]:
    rule, whole_names, with_checksums, skips_bad_samples = grouping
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
                if not skips_bad_samples:
                    raise repeated(name, offset, key)
                catalog.dropped.append(repeated(name, offset, key))
                is_whole = False
            fields[label] = (offset, size, zlib.crc32(header)) if with_checksums else (offset, size)
    except Damage as damage:
        damage.key = damage.key or (last if fields else None)
        raise
