"""Going through the samples of shards of any format, for `inspect` and `check`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from shardpipes._codecs import table
from shardpipes._codecs.files import decode_each, decode_file, holds_files
from shardpipes._errors import Damage, PipeError
from shardpipes._formats.each_shard import each_shard
from shardpipes._formats.registry import format_of
from shardpipes._formats.routes import OpenedShard
from shardpipes._formats.rows.row_format import Block, RowFormat, RowRange, key_prefix, open_alone
from shardpipes._formats.rows.text import LinesFormat
from shardpipes._formats.shard_format import Samples, errors_name_shard
from shardpipes._io.disk import spool
from shardpipes._io.remote.source import Source
from shardpipes._io.remote_samples import RemoteSample
from shardpipes._io.stores import ByteRange, Store
from shardpipes._io.urls import Shard
from shardpipes._model.item import load_all
from shardpipes._model.reference_table import Names
from shardpipes._model.rows import BrokenRow, references_to


class Field(NamedTuple):
    size: int
    read: Callable[[], Any]
    """It gives the bytes of a member of a tar, or the value in a row."""


Contents = Iterator[tuple[str, dict[str, Field]] | PipeError]
"""The key and the fields of each sample of a shard, with any faults at their places."""


def contents_of(shards: list[Shard], encoding: str = "utf-8") -> Iterator[tuple[Shard, Contents]]:
    for shard_format, same_format in groupby(shards, lambda shard: format_of(shard.url)):
        if isinstance(shard_format, RowFormat):
            yield from ((shard, rows_in(shard, shard_format, encoding)) for shard in same_format)
        else:
            for shard, samples, opened in each_shard(list(same_format)):
                yield shard, _members_in(samples, opened)


def rows_in(shard: Shard, row_format: RowFormat, encoding: str) -> Contents:
    row_format = replace(row_format, skips_bad_samples=True)
    row_format = replace(row_format, encoding=encoding) if isinstance(row_format, LinesFormat) else row_format
    names = Names(shard.url, None, key_prefix(shard.url))
    try:
        with errors_name_shard(shard):
            for block in row_format.blocks(open_alone(shard), RowRange()):
                stored = row_format.spooled(
                    _fetched(block), lambda ranges: spool.current().allocate(ranges, bool)
                )
                for row in (
                    load_all(references_to(stored, row_format, names, 0)) if len(block.numbers) else ()
                ):
                    yield row.error if type(row) is BrokenRow else (row["__key__"], _fields_of_row(row))
    except Damage as damage:
        yield damage


def _fetched(block: Block) -> Block:
    if not isinstance(block.contents, Source):
        return block
    start, stop = int(block.records[0, 0]), int(block.records[-1, :2].sum())
    data = block.contents.read(start, stop) if stop > start else b"\0"
    return block._replace(records=block.records - np.array([start, 0, 0]), contents=[data])


def _fields_of_row(row: dict[str, Any]) -> dict[str, Field]:
    names = [name for name in row if name not in ("__key__", "__url__")]
    return {name: Field(_size(row[name]), partial(row.__getitem__, name)) for name in names}


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, list | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value if isinstance(value, bytes) else str(value).encode(errors="replace"))


def _members_in(samples: Samples, opened: OpenedShard) -> Contents:
    for key, store, fields in samples:
        yield key, {name: Field(place[1], partial(_read, store, place)) for name, place in fields.items()}
    yield from filter(None, [opened.catalog.damage])


def _read(store: Store, place: ByteRange) -> bytes:
    if isinstance(store, RemoteSample):
        store.wait()
    return store.read_fields([place])[0]


def decode_field(codecs: dict[str, table.Codec], field: str, value: Any) -> Any:
    """Decode a field as the `decode` stage would."""
    if not isinstance(value, bytes) and not holds_files(value):
        return value
    codec = table.for_field(field, codecs) or partial(decode_file, codecs)
    return decode_each(codec, value)
