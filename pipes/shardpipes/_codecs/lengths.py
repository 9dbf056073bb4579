"""Noticing a cut in the formats whose decoders would give a shorter clip without a word."""

from __future__ import annotations

_SEGMENT = b"\x18S\x80g"
_STREAMED = 0x7FFF0000
"""A writer that cannot go back to fill in the length leaves at least this."""


def check_whole(data: bytes) -> None:
    if (claimed := _claimed(data)) > len(data):
        raise ValueError(f"it is cut short: it has {len(data):,} of {claimed:,} bytes")


def _claimed(data: bytes) -> int:
    if data.startswith(b"RIFF"):  # WAV and AVI. Some writers count the first 8 bytes, and some do not.
        size = int.from_bytes(data[4:8], "little")
        return size - 1 if size < _STREAMED else 0
    if data.startswith(b"\x1aE\xdf\xa3") and _SEGMENT in data[:96]:
        at = data.index(_SEGMENT) + len(_SEGMENT)
        width = 9 - int.from_bytes(data[at : at + 1]).bit_length()  # of the size of a Matroska segment
        unknown = (1 << 7 * width) - 1
        return (
            0 if (size := int.from_bytes(data[at : at + width]) & unknown) == unknown else at + width + size
        )
    start = 10 + sum(byte << 7 * (3 - at) for at, byte in enumerate(data[6:10])) if data[:3] == b"ID3" else 0
    if data[start : start + 1] == b"\xff":  # the first frame of an MP3 may count its frames and bytes
        at = max(data.find(mark, start, start + 44) for mark in (b"Xing", b"Info"))
        if at > 0 and int.from_bytes(data[at + 4 : at + 8]) & 3 == 3:
            return int.from_bytes(data[at + 12 : at + 16])
    return 0
