"""Token files that have no `.idx`: arrays of NumPy, and bare ids with or without llm.c's header."""

from __future__ import annotations

import hashlib
import io
import logging
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardpipes._errors import Damage, ShardError, shown
from shardpipes._formats.rows.shard_file import ShardFile
from shardpipes._formats.signatures import LFS_POINTER, resemblance
from shardpipes._formats.tokens.dtypes import CODES, DTYPES, WIDTHS
from shardpipes._formats.tokens.megatron_index import LONGEST_DOCUMENT, index_bytes
from shardpipes._io import objects, settings
from shardpipes._io.stores import Read
from shardpipes._io.urls import Shard, without_query

_LLM_C_HEADER, _LLM_C_CODES = 1024, {20240520: 8, 20240801: 9}
"""Its header starts with one of these numbers, a version and the count of tokens."""
_SCANNED_AT_ONCE = 16 << 20

_log = logging.getLogger("shardpipes")


class Flat(NamedTuple):
    """Tokens that are cut into documents of one length."""

    code: int
    tokens: range
    """The offsets of the tokens' bytes."""
    length: int
    has_rows: bool = False
    """Whether that length is the file's own."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.tokens[:: self.length * WIDTHS[self.code]])

    def bounds(self, start: int, stop: int) -> NDArray[np.int64]:
        offsets = self.tokens.start + np.arange(start, stop + 1) * (self.length * WIDTHS[self.code])
        return np.minimum(offsets, self.tokens.stop)


def flat_layout(read: Read, size: int, code: int | None, length: int) -> Flat:
    """`code` is the type that the user has named, for a file that does not say its own."""
    head, count, row = read(0, 4096) if size else b"", None, 0
    if head.startswith(npy.MAGIC_PREFIX):
        code, start, shape = _array_header(head)
        count, row = math.prod(shape), shape[1] if len(shape) == 2 else 0
    elif (own := _LLM_C_CODES.get(int.from_bytes(head[:4], "little"))) is not None:
        code, start, count = own, _LLM_C_HEADER, int.from_bytes(head[8:12], "little")
    elif head.startswith(LFS_POINTER):
        raise Damage(f"it is {resemblance(LFS_POINTER)}")
    elif code is None:
        raise ShardError(
            "it has no .idx beside it that can be read, and no header. Copy the .idx too. If it is a flat "
            "file of tokens, name their type for load_tokens or the graph, as in dtype='uint16'."
        )
    else:
        start = 0
    if count is not None and size != (due := start + count * WIDTHS[code]):
        raise Damage(f"it has {size:,} bytes, and its header says {due:,}. Copy it again.")
    if (size - start) % WIDTHS[code]:
        raise Damage(f"its {size:,} bytes do not divide into {DTYPES[code]}. Check dtype, or copy it again.")
    return Flat(code, range(start, size), row or length, row > 0)


def _array_header(head: bytes) -> tuple[int, int, tuple[int, ...]]:
    stream = io.BytesIO(head)
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        shape, is_by_columns, dtype = read_header(stream)
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways
        raise Damage(f"its header is damaged ({error}). Copy it again.") from None
    if dtype not in CODES or len(shape) not in (1, 2) or min(shape) < 0 or is_by_columns:
        raise ShardError(
            f"it is an array of {dtype} with the shape {shape}{', in Fortran order' * is_by_columns}. Tokens "
            "must be little-endian whole numbers, in one dimension or with a row for each document."
        )
    return CODES[dtype], stream.tell(), shape


def index_by_end_token(file: ShardFile, flat: Flat, eos_id: int) -> Shard:
    """Return an `.idx` of the documents that end in this token. It is made once, in the cache folder."""
    shard = file.shard
    identity = without_query(shard.path), file.size, shard.version, file.digest_of_start(), flat.code, eos_id
    name = hashlib.blake2b(ascii(identity).encode(), digest_size=16).hexdigest()
    path = os.path.join(settings.index_folder(), "tokens", f"{name}.idx")
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with FileLock(f"{path}.lock"):  # the ranks of a node all get here at once
            if not os.path.exists(path):
                _log.warning("Finding the documents of %r, once.", shown(shard.url))
                lengths = _lengths(file, flat, eos_id)
                objects.write(path, None, index_bytes(flat.code, lengths, flat.tokens.start))
    return Shard(path)


def _lengths(file: ShardFile, flat: Flat, eos_id: int) -> NDArray[np.int32]:
    ends = np.concatenate([[0], *_ends(file.random_access()[0], flat, eos_id)])
    total = len(flat.tokens) // WIDTHS[flat.code]
    lengths = np.diff(ends, append=total) if ends[-1] < total else np.diff(ends)
    if total and (len(ends) == 1 or lengths.max() > LONGEST_DOCUMENT):
        raise ShardError(
            f"the token {eos_id} does not divide its {total:,} tokens of {DTYPES[flat.code]} into documents. "
            "Check eos_id and dtype, or leave eos_id out."
        )
    return lengths.astype(np.int32)


def _ends(read: Read, flat: Flat, eos_id: int) -> Iterator[NDArray[np.intp]]:
    for offset in flat.tokens[::_SCANNED_AT_ONCE]:
        tokens = np.frombuffer(
            read(offset, min(_SCANNED_AT_ONCE, flat.tokens.stop - offset)), DTYPES[flat.code]
        )
        yield np.flatnonzero(tokens == eos_id) + (offset - flat.tokens.start) // WIDTHS[flat.code] + 1
