"""Checking the pages of an Ogg file. It states no length, and its decoders pass over a bad page."""

from __future__ import annotations

import struct
import zlib

PAGE = b"OggS\0"

_HEADER = struct.Struct("<5xB8xII4sB")
"""The flags, the stream's number, the page's number, the checksum, and the number of segments."""
_END_OF_STREAM = 4
_CHECKSUM_AT = 22
_MIRRORED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check_pages(data: bytes) -> None:
    """Raise unless each stream has all of its pages, undamaged, up to the one that is marked as its last."""
    at, expected = 0, dict[int, int]()
    while data.startswith(PAGE, at) and (table := at + _HEADER.size) <= len(data):
        flags, stream, number, checksum, segments = _HEADER.unpack_from(data, at)
        end = table + segments + sum(data[table : table + segments])
        if end > len(data):
            raise ValueError("it is cut short: it ends inside an Ogg page")
        if expected.pop(stream, number) != number or _checksum(data[at:end]) != checksum:
            raise ValueError(f"it is cut short or damaged: the Ogg page at byte {at:,} is not the right one")
        if not flags & _END_OF_STREAM:
            expected[stream] = number + 1
        at = end
    if expected:
        raise ValueError(
            "it is cut short: its last Ogg page lacks the mark that ends a stream. If the recorder left that "
            "out, `ffmpeg -i in.ogg -c copy out.ogg` adds it."
        )


def _checksum(page: bytes) -> bytes:
    """Ogg's checksum is zlib's with the bits in the opposite order, and with no inversion at either end."""
    mirrored = bytearray(page.translate(_MIRRORED_BITS))
    mirrored[_CHECKSUM_AT : _CHECKSUM_AT + 4] = bytes(4)
    return (zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4).translate(_MIRRORED_BITS)
