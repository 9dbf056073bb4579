"""Text files as a `RowFormat`, in which each line is a sample."""

from __future__ import annotations

import codecs
import io
import re
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import Damage
from shardpipes._formats import index
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.rows.row_format import (
    Block,
    Blocks,
    Pieces,
    Record,
    RowFormat,
    Rows,
    Selection,
    packed_records,
    unpacked_records,
)
from shardpipes._formats.rows.shard_file import CHUNK_BYTES, ShardFile
from shardpipes._formats.rows.splitters import Spans, Splitter, Stretch, split_lines
from shardpipes._formats.shard_format import COMPRESSED, ShardFormat
from shardpipes._formats.signatures import LFS_POINTER, resemblance
from shardpipes._formats.tar.diagnosis import describe_shard_list
from shardpipes._io.compression import ChunkReader
from shardpipes._io.remote.source import Chunks
from shardpipes._io.stores import CHECKED_BYTES, Store, read_each, stale_index
from shardpipes._io.urls import Shard, protocol

LONGEST_ROW = 64 << 20


class Bookmark(NamedTuple):
    """A place between two rows, from which a file can be read. An index has one for each stretch."""

    rows: int = 0
    lines: int = 0
    offset: int = 0
    checksum: int | None = None
    """The CRC-32 of the first bytes that follow, by which a changed file is noticed."""


class _Scanned(NamedTuple):
    start: Bookmark
    stretch: Stretch
    spans: Spans


@dataclass(frozen=True, kw_only=True)
class LinesFormat(RowFormat):
    stage_name = "load_lines"
    extension = ".txt"
    unit = "line"

    encoding: str = "utf-8"

    def blocks(self, file: ShardFile, wanted: Selection) -> Blocks:
        store = None if self._is_wide else file.store
        for start, stretch, (starts, ends, *_) in self._scan(file, self._bookmark_for(file, wanted.first)):
            stop = start.rows + len(starts)
            numbers = wanted.among(start.rows, stop)
            starts, ends = starts[numbers - start.rows], ends[numbers - start.rows]
            lines = stretch.newlines.searchsorted(starts) + start.lines + 1
            contents: Store | Pieces
            contents, offsets = (
                (store, starts + start.offset) if store else _joined(stretch.data, starts, ends)
            )
            records = packed_records(offsets, ends - starts, lines)
            yield Block(stop, numbers.tolist(), records, contents)
            if wanted.stop is not None and stop >= wanted.stop and not file.fills_cache:
                return

    def catalog(self, file: ShardFile) -> Catalog:
        catalog, bookmarks = Catalog(), []
        try:
            for start, stretch, spans in self._scan(file, Bookmark()):
                bookmarks.append(start._replace(checksum=_checksum(stretch.data)))
                catalog.count += len(spans.starts)
        except Damage as damage:
            catalog.damage = damage
        catalog.pages = [msgpack.packb(bookmarks)]
        return catalog

    def read_rows(self, stores: Sequence[Store], records: Sequence[Record]) -> Rows:
        return self._parse(read_each(stores, *unpacked_records(records)[:2]))

    def waits_while_reading(self, shard: Shard) -> bool:
        return bool(protocol(shard.url) or re.search(f"{COMPRESSED}$", shard.url))

    def counts_like(self, other: ShardFormat) -> bool:
        return isinstance(other, LinesFormat) and not self._is_wide

    def objection_to(self, start: bytes) -> str | None:
        return describe_shard_list(start)

    def obstacle_to_index(self) -> str | None:
        return f"the text is converted from {self.encoding}" if self._is_wide else None

    def _parse(self, lines: list[bytes]) -> Rows:
        return {"text": [self._text(line).removesuffix("\r") for line in lines]}

    def _text(self, line: bytes) -> str:
        encoding = "utf-8" if self._is_wide else self.encoding
        try:
            return line.decode(encoding).removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            advice = "Name the encoding, as in encoding='cp1252'."
            raise ValueError(f"its byte {error.start} is not {encoding}. {advice}") from None

    def _splitter(self, shard: Shard, start: Bookmark, data: bytes) -> Splitter:
        return split_lines

    @cached_property
    def _is_wide(self) -> bool:
        """Whether a line feed takes several bytes, as in UTF-16. Such text is converted as it is read."""
        return not "a\n".encode(self.encoding).endswith(b"a\n")

    def _bookmark_for(self, file: ShardFile, row: int) -> Bookmark:
        """Return the last place ahead of a row from which the index lets the file be read."""
        if not row or file.size is None or self._is_wide or not (found := index.read_offsets(file.shard)):
            return Bookmark()
        if found[0] != file.size:
            raise stale_index()
        bookmarks = msgpack.unpackb(found[1].pages[0])
        return Bookmark(*bookmarks[bisect_right(bookmarks, row, key=lambda bookmark: bookmark[0]) - 1])

    def _scan(self, file: ShardFile, start: Bookmark) -> Iterator[_Scanned]:
        """Go through a file in stretches. The unfinished row at the end of one is the start of the next."""
        if file.size == 0 and re.search(f"{COMPRESSED}$", file.shard.url):
            raise Damage("it is empty (zero bytes), as no compressed file is. Copy it again.")
        chunks = _as_utf8(file.chunks(), self.encoding) if self._is_wide else file.chunks(start.offset)
        rest, split = b"", None
        with closing(ChunkReader(chunks)) as reader:
            while not reader.ended:
                data, failure = _extended(rest, reader)
                if split is None:
                    _check_start(start, data)
                    split = self._splitter(file.shard, start, data)
                newlines = _line_feeds(data)
                stretch = Stretch(data, newlines, not start.offset, reader.ended and failure is None)
                spans = _within_limit(split(stretch), len(data))
                yield _Scanned(start, stretch, spans)
                lines = start.lines + int(newlines.searchsorted(spans.used))
                start = Bookmark(start.rows + len(spans.starts), lines, start.offset + spans.used)
                if (problem := spans.problem or failure) is not None:
                    raise Damage(f"at line {lines + 1:,}, {problem}")
                rest = data[spans.used :]


def _extended(rest: bytes, reader: ChunkReader) -> tuple[bytes, str | None]:
    """Add the next bytes, and more of them to a long row. Return them with any damage that cut them short."""
    pieces: list[bytes | memoryview] = [rest]
    try:
        pieces.extend(reader.take(max(CHUNK_BYTES, len(rest))))
    except Damage as damage:
        return b"".join(pieces), damage.args[0]
    return b"".join(pieces), None


def _line_feeds(data: bytes) -> NDArray[np.intp]:
    """Return the offsets of the line feeds. `BytesIO` finds them several times sooner than NumPy does."""
    ends: NDArray[np.intp] = np.fromiter(map(len, io.BytesIO(data)), np.intp).cumsum() - 1
    return ends if data.endswith(b"\n") else ends[:-1]


def _check_start(start: Bookmark, data: bytes) -> None:
    if start.checksum not in (None, _checksum(data)):
        raise stale_index()
    if not start.offset and (data.startswith(LFS_POINTER) or b"\0" in data[:CHECKED_BYTES]):
        kind = resemblance(data[:CHECKED_BYTES]) or "a binary file. If it is text, pass encoding='utf-16'."
        raise Damage(f"it has no lines of text, but looks like {kind}")


def _checksum(data: bytes) -> int:
    return zlib.crc32(data[:CHECKED_BYTES])


def _within_limit(spans: Spans, size: int) -> Spans:
    """End the spans ahead of a row that is too long, whether or not its end has been found."""
    if size <= LONGEST_ROW:
        return spans
    starts, ends = np.append(spans.starts, spans.used), np.append(spans.ends, size)
    for row in (ends - starts > LONGEST_ROW).nonzero()[0].tolist():
        problem = (
            f"a row is longer than the limit of {LONGEST_ROW >> 20} MiB. Check that line feeds end the rows."
        )
        return Spans(starts[:row], ends[:row], int(starts[row]), problem)
    return spans


def _joined(data: bytes, starts: NDArray[np.intp], ends: NDArray[np.intp]) -> tuple[Pieces, NDArray[np.intp]]:
    """Return bytes that hold these rows and little else, with the offsets of the rows in them."""
    if len(starts) and 2 * (ends - starts).sum() > ends[-1] - starts[0]:
        return [memoryview(data)[starts[0] : ends[-1]]], starts - starts[0]
    rows = [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    return [b"".join(rows)], np.array([0, *accumulate(map(len, rows))][:-1], np.intp)


def _as_utf8(chunks: Chunks, encoding: str) -> Chunks:
    with closing(chunks):
        try:
            yield from codecs.iterencode(codecs.iterdecode(chunks, encoding), "utf-8")
        except UnicodeError as error:
            raise Damage(f"or a little further on, the text is not {encoding}: {error}") from None
