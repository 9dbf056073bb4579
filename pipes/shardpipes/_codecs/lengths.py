"""Detecting truncated sound and video files, whose decoders would silently give a shorter clip."""

from __future__ import annotations

import re

from shardpipes._codecs import ogg

_MATROSKA_SEGMENT = b"\x18S\x80g"
_PLACEHOLDER_SIZE = 0x7F000000
"""A writer that cannot go back to fill in the length leaves a number at least this large."""


def check_whole(data: bytes) -> None:
    """Raise if a file is shorter than its header claims, or lacks the end that its format has."""
    if data.startswith(ogg.PAGE):
        ogg.check_pages(data)
    if (claimed := _claimed_size(data)) > len(data):
        raise ValueError(f"it is cut short: it has {len(data):,} of {claimed:,} bytes")


def after_id3_tags(data: bytes, start: int = 0) -> int:
    """Return the offset at which the sound starts, after any ID3v2 tags at `start`."""
    while data.startswith(b"ID3", start):
        size = sum(byte << 7 * (3 - at) for at, byte in enumerate(data[start + 6 : start + 10]))
        has_footer = int.from_bytes(data[start + 5 : start + 6]) & 0x10
        start += size + (20 if has_footer else 10)
    return start


def counts_mp3_frames(data: bytes) -> bool:
    """Whether an MP3 file states how many frames it has."""
    xing = _xing_header(data)
    return xing is not None and bool(int.from_bytes(data[xing + 4 : xing + 8]) & 1)


def _xing_header(data: bytes) -> int | None:
    """Return the offset of an MP3's Xing header, which counts its frames and bytes, or `None`."""
    start = after_id3_tags(data)
    if data[start : start + 1] != b"\xff":
        return None
    at = max(data.find(mark, start, start + 44) for mark in (b"Xing", b"Info"))
    return at if at > 0 else None


def _claimed_size(data: bytes) -> int:
    """Return the least size in bytes that a file's header implies, or 0 if it states none."""
    if data.startswith(b"\x1aE\xdf\xa3") and _MATROSKA_SEGMENT in data[:96]:
        at = data.index(_MATROSKA_SEGMENT) + len(_MATROSKA_SEGMENT)
        # The segment's size is an integer of variable width, in which all ones mean that it is unknown.
        width = 9 - int.from_bytes(data[at : at + 1]).bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[at : at + width]) & unknown
        return 0 if size == unknown else at + width + size
    match data[:4]:
        case b"RIFF":  # WAV and AVI. Some writers count the first 8 bytes, and some do not.
            size = int.from_bytes(data[4:8], "little") - 1
        case b"FORM" | b"RIFX":  # AIFF, and big-endian WAV
            size = int.from_bytes(data[4:8]) - 1
        case b"RF64":
            size = int.from_bytes(data[20:28], "little") - 1
        case b"riff":  # Wave64, which pads to 8 bytes
            size = int.from_bytes(data[16:24], "little") - 7
        case b".snd":
            size = int.from_bytes(data[4:8]) + int.from_bytes(data[8:12])
        case b"NIST":
            size = _sphere_size(data[:1024])
        case _:
            xing = _xing_header(data)
            counts_bytes = xing and int.from_bytes(data[xing + 4 : xing + 8]) & 3 == 3
            size = int.from_bytes(data[xing + 12 : xing + 16]) if xing and counts_bytes else 0
    return size if size < _PLACEHOLDER_SIZE else 0


def _sphere_size(header: bytes) -> int:
    """Return the size of a NIST SPHERE file according to its header, or 0 if it is compressed."""
    if b"embedded-" in header:  # the samples are compressed
        return 0
    size = 1
    for name in (b"sample_count", b"channel_count", b"sample_n_bytes"):
        found = re.search(name + rb" -i (\d+)", header)
        size *= int(found[1]) if found else 0
    return len(header) + size
