"""Reads a stream of chunks by byte count, and decompresses the stream if it is compressed."""

from __future__ import annotations

import bz2
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from shardpipes._errors import Damage
from shardpipes._io.remote.source import HEAD_BYTES, Chunks

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_INPUT_STEP = 64 << 10
"""Input is fed in fixed steps, so the output before damage does not depend on how the source is chunked."""
_MAX_OUTPUT = 1 << 20
_MAX_XZ_MEMORY = 1 << 30
_MAX_ZSTD_WINDOW_LOG = 31
"""Large corpora are packed with `zstd --long=31`, and the library's own limit would refuse them."""


class Corrupt(Damage):
    """Compressed data is damaged.

    A checksum covers a whole compressed stream, so the bytes that came earlier are in doubt too.
    """


class ChunkReader:
    """Reads exact numbers of bytes from chunks of any size. `ended` is set when the chunks end or raise."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._unread = memoryview(b"")
        self.ended = False

    def take(self, count: int) -> Iterator[memoryview]:
        """Yield the next `count` bytes in pieces, or fewer bytes if the chunks end first."""
        while count and not self.ended:
            if not self._unread:
                try:
                    self._unread = memoryview(next(self._chunks, b""))
                finally:
                    self.ended = not self._unread
            # An empty view of a chunk would keep all of it in memory.
            piece, self._unread = self._unread[:count], self._unread[count:] or memoryview(b"")
            count -= len(piece)
            yield piece

    def close(self) -> None:
        self._chunks.close()


def compression(head: bytes) -> str | None:
    """Return the name of the compression that a file's first bytes show, or `None` if they show none."""
    match = _MAGIC.match(head)
    return match and match.lastgroup


def decompressed(chunks: Chunks) -> Chunks:
    """Yield the chunks, decompressed if their first bytes show that they are compressed."""
    with closing(chunks):
        head = b""
        while len(head) < HEAD_BYTES and (chunk := next(chunks, b"")):
            head += chunk
        whole = _prepend(head, chunks)
        name = compression(head)
        yield from whole if name is None else _decompress(name, ChunkReader(whole))


def _prepend(head: bytes, chunks: Chunks) -> Chunks:
    if head:
        yield head
        yield from chunks


def _decompress(name: str, source: ChunkReader) -> Chunks:
    """Decompress one or more concatenated streams.

    The standard file classes are not used, because those for bzip2 and xz mistake a damaged second stream for
    the end of the file.
    """
    decompressor: Any = None
    data, size = b"", 0
    while True:
        if not data and (decompressor is None or decompressor.needs_input):
            data = b"".join(source.take(_INPUT_STEP))
            if not data and decompressor is None:
                return
            if not data:
                raise Damage(f"the {name} data is cut short after {size} unpacked bytes. Copy it again.")
        if decompressor is None:
            if not (data := data.lstrip(b"\0")):  # zeros between streams are padding
                continue
            decompressor = _new_decompressor(name)
        try:
            output, data = decompressor.decompress(data, _MAX_OUTPUT), b""
        except Exception as error:
            raise Corrupt(
                f"the {name} data is damaged ({error}), somewhere in or just after its first {size} unpacked "
                "bytes. Copy it again."
            ) from None
        if decompressor.eof:
            data, decompressor = decompressor.unused_data, None
        if output:
            size += len(output)
            yield output


def _new_decompressor(name: str) -> Any:
    if name == "gzip":
        return _GzipDecompressor()
    if name == "bzip2":
        return bz2.BZ2Decompressor()
    if name == "xz":
        return lzma.LZMADecompressor(memlimit=_MAX_XZ_MEMORY)
    zstd = zstd_module()
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _MAX_ZSTD_WINDOW_LOG})


def zstd_module() -> Any:
    """Import zstd from the standard library, or from its backport before Python 3.14."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


class _GzipDecompressor:
    """Gives zlib's decompressor the same interface as those of bzip2, xz and zstd."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(31)
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input = len(output) < max_length and not self._zlib.unconsumed_tail
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return output
