"""Decoding the row groups of Parquet files in bounded memory.

Two things could make that memory large. A few stored bytes may stand for many long values, so rows are
decoded a few at a time. And pyarrow keeps a page of each column while it is within a group, where one page
may be the whole group. So a decoder that holds much is not kept until its file's next turn. It puts some
further rows into the spool, and is closed.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import ShardError
from shardpipes._formats.rows.arrow_values import arrow
from shardpipes._formats.rows.row_format import Block, Blocks, UnreadableRows, records_from
from shardpipes._formats.rows.shard_file import ShardFile
from shardpipes._io.disk import spool

_BLOCK_BYTES, _MOST_BLOCK_ROWS = 2 << 20, 4096
_ROWS_A_READ = 128
_LARGE_GROUP = 16 << 20
"""Only one local group of this size is begun at a time, and four remote ones, which mostly wait."""
_MOST_FOR_ONE, _MOST_FOR_ALL = 48 << 20, 512 << 20
"""A decoder stays open between its blocks only while it, and all of Arrow, hold less memory than this."""
_SPOOL_SHARE = 1 / 128
"""One file may decode ahead into this share of the spool, as the named graphs have 64 files under way."""

MakeBlock: TypeAlias = Callable[[Any, int, NDArray[np.intp]], Block]
"""It is given a record batch, the number of its first row, and the numbers of the rows that are wanted."""


class RowGroups:
    """The row groups of one open file. `spooled` moves a block to the spool, if there is room."""

    def __init__(
        self,
        file: ShardFile,
        reader: Any,
        columns: list[str],
        make_block: MakeBlock,
        spooled: Callable[[Block, spool.Spool], Block],
    ) -> None:
        self._file, self._reader, self._columns = file, reader, columns
        self._make_block, self._spooled = make_block, spooled
        self._spool = cache(spool.current)
        self._held: int | None = None
        """The memory that the latest decoder took to give its first row."""
        self._decoded = 0
        """The bytes that it has decoded. Another decoder would have to do that again."""

    def blocks(self, group: int, start: int, numbers: NDArray[np.intp]) -> Iterator[Block]:
        """Give the rows with these numbers of the group whose first row is `start`."""
        size = self._reader.metadata.row_group(group).total_byte_size
        decoder: Blocks | None = None
        while len(numbers):
            may_be_large = size > _LARGE_GROUP and (self._held is None or self._held > _LARGE_GROUP)
            takes_turn = decoder is None and may_be_large
            with _turns(os.getpid(), self._file.is_local) if takes_turn else nullcontext():
                if self._file.cancel.is_set():
                    raise CancelledError
                decoder = decoder or self._decode(group, start, numbers)
                ready, held = deque([next(decoder)]), self._held or 0
                must_close = held > _MOST_FOR_ONE or arrow().total_allocated_bytes() > _MOST_FOR_ALL
                if (must_close or size < 2 * held) and ready[0].stop <= numbers[-1]:
                    self._decode_ahead(decoder, ready, 2 * (held + self._decoded))
                numbers = numbers[numbers.searchsorted(ready[-1].stop) :]
                if must_close or not len(numbers):
                    decoder.close()
                    decoder = None
            while ready:
                yield ready.popleft()

    def _decode_ahead(self, decoder: Blocks, ready: deque[Block], wanted_bytes: int) -> None:
        """Put the block that is ready into the spool, and so many bytes more for as long as there is room."""
        room = self._spool()
        stop = self._decoded + min(wanted_bytes, max(room.budget * _SPOOL_SHARE, _LARGE_GROUP))
        while self._decoded < stop and not self._file.cancel.is_set():
            ready[-1] = self._spooled(ready[-1], room)
            if isinstance(ready[-1].contents, list) or (block := next(decoder, None)) is None:
                return
            ready.append(block)

    def _decode(self, group: int, start: int, numbers: NDArray[np.intp]) -> Blocks:
        """Give every one of these rows, as one that cannot be read if the group is damaged ahead of it."""
        problem = "it has fewer rows than the footer says."
        try:
            for pieces in _gathered(self._pieces(group)):
                stop = start + sum(map(len, pieces))
                own, numbers = np.split(numbers, [numbers.searchsorted(stop)])
                if len(own):
                    yield self._make_block(_joined(pieces), start, own)
                if not len(numbers):
                    return
                start = stop
        except (OSError, arrow().ArrowInvalid) as error:
            problem = " ".join(str(error).split())
        if "decrypt" in problem.lower():
            raise ShardError("one of its columns is encrypted. Choose the others with `columns`.")
        store = UnreadableRows(f"its row group {group} is damaged: {problem}")
        for lost in np.split(numbers, range(_MOST_BLOCK_ROWS, len(numbers), _MOST_BLOCK_ROWS)):
            yield Block(int(lost[-1]) + 1, lost, records_from(0, 0, lost), store)

    def _pieces(self, group: int) -> Generator[tuple[Any, int], None, None]:
        """Give a group's rows a few at a time, with their size. Each read is sized by the one before it.

        The sizes must follow from the group alone, as they decide which rows of a damaged one can be read.
        """
        before, schema, self._decoded = arrow().total_allocated_bytes(), None, 0
        for batch in self._reader.iter_batches(1, [group], self._columns, use_threads=False):
            if schema is None:
                self._held = arrow().total_allocated_bytes() - before
                schema = arrow().schema([_plain(field) for field in batch.schema])
                is_plain = schema == batch.schema
            rows, size = batch.num_rows, 1
            for at in range(0, rows, _ROWS_A_READ):
                piece = batch if is_plain else batch.slice(at, _ROWS_A_READ).cast(schema)
                size += (piece_size := piece.get_total_buffer_size() if is_plain else piece.nbytes)
                self._decoded += piece_size
                yield piece, piece_size
            # A column of Arrow's dictionary type has its whole dictionary copied for each read.
            has_large_dictionary = not is_plain and batch.get_total_buffer_size() > size + _BLOCK_BYTES
            most = _MOST_BLOCK_ROWS if has_large_dictionary else _ROWS_A_READ
            self._reader.reader.set_batch_size(max(1, min(most, 16 * rows, rows * _BLOCK_BYTES // size)))


@cache
def _turns(pid: int, is_local: bool) -> threading.Semaphore:
    """A forked process needs its own, since it lacks the threads that would release those of its parent."""
    return threading.Semaphore(1 if is_local else 4)


def _gathered(pieces: Iterator[tuple[Any, int]]) -> Iterator[list[Any]]:
    """Give the pieces in lists that each fill a block."""
    gathered, rows, size = [], 0, 0
    for piece, piece_size in pieces:
        gathered.append(piece)
        rows, size = rows + len(piece), size + piece_size
        if rows >= _MOST_BLOCK_ROWS or size >= _BLOCK_BYTES:
            yield gathered
            gathered, rows, size = [], 0, 0
    if gathered:
        yield gathered


def _joined(pieces: list[Any]) -> Any:
    """Join the pieces and empty their list, which would otherwise keep them while the decoder waits."""
    batch = arrow().concat_batches(pieces)
    pieces.clear()
    return batch


def _plain(field: Any) -> Any:
    """Return the field without dictionaries and string views, whose rows each bring the values of all."""
    pa, kind = arrow(), field.type
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    elif pa.types.is_string_view(kind):
        kind = pa.string()
    elif pa.types.is_binary_view(kind):
        kind = pa.binary()
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_plain, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_plain(kind.key_field), _plain(kind.item_field), kind.keys_sorted)
    elif pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_plain(kind.value_field), kind.list_size)
    elif pa.types.is_list(kind):
        kind = pa.list_(_plain(kind.value_field))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_plain(kind.value_field))
    elif isinstance(kind, pa.JsonType) and pa.types.is_string_view(kind.storage_type):
        kind = pa.json_()
    return field.with_type(kind)
