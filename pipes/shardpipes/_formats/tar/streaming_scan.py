"""Finding the samples of a tar while it is still being downloaded."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice

from shardpipes._errors import Damage, ShardError
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.shard_format import Samples
from shardpipes._formats.tar.careful_scan import repeat_error
from shardpipes._formats.tar.headers import BLOCK, END, FILE, walk_headers
from shardpipes._formats.tar.member_names import Grouping, is_junk, strip_dot_slash
from shardpipes._io.spooled_download import SpooledDownload
from shardpipes._io.stores import Fields

_PROBE_BYTES = 4 << 20
_PROBE_SAMPLES = 64


class _LinkFound(Exception):
    """A link stops the streaming scan, since its target may have left the spool or be yet to arrive."""


class _MembersApart(ShardError):
    """A member belongs to a sample that has already been yielded."""

    def __init__(self, key: str | None) -> None:
        super().__init__(
            "a sample's members are apart or repeated, and the first of them have already been yielded. "
            "Pass whole_shards=True, which waits for each shard's end.",
            key=key,
        )


def streaming_scan(
    download: SpooledDownload,
    restart: Callable[[], SpooledDownload],
    grouping: Grouping,
    wait: bool | None,
    catalog: Catalog,
    scan_whole: Callable[[SpooledDownload], Samples],
) -> Samples:
    """Yield the samples that a scan of a local file would find, if possible before the download ends.

    If `wait` is true, or the start of the shard does not show that each sample's members are adjacent, this
    falls back to `scan_whole`, which waits for the end. At a link, it downloads the shard again with
    `restart`, and `scan_whole` gives the remaining samples.

    Everything that the scan finds besides the samples, such as damage, is recorded in `catalog`.
    """
    rows = _adjacent_samples(download, grouping, catalog)
    head = None if wait else _probe(download, rows, trust_singles=wait is False)
    if head is None:
        yield from scan_whole(download)
        return
    samples_given = members_given = 0
    try:
        for key, fields in chain(head, rows):
            span = download.span(fields.values())
            download.release_before(max(fields.values())[0] - BLOCK)
            samples_given, members_given = samples_given + 1, members_given + len(fields)
            yield key, span, fields
    except Damage as damage:
        catalog.damage = damage
    except _LinkFound:
        download.close()
        rescanned = scan_whole(restart())
        if sum(len(fields) for _, _, fields in islice(rescanned, samples_given)) != members_given:
            raise _MembersApart(None) from None
        yield from rescanned
        return
    catalog.record_failure(download.failure)


def _probe(
    download: SpooledDownload, rows: Iterator[tuple[str, Fields]], trust_singles: bool
) -> list[tuple[str, Fields]] | None:
    """Take and return the first samples if the shard seems safe to stream, and otherwise return `None`.

    A small shard is never streamed. Nor is one in which at least half of the first samples have a single
    member, unless `trust_singles` is set. That is how `tar cf x.tar *.jpg *.txt` and `tar cf x.tar folder`
    begin, and in those tars the members of a sample are apart.
    """
    if (download.size <= _PROBE_BYTES) if download.size is not None else not download.read(_PROBE_BYTES, 1):
        return None
    head = []
    try:
        for row in islice(rows, _PROBE_SAMPLES):
            head.append(row)
            if max(row[1].values())[0] > _PROBE_BYTES:
                break
    except (_LinkFound, _MembersApart, Damage):
        return None
    singles = sum(len(fields) == 1 for _, fields in head)
    return head if trust_singles or 2 * singles < len(head) else None


def _adjacent_samples(
    download: SpooledDownload, grouping: Grouping, catalog: Catalog
) -> Iterator[tuple[str, Fields]]:
    """Yield each run of adjacent members with one key as a sample, and raise if a key comes back."""
    rule, whole_names, with_checksums, skips_bad_samples = grouping
    last_key, seen_keys = "", set[int]()
    fields: Fields = {}
    is_valid = True
    try:
        for kind, name, offset, size, header in walk_headers(download.read):
            if kind == END:
                if fields and is_valid:
                    yield last_key, fields
                fields, seen_keys, catalog.end = {}, set(), offset
                continue
            if is_junk(name := strip_dot_slash(name)):
                continue
            if (parts := rule(name)) is None:
                catalog.stray_files.append(name)
                continue
            if kind != FILE:
                raise _LinkFound
            key, field = parts[0], name if whole_names else parts[1].lower()
            if key != last_key or not fields:
                if hash(key) in seen_keys:
                    raise _MembersApart(key)
                if fields and is_valid:
                    yield last_key, fields
                seen_keys.add(hash(key))
                last_key, fields, is_valid = key, {}, True
            if field in fields and is_valid:
                if not skips_bad_samples:
                    raise repeat_error(name, offset, key)
                catalog.dropped.append(repeat_error(name, offset, key))
                is_valid = False
            fields[field] = (offset, size, zlib.crc32(header)) if with_checksums else (offset, size)
    except Damage as damage:
        damage.key = damage.key or (last_key if fields else None)
        raise
