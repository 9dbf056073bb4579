"""Text files as a `RowFormat`, in which each line is a sample."""

from __future__ import annotations

import codecs
import io
import re
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from operator import itemgetter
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
    Records,
    RowFormat,
    Rows,
    Selection,
    open_alone,
    records_from,
)
from shardpipes._formats.rows.shard_file import CHUNK_BYTES, ShardFile
from shardpipes._formats.rows.splitters import Spans, Splitter, Stretch, split_lines
from shardpipes._formats.shard_format import COMPRESSED, LEAST_SECTION, ShardFormat
from shardpipes._formats.signatures import LFS_POINTER, resemblance
from shardpipes._formats.tar.diagnosis import TAR_SUFFIX, describe_shard_list
from shardpipes._io.compression import ChunkReader
from shardpipes._io.remote.source import Chunks
from shardpipes._io.stores import CHECKED_BYTES, Store, read_each, stale_index
from shardpipes._io.urls import Shard, protocol

LONGEST_ROW = 64 << 20
_MOST_STARTS_IN_A_STRETCH = 8
_CR_FOR_LF = bytes.maketrans(b"\r\n", b"\n\r")
_SHARD_NAME = re.compile(rf"(?i)({TAR_SUFFIX}|\.parquet|\.jsonl|\.json{COMPRESSED})\b".encode())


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


@dataclass
class _Scan:
    """All that a file keeps between two stretches. That is little, as thousands may wait for their turns."""

    place: Bookmark
    line_end: bytes | None
    rest: bytes = b""
    split: Splitter | None = None
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class LinesFormat(RowFormat):
    stage_name = "load_lines"
    extension = ".txt"
    unit = "line"

    encoding: str = "utf-8"

    def blocks(self, file: ShardFile, wanted: Selection) -> Blocks:
        bookmarks = self._bookmarks(file) if wanted.first else []
        at, end = (
            bisect_right(bookmarks, row, key=itemgetter(0)) for row in (wanted.first, wanted.stop or 0)
        )
        if wanted.stop is not None and end < len(bookmarks):
            file.wanted_end = Bookmark(*bookmarks[end]).offset
        stretches = self._scan(file, Bookmark(*bookmarks[at - 1]) if bookmarks else Bookmark())
        for block in map(partial(_block, None if self._is_wide else file.store, wanted), stretches):
            yield block
            if wanted.stop is not None and block.stop >= wanted.stop and not file.fills_cache:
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

    def read_rows(self, stores: Sequence[Store], which: NDArray[np.intp], records: Records) -> Rows:
        return self._parse(read_each(stores, which, records[:, 0], records[:, 1]))

    def estimated_count(self, shard: Shard, least: int) -> int:
        if (shard.size or 0) <= 2 * least or (file := open_alone(shard)).size is None:
            return 0
        start = file.random_access()[0](0, CHUNK_BYTES // 8)
        return file.size * max(map(start.count, (b"\n", b"\r", b"},"))) // len(start)

    def seek_points(self, shard: Shard, wanted: int) -> list[int]:
        """Where rows are short, it pays to start within a stretch, although that is read from its start."""
        catalog = found[1] if (found := index.read_offsets(shard)) else self.catalog(open_alone(shard))
        if catalog.damage is not None:
            raise catalog.damage
        starts, points = [row for row, *_ in msgpack.unpackb(catalog.pages[0])], list[int]()
        for start, stop in pairwise([*starts, catalog.count]):
            points += range(start, stop, max(LEAST_SECTION, -(-(stop - start) // _MOST_STARTS_IN_A_STRETCH)))
        return [*points, catalog.count]

    def waits_while_reading(self, shard: Shard) -> bool:
        return bool(protocol(shard.url) or re.search(f"{COMPRESSED}$", shard.url))

    def counts_like(self, other: ShardFormat) -> bool:
        return isinstance(other, LinesFormat) and not self._is_wide

    def objection_to(self, start: bytes) -> str | None:
        """A list of shards is no text to train on, but a list of other URLs may be."""
        return describe_shard_list(start) if _SHARD_NAME.search(start.replace(b"\0", b"")) else None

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

    def _bookmarks(self, file: ShardFile) -> list[list[int]]:
        """Return the places from which the index lets the file be read, if it has one."""
        if "bookmarks" not in file.known:
            found = None if file.size is None or self._is_wide else index.read_offsets(file.shard)
            if found and found[0] != file.size:
                raise stale_index()
            file.known["bookmarks"] = msgpack.unpackb(found[1].pages[0]) if found else []
        return file.known["bookmarks"]  # type: ignore[no-any-return]

    def _chunks(self, file: ShardFile, offset: int) -> Chunks:
        return _as_utf8(file.chunks(), self.encoding) if self._is_wide else file.chunks(offset)

    def _scan(self, file: ShardFile, start: Bookmark) -> Iterator[_Scanned]:
        """Go through a file in stretches. The unfinished row at the end of one is the start of the next."""
        if file.size == 0 and re.search(f"{COMPRESSED}$", file.shard.url):
            raise Damage("it is empty (zero bytes), as no compressed file is. Copy it again.")
        with closing(ChunkReader(self._chunks(file, max(start.offset - 1, 0)))) as reader:
            # A bookmark lies just after a line, and so shows how the lines end.
            scan = _Scan(start, line_end=b"".join(reader.take(1)) if start.offset else None)
            while not reader.ended and scan.problem is None:
                yield self._next_stretch(file, reader, scan)
        if scan.problem is not None:
            raise Damage(f"at line {scan.place.lines + 1:,}, {scan.problem}")

    def _next_stretch(self, file: ShardFile, reader: ChunkReader, scan: _Scan) -> _Scanned:
        start, (data, failure) = scan.place, _extended(scan.rest, reader)
        if scan.split is None:
            _check_start(start, data)
            scan.split = self._splitter(file.shard, start, data)
        scan.line_end = scan.line_end or self._line_end(file, data, is_whole=reader.ended)
        newlines = _line_feeds(data.translate(_CR_FOR_LF) if scan.line_end == b"\r" else data)
        stretch = Stretch(data, newlines, not start.offset, reader.ended and failure is None)
        spans = _within_limit(scan.split(stretch), len(data))
        lines = start.lines + int(newlines.searchsorted(spans.used))
        scan.place = Bookmark(start.rows + len(spans.starts), lines, start.offset + spans.used)
        scan.rest, scan.problem = data[spans.used :], spans.problem or failure
        return _Scanned(start, stretch, spans)

    def _line_end(self, file: ShardFile, data: bytes, *, is_whole: bool) -> bytes | None:
        """Return the byte that ends the file's lines, or `None` if the data so far has no end of a line.

        A carriage return does so only where no line feed comes within the length of the longest row.
        """
        if b"\n" in data:
            return b"\n"
        if b"\r" not in data:
            return None
        if not is_whole:
            with closing(ChunkReader(self._chunks(file, 0))) as reader, suppress(Damage):
                if any(b"\n" in piece.tobytes() for piece in reader.take(LONGEST_ROW + 1)):
                    return b"\n"
        return b"\r"


def _block(store: Store | None, wanted: Selection, scanned: _Scanned) -> Block:
    """Make a block of the wanted rows of a stretch. Without a `store`, it holds their bytes."""
    start, stretch, (starts, ends, *_) = scanned
    stop = start.rows + len(starts)
    numbers = wanted.among(start.rows, stop)
    starts, ends = starts[numbers - start.rows], ends[numbers - start.rows]
    lines = stretch.newlines.searchsorted(starts) + start.lines + 1
    contents: Store | Pieces
    contents, offsets = (store, starts + start.offset) if store else _joined(stretch.data, starts, ends)
    return Block(stop, numbers, records_from(offsets, ends - starts, lines), contents)


def _extended(rest: bytes, reader: ChunkReader) -> tuple[bytes, str | None]:
    """Add the next bytes, and more of them to a long row. Return them with any damage that cut them short."""
    pieces: list[bytes | memoryview] = [rest]
    try:
        pieces.extend(reader.take(max(CHUNK_BYTES, min(len(rest), LONGEST_ROW - len(rest)))))
    except Damage as damage:
        return b"".join(pieces), damage.args[0]
    return b"".join(pieces), None


def _line_feeds(data: bytes) -> NDArray[np.intp]:
    """Return the offsets of the line feeds. `BytesIO` finds them several times sooner than NumPy does."""
    ends: NDArray[np.intp] = np.fromiter(map(len, io.BytesIO(data)), np.intp).cumsum() - 1
    return ends if data.endswith(b"\n") else ends[:-1]


def _check_start(start: Bookmark, data: bytes) -> None:
    """Refuse a stale index, and the kinds of file whose lines could pass for the text that was meant."""
    if start.checksum not in (None, _checksum(data)):
        raise stale_index()
    if not start.offset and data.startswith(LFS_POINTER):
        raise Damage(f"it is {resemblance(LFS_POINTER)}")
    if not start.offset and data.startswith(bytes(512)):
        raise Damage("it starts with a block of zeros, as after a crash or a failed download. Copy it again.")
    if not start.offset and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Damage("it starts with the byte order mark of UTF-16. Pass encoding='utf-16'.")


def _checksum(data: bytes) -> int:
    return zlib.crc32(data[:CHECKED_BYTES])


def _within_limit(spans: Spans, size: int) -> Spans:
    """End the spans ahead of a row that is too long, whether or not its end has been found."""
    if size <= LONGEST_ROW:
        return spans
    starts, ends = np.append(spans.starts, spans.used), np.append(spans.ends, size)
    for row in (ends - starts > LONGEST_ROW).nonzero()[0].tolist():
        problem = f"a row is longer than the limit of {LONGEST_ROW >> 20} MiB. Check how its rows end."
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
