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
from shardpipes._io.spooled_download import Tape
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


def follow(
    tape: Tape, again: Callable[[], Tape], naming: Naming, whole: bool | None, notes: Catalog
) -> Samples:
    """What a local file would give, without waiting for the end where the start of the shard is orderly.

    `notes` receives all that a catalog has besides its samples.
    """
    rows = _neighbours(tape, naming, notes)
    head = None if whole else _probe(tape, rows, trust_singles=whole is False)
    if head is None:
        yield from _whole(tape, naming, notes)
        return
    samples = members = 0
    try:
        for key, fields in chain(head, rows):
            span = tape.span(fields.values())
            tape.release_before(max(fields.values())[0] - BLOCK)
            samples, members = samples + 1, members + len(fields)
            yield key, span, fields
    except Damage as damage:
        notes.damage = damage
    except _Link:
        tape.close()
        everything = _whole(again(), naming, notes)
        if sum(len(fields) for _, _, fields in islice(everything, samples)) != members:
            raise _Apart(None) from None
        yield from everything
        return
    _blame_the_source(tape, notes)


def _probe(
    tape: Tape, rows: Iterator[tuple[str, Fields]], trust_singles: bool
) -> list[tuple[str, Fields]] | None:
    """The first samples, if they suggest that members are adjacent. `None` too for a small shard.

    Samples of one member each are how `tar cf x.tar *.jpg *.txt` and `tar cf x.tar folder` begin.
    """
    if (tape.size <= _PROBE_BYTES) if tape.size is not None else not tape.read(_PROBE_BYTES, 1):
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


def _whole(tape: Tape, naming: Naming, notes: Catalog) -> Samples:
    tape.all_is_needed = True
    catalog = scan(tape.read, naming)
    notes.damage, notes.strays, notes.end = catalog.damage, catalog.strays, catalog.end
    notes.dropped = catalog.dropped
    _blame_the_source(tape, notes)
    rows = () if isinstance(notes.damage, Corrupt) else catalog
    spans = deque(tape.span(fields.values()) for _, fields in rows)
    tape.close()  # from here each segment lasts as long as its samples
    for key, fields in rows:
        yield key, spans.popleft(), fields


def _blame_the_source(tape: Tape, notes: Catalog) -> None:
    """To the walk a failed download looks like a cut, which could be skipped."""
    if isinstance(tape.failure, Damage):
        tape.failure.key = notes.damage.key if notes.damage else None
        notes.damage = tape.failure
    elif tape.failure is not None:
        raise tape.failure


def _neighbours(tape: Tape, naming: Naming, notes: Catalog) -> Iterator[tuple[str, Fields]]:
    rule, whole_names, checks, drops_bad_samples = naming
    last, seen = "", set[int]()
    fields: Fields = {}
    is_whole = True
    try:
        for kind, name, offset, size, header in walk(tape.read):
            if kind == END:
                if fields and is_whole:
                    yield last, fields
                fields, seen, notes.end = {}, set(), offset
                continue
            if is_litter(name := tidy(name)):
                continue
            if (parts := rule(name)) is None:
                notes.strays.append(name)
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
                notes.dropped.append(repeated(name, offset, key))
                is_whole = False
            fields[label] = (offset, size, zlib.crc32(header)) if checks else (offset, size)
    except Damage as damage:
        damage.key = damage.key or (last if fields else None)
        raise
