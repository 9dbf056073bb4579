"""Grouping the members of a tar that follow each other, which needs no look ahead."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from shardpipes._errors import Damage, ShardError
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.tar.careful_scan import repeat_error
from shardpipes._formats.tar.headers import END, FILE, walk_headers
from shardpipes._formats.tar.member_names import Grouping, is_junk, strip_dot_slash
from shardpipes._io.stores import Fields, Read


class LinkFound(Exception):
    """A link stops the scan, since its target may have left the spool or be yet to arrive."""


class MembersApart(ShardError):
    """A member belongs to a sample that has already been yielded."""

    def __init__(self, key: str | None) -> None:
        super().__init__(
            "a sample's members are apart or repeated, and the first of them have already been yielded. "
            "Pass whole_shards=True, which waits for each shard's end.",
            key=key,
        )


def adjacent_samples(read: Read, grouping: Grouping, catalog: Catalog) -> Iterator[tuple[str, Fields]]:
    """Yield each run of adjacent members with one key as a sample, and raise if a key comes back."""
    rule, whole_names, with_checksums, skips_bad_samples = grouping
    last_key, seen_keys = "", set[int]()
    fields: Fields = {}
    is_valid = True
    try:
        for kind, name, offset, size, header in walk_headers(read):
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
                raise LinkFound
            key, field = parts[0], name if whole_names else parts[1].lower()
            if key != last_key or not fields:
                if hash(key) in seen_keys:
                    raise MembersApart(key)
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
