"""Megatron's `.idx`, which says where the documents of a `.bin` are.

After the header come the length of each sequence in tokens, the offset of each in bytes, and the number of
the first sequence of each document and then their count. Most documents are one sequence.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import Damage, ShardError
from shardpipes._formats.tokens.dtypes import WIDTHS
from shardpipes._io.stores import Read

_HEADER, _MAGIC = struct.Struct("<9sQBQQ"), b"MMIDIDX\0\0"
_WRITTEN_AT_ONCE = 1 << 20
LONGEST_DOCUMENT = 2**31 - 1


class MegatronIndex:
    """It reads only the part of the index that it is asked about."""

    def __init__(self, read: Read, size: int, tokens: range) -> None:
        """`tokens` has the offsets of the bytes that the documents must fill."""
        self._read, self._tokens = read, tokens
        if len(header := read(0, _HEADER.size)) < _HEADER.size or not header.startswith(_MAGIC):
            raise Damage(f"its .idx is not one of Megatron's: it starts with {header[:16]!r}.")
        _, version, self.code, self._sequences, entries = _HEADER.unpack(header)
        if version != 1 or self.code not in WIDTHS:
            raise Damage(
                f"its .idx has the version {version} and the type {self.code}, which hold no tokens."
            )
        if size < (due := _HEADER.size + 12 * self._sequences + 8 * entries):
            raise Damage(f"its .idx has {size:,} bytes of the {due:,} that it should have. Copy it again.")
        self._lists_documents = entries > 1  # some writers leave the list out
        self.count: int = entries - 1 if self._lists_documents else self._sequences
        if [self._first_sequences(at, at)[0] for at in (0, self.count)] != [0, self._sequences]:
            raise Damage("its .idx is damaged: the documents do not cover the sequences. Copy it again.")
        last = self._sequences - 1
        end = int(self._offsets(last, last + 1)[0][-1]) if self._sequences else tokens.start
        if end != tokens.stop:
            raise Damage(
                f"it has {tokens.stop:,} bytes, and its .idx says {end:,}. It is cut short, or the two files "
                "are not a pair. Copy both again."
            )

    def bounds(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the offset of each of these documents, and then the end of the last."""
        firsts, tokens = self._first_sequences(start, stop), self._tokens
        if not self._sequences:
            return np.full(len(firsts), tokens.start)
        if firsts[0] >= 0 and firsts[-1] <= self._sequences and (firsts[1:] >= firsts[:-1]).all():
            first = max(int(firsts[0]) - 1, 0)  # the neighbours vouch for the offsets at both ends
            offsets, is_sound = self._offsets(first, min(int(firsts[-1]) + 1, self._sequences))
            is_within = offsets[0] >= tokens.start and offsets[-1] <= tokens.stop
            if is_sound and is_within and (first or offsets[0] == tokens.start):
                return offsets[firsts - first]
        raise ShardError(f"its .idx is damaged among the documents {start:,} to {stop:,}. Copy it again.")

    def _first_sequences(self, start: int, stop: int) -> NDArray[np.int64]:
        if not self._lists_documents:
            return np.arange(start, stop + 1)
        return self._numbers(12 * self._sequences, "<i8", start, stop + 1)

    def _offsets(self, start: int, stop: int) -> tuple[NDArray[np.int64], bool]:
        """Return the bounds of some sequences, and whether they agree with the lengths."""
        offsets, width = self._numbers(4 * self._sequences, "<i8", start, stop), WIDTHS[self.code]
        sizes = self._numbers(0, "<i4", start, stop).astype(np.int64) * width
        bounds = np.append(offsets[:1], offsets + sizes)
        return bounds, bool((bounds[:-1] == offsets).all() and sizes.min() >= 0 and not bounds[0] % width)

    def _numbers(self, table: int, dtype: str, start: int, stop: int) -> NDArray[Any]:
        width = np.dtype(dtype).itemsize
        return np.frombuffer(self._read(_HEADER.size + table + start * width, (stop - start) * width), dtype)


def index_bytes(code: int, lengths: NDArray[np.int32], first_offset: int = 0) -> Iterator[bytes]:
    """Give the `.idx` of documents that are each one sequence, in pieces."""
    count, offset = len(lengths), first_offset
    yield _HEADER.pack(_MAGIC, 1, code, count, count + 1)
    parts = [lengths[at : at + _WRITTEN_AT_ONCE] for at in range(0, count, _WRITTEN_AT_ONCE)]
    yield from (part.astype("<i4").tobytes() for part in parts)
    for part in parts:
        ends = offset + (sizes := part.astype(np.int64) * WIDTHS[code]).cumsum()
        offset = int(ends[-1])
        yield (ends - sizes).astype("<i8").tobytes()
    for at in range(0, count + 1, _WRITTEN_AT_ONCE):
        yield np.arange(at, min(at + _WRITTEN_AT_ONCE, count + 1), dtype="<i8").tobytes()
