"""Parquet files as a `RowFormat`.

A row of a Parquet file cannot be read by itself. So a thread decodes the chosen columns of a few rows at a
time and they go into the spool in Arrow's own format, from which a worker takes single rows without a copy.
"""

from __future__ import annotations

import io
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import call
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import Damage, ShardError
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.rows.arrow_values import arrow, single_values, values_of
from shardpipes._formats.rows.row_format import (
    UNREADABLE,
    Block,
    Blocks,
    Pieces,
    Records,
    RowFormat,
    Rows,
    Selection,
    open_alone,
    records_from,
)
from shardpipes._formats.rows.row_groups import RowGroups
from shardpipes._formats.rows.shard_file import CHUNK_BYTES, LARGEST_REQUEST, ShardFile
from shardpipes._formats.shard_format import errors_name_shard
from shardpipes._formats.signatures import resemblance
from shardpipes._io.disk.spool import Segment
from shardpipes._io.stores import CHECKED_BYTES, ByteRange, Read, Store
from shardpipes._io.urls import Shard
from shardpipes._traffic import traffic

_SMALL_GROUP = 32 << 20
_FEW_ROWS = 32
"""A block with so few rows is mapped anew for each read, since large rows would otherwise fill the memory."""


class ArrowBlock:
    """The store of a block in the spool. A row's place is its number in the block, and the mean size."""

    def __init__(self, path: str, segments: Sequence[Segment] = ()) -> None:
        self.segments = list(segments)
        self._path = path
        self._batch: Any = None
        self._names: tuple[str, ...] | None = None
        self._readers: dict[str, Callable[[int], Any] | None] = {}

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

    @property
    def names(self) -> tuple[str, ...]:
        self._names = self._names or tuple(self.batch().schema.names)
        return self._names

    def single_values(self, name: str, *, arrays: bool) -> Callable[[int], Any] | None:
        """Return a function from a row's place to its value in this column, if that is a simple one."""
        if name not in self._readers and self._batch is not None and self.names.count(name) == 1:
            self._readers[name] = single_values(self._batch.column(name), arrays=arrays)
        return self._readers.get(name)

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
    holds_its_count = True

    def blocks(self, file: ShardFile, wanted: Selection) -> Blocks:
        reader = _open(file)
        try:
            columns = self.chosen_columns(reader.schema_arrow.names)
        except ValueError as error:
            raise ShardError(error.args[0]) from None
        groups = RowGroups(file, reader, columns, _block, self.spooled_ahead)
        starts = file.known.get("starts") or file.known.setdefault("starts", _starts_of_groups(reader))
        end = (
            len(starts) - 1 if wanted.stop is None else min(bisect_left(starts, wanted.stop), len(starts) - 1)
        )
        for group in range(bisect_right(starts, wanted.first) - 1, end):
            yield from groups.blocks(group, starts[group], wanted.among(*starts[group : group + 2]))
        yield Block(starts[-1])

    def seek_points(self, shard: Shard, wanted: int) -> list[int]:
        """To start within a group takes decoding it from its start, which pays only if it is small."""
        starts, points = _starts_of_groups(reader := _open(open_alone(shard))), list[int]()
        for group, (start, stop) in enumerate(pairwise(starts)):
            is_small = reader.metadata.row_group(group).total_byte_size <= _SMALL_GROUP
            pieces = max(wanted // (len(starts) - 1) * is_small, 1)
            points += range(start, stop, -(-(stop - start) // pieces) or 1)
        return [*points, starts[-1]]

    def catalog(self, file: ShardFile) -> Catalog:
        try:
            return Catalog(count=_starts_of_groups(_open(file))[-1])
        except Damage as damage:
            return Catalog(damage=damage)

    def published_count(self, shard: Shard) -> int | None:
        """Read the count from the file's footer, unless that takes a whole download."""
        with errors_name_shard(shard), suppress(Damage):
            if (file := open_alone(shard)).size is not None:
                return _starts_of_groups(_open(file))[-1]
        return None

    def store_in(self, segment: Segment) -> Store:
        return ArrowBlock(segment.path, [segment])

    def read_rows(self, stores: Sequence[Any], which: NDArray[np.intp], records: Records) -> Rows:
        places, sizes = records[:, 0].tolist(), records[:, 1].tolist()
        are_mapped = set(map(type, stores)) == {ArrowBlock}
        traffic.get().read += sum(sizes) * (type(stores[0]) is ArrowBlock)
        columns: dict[str, Any] = {}
        if are_mapped and len({store.names for store in stores}) == 1:
            for name in stores[0].names:
                readers = np.array([one.single_values(name, arrays=self.arrays) for one in stores], object)
                with _naming_column(name):
                    columns[name] = list(map(call, readers[which].tolist(), places)) if all(readers) else None
            if None not in columns.values():
                return columns
        rows = [
            store.batch().slice(place, 1)
            if type(store := stores[at]) is ArrowBlock
            else _batch_in(store.read_fields([(place, size)])[0])
            for at, place, size in zip(which.tolist(), places, sizes, strict=True)
        ]
        batch = arrow().concat_batches(rows)
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            with _naming_column(name):
                columns[name] = columns.get(name) or values_of(column, arrays=self.arrays)
        return columns


@contextmanager
def _naming_column(name: str) -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise ValueError(f"its column {name!r}, which `columns` can leave out, has failed: {error}") from None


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
    """Read a file's footer. Pages are then read as they are needed."""
    pa, (read, size) = arrow(), file.random_access()
    try:
        reader = pa.parquet.ParquetFile(
            pa.PythonFile(_RandomAccessFile(read, size), "r"),
            metadata=file.known.get("footer"),
            buffer_size=CHUNK_BYTES if file.is_local else LARGEST_REQUEST,
            pre_buffer=False,
            page_checksum_verification=True,
        )
    except (OSError, pa.ArrowInvalid) as error:
        start = read(0, CHECKED_BYTES) if size else b""
        if start.startswith(b"PARE"):
            raise Damage("it is encrypted. Write a copy that is not.") from None
        if start.startswith(b"PAR1"):
            raise Damage(
                f"its footer is damaged, or the file is cut short. Copy it again. ({error})"
            ) from None
        kind = resemblance(start) if start else "an empty file."
        found = f"it starts with {start[:40]!r}." if kind is None else f"it looks like {kind}"
        raise Damage(f"it is not a Parquet file: {found}") from None
    file.known["footer"] = reader.metadata
    return reader


def _starts_of_groups(reader: Any) -> list[int]:
    """The last number is that of all rows. The footer has a total too, which some writers leave at 0."""
    metadata = reader.metadata
    return [0, *accumulate(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))]


def _block(batch: Any, start: int, numbers: NDArray[np.intp]) -> Block:
    chosen = batch if len(numbers) == batch.num_rows else batch.take(numbers - start)
    stream = _as_stream(chosen.replace_schema_metadata())
    records = records_from(np.arange(len(numbers)), sum(map(len, stream)) // len(numbers), numbers)
    return Block(start + batch.num_rows, numbers, records, stream)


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
