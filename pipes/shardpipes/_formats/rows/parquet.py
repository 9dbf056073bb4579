"""Parquet files as a `RowFormat`.

A row of a Parquet file cannot be read by itself. So a thread decodes the chosen columns of a few rows at a
time and they go into the spool in Arrow's own format, from which a worker takes single rows without a copy.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes._codecs.files import stored_files
from shardpipes._errors import Damage, ShardError, import_extra
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.rows.row_format import (
    UNREADABLE,
    Block,
    Blocks,
    Pieces,
    Record,
    RowFormat,
    Rows,
    Selection,
    UnreadableRows,
    open_alone,
    packed_records,
    unpacked_records,
)
from shardpipes._formats.rows.shard_file import CHUNK_BYTES, LARGEST_REQUEST, ShardFile
from shardpipes._formats.shard_format import errors_name_shard
from shardpipes._formats.signatures import resemblance
from shardpipes._io.disk.spool import Segment
from shardpipes._io.stores import CHECKED_BYTES, ByteRange, Read, Store
from shardpipes._io.urls import Shard
from shardpipes._traffic import traffic

_BLOCK_BYTES, _MOST_BLOCK_ROWS = 2 << 20, 4096
_FEW_ROWS = 32
"""A block with so few rows is mapped anew for each read, since large rows would otherwise fill the memory."""


@cache
def arrow() -> Any:
    """Return the `pyarrow` package, with its Parquet reader imported."""
    import_extra("pyarrow.parquet", "parquet")
    return import_extra("pyarrow", "parquet")


class ArrowBlock:
    """The store of a block in the spool. A row's place is its number in the block, and the mean size."""

    def __init__(self, path: str, segments: Sequence[Segment] = ()) -> None:
        self.segments = list(segments)
        self._path = path
        self._batch: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowBlock, (self._path,)

    def batch(self) -> Any:
        if (batch := self._batch) is None:
            try:
                with arrow().memory_map(self._path) as file:
                    batch = _batch_in(file)
            except OSError as error:
                raise ShardError(f"its local copy {self._path!r} cannot be read: {error}") from None
            self._batch = batch if batch.num_rows > _FEW_ROWS else None
        return batch

    def read_fields(self, places: Iterable[ByteRange]) -> list[bytes]:
        """Return each row as an Arrow stream of its own, for a store that holds it elsewhere."""
        rows = [b"".join(_as_stream(self.batch().slice(place[0], 1))) for place in places]
        traffic.get().read += sum(map(len, rows))
        return rows


@dataclass(frozen=True, kw_only=True)
class ParquetFormat(RowFormat):
    stage_name = "load_parquet"
    extension = ".parquet"
    unit = "row"

    def blocks(self, file: ShardFile, wanted: Selection) -> Blocks:
        reader, start = _open(file), 0
        try:
            columns = self.chosen_columns(reader.schema_arrow.names)
        except ValueError as error:
            raise ShardError(error.args[0]) from None
        for group in range(reader.num_row_groups):
            stop = start + reader.metadata.row_group(group).num_rows
            if len(numbers := wanted.among(start, stop)):
                yield from _blocks_of_group(reader, group, columns, start, numbers)
            start = stop
        yield Block(start)

    def catalog(self, file: ShardFile) -> Catalog:
        try:
            return Catalog(count=_open(file).metadata.num_rows)
        except Damage as damage:
            return Catalog(damage=damage)

    def published_count(self, shard: Shard) -> int | None:
        """Read the count from the file's footer, unless that takes a whole download."""
        with errors_name_shard(shard), suppress(Damage):
            if (file := open_alone(shard)).size is not None:
                return int(_open(file).metadata.num_rows)
        return None

    def store_in(self, segment: Segment) -> Store:
        return ArrowBlock(segment.path, [segment])

    def read_rows(self, stores: Sequence[Store], records: Sequence[Record]) -> Rows:
        places, sizes, _ = unpacked_records(records)
        rows = [
            store.batch().slice(place, 1)
            if type(store) is ArrowBlock
            else _batch_in(store.read_fields([(place, size)])[0])
            for store, place, size in zip(stores, places, sizes, strict=True)
        ]
        traffic.get().read += sum(sizes) * (type(stores[0]) is ArrowBlock)
        batch = arrow().concat_batches(rows)
        columns = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            try:
                columns[name] = self._values(column)
            except UNREADABLE as error:
                raise ValueError(
                    f"its column {name!r}, which `columns` can leave out, has failed: {error}"
                ) from None
        return columns

    def _values(self, column: Any) -> list[Any]:
        kind, types = column.type, arrow().types
        is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        if (
            self.arrays
            and is_list
            and (types.is_integer(kind.value_type) or types.is_floating(kind.value_type))
        ):
            return [None if row is None else row.copy() for row in column.to_numpy(zero_copy_only=False)]
        values: list[Any] = column.to_pylist()
        return stored_files(values) if "bytes: " in str(kind) else values


class _RandomAccessFile(io.RawIOBase):
    """The file object through which pyarrow reads."""

    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        size = self._size if size < 0 else size
        data = self._read(self._position, size) if size and self._position < self._size else b""
        self._position += len(data)
        return data


def _open(file: ShardFile) -> Any:
    """Read a file's footer. Pages are then read as they are needed, so no row group is ever held whole."""
    pa, (read, size) = arrow(), file.random_access()
    try:
        return pa.parquet.ParquetFile(
            pa.PythonFile(_RandomAccessFile(read, size), "r"),
            buffer_size=CHUNK_BYTES if file.is_local else LARGEST_REQUEST,
            pre_buffer=False,
            page_checksum_verification=True,
        )
    except (OSError, pa.ArrowInvalid) as error:
        start = read(0, CHECKED_BYTES) if size else b""
        if start.startswith(b"PAR1"):
            raise Damage(
                f"its footer is damaged, or the file is cut short. Copy it again. ({error})"
            ) from None
        kind = resemblance(start) if start else "an empty file."
        found = f"it starts with {start[:40]!r}." if kind is None else f"it looks like {kind}"
        raise Damage(f"it is not a Parquet file: {found}") from None


def _blocks_of_group(
    reader: Any, group: int, columns: list[str], start: int, numbers: NDArray[np.intp]
) -> Iterator[Block]:
    """Give the rows with these numbers of a row group that begins at `start`."""
    problem = "it has fewer rows than the footer says."
    rows_in_block = _rows_in_block(reader.metadata.row_group(group), columns)
    try:
        for batch in reader.iter_batches(rows_in_block, [group], columns, use_threads=False):
            own, numbers = np.split(numbers, [numbers.searchsorted(start + batch.num_rows)])
            if len(own):
                yield _block(batch, start, own)
            if not len(numbers):
                return
            start += batch.num_rows
    except (OSError, arrow().ArrowInvalid) as error:
        problem = " ".join(str(error).split())
    store = UnreadableRows(f"its row group {group} is damaged: {problem}")
    for lost in np.split(numbers, range(_MOST_BLOCK_ROWS, len(numbers), _MOST_BLOCK_ROWS)):
        yield Block(int(lost[-1]) + 1, lost.tolist(), packed_records(0, 0, lost), store)


def _rows_in_block(group: Any, columns: list[str]) -> int:
    """This must follow from the file alone, because it decides which rows of a damaged group can be read."""
    chunks = map(group.column, range(group.num_columns))
    prefixes = tuple(f"{name}." for name in columns)
    size = sum(one.total_uncompressed_size for one in chunks if f"{one.path_in_schema}.".startswith(prefixes))
    blocks = max(round(size / _BLOCK_BYTES), -(-group.num_rows // _MOST_BLOCK_ROWS))
    return int(-(-group.num_rows // blocks))


def _block(batch: Any, start: int, numbers: NDArray[np.intp]) -> Block:
    chosen = batch if len(numbers) == batch.num_rows else batch.take(numbers - start)
    stream = _as_stream(chosen.replace_schema_metadata())
    records = packed_records(np.arange(len(numbers)), sum(map(len, stream)) // len(numbers), numbers)
    return Block(start + batch.num_rows, numbers.tolist(), records, stream)


class _PieceCollector(io.RawIOBase):
    """A file that keeps views of what is written to it, which spares a copy of the columns."""

    def __init__(self) -> None:
        self.pieces: Pieces = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.pieces.append(memoryview(data).cast("B"))
        return len(data)


def _as_stream(batch: Any) -> Pieces:
    with arrow().ipc.new_stream(sink := _PieceCollector(), batch.schema) as writer:
        writer.write_batch(batch)
    return sink.pieces


def _batch_in(stream: Any) -> Any:
    return (
        arrow()
        .ipc.open_stream(stream, options=arrow().ipc.IpcReadOptions(use_threads=False))
        .read_next_batch()
    )
