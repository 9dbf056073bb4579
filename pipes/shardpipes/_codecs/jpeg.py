"""Decoding no more of a JPEG than a crop needs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

_BASELINE_FRAME = 0xC0
_HUFFMAN_FRAMES = (_BASELINE_FRAME, 0xC1, 0xC2)  # the others are extended and progressive
_START_OF_SCAN = 0xDA
_APP1 = 0xE1
_END_OF_IMAGE = b"\xff\xd9"
_ALLOWED_IN_SCAN = bytes([0, *range(0xD0, 0xD8)])
"""What may follow the byte 0xFF within a scan: a zero, which escapes it, or a restart marker."""
_LONGEST_SIDE_ON_GPU = 8192
_FIRST_BLOCK_BYTES = 4096
"""The first block of pixels, with all its colours, is encoded in fewer bytes than this."""


class Frame(NamedTuple):
    """What the headers of a JPEG say about its picture."""

    width: int
    height: int
    height_offset: int
    """Where in the file the height is stored."""


def read_frame(data: bytes) -> Frame | None:
    """Parse the headers of an ordinary, complete 8-bit JPEG in grey or three colours.

    For any other file this returns `None`, and Pillow must decode it. The end marker is checked here because
    a decode that stops early would not notice a truncated file.
    """
    if not data.startswith(b"\xff\xd8") or not data.endswith(_END_OF_IMAGE):
        return None
    at = 2
    while at + 10 <= len(data) and data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
        if data[at + 1] in _HUFFMAN_FRAMES:
            height, width = int.from_bytes(data[at + 5 : at + 7]), int.from_bytes(data[at + 7 : at + 9])
            usual = data[at + 4] == 8 and data[at + 9] in (1, 3)
            fits = 0 < width * height <= (Image.MAX_IMAGE_PIXELS or width * height)
            return Frame(width, height, at + 5) if usual and fits else None
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None


def suits_a_gpu(data: bytes, frame: Frame) -> bool:
    """Whether the file can be left to a GPU, which takes a small part of the time of decoding it.

    It must be a baseline JPEG with one scan and a common colour layout, which is what the hardware decodes.
    It must also be one that the CPU would not reject, because the stages that follow cannot take an item
    back. libjpeg-turbo gives up only at a bad header or at a stray marker, and decodes past any other damage.
    """
    if data[frame.height_offset - 4] != _BASELINE_FRAME or max(frame[:2]) > _LONGEST_SIDE_ON_GPU:
        return False
    at = 2
    while at + 4 < len(data) and data[at] == 0xFF:
        kind, at = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if kind == _START_OF_SCAN:
            break
    end = len(data) - len(_END_OF_IMAGE)
    if at >= end or _has_stray_marker(np.frombuffer(data, np.uint8)[at : end + 1]):
        return False
    # Decoding the file as if it had a single pixel makes libjpeg-turbo check all its tables.
    start = bytearray(data[: min(at + _FIRST_BLOCK_BYTES, end)] + _END_OF_IMAGE)
    start[frame.height_offset : frame.height_offset + 4] = b"\0\1\0\1"
    try:
        _, _, colours, subsampling = simplejpeg.decode_jpeg_header(start)
        if colours not in ("YCbCr", "Gray") or subsampling not in ("444", "422", "420", "Gray"):
            return False
        simplejpeg.decode_jpeg(start)
    except (ValueError, KeyError) as error:
        return "extraneous bytes before marker 0xd" in str(error)
    return True


def without_exif(data: bytes) -> bytes:
    """Return a file that suits a GPU without its EXIF data, by which torchcodec would always turn it."""
    kept, start, at = [], 0, 2
    while at + 4 < len(data) and data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1] == _APP1:
            kept.append(data[start:at])
            start = end
        at = end
    return b"".join([*kept, data[start:]])


def _has_stray_marker(scan: NDArray[np.uint8]) -> bool:
    after_0xff = scan[1:][(scan[:-1] == 0xFF).nonzero()]
    return bool(after_0xff.tobytes().translate(None, _ALLOWED_IN_SCAN))


def decode_top(data: bytes, frame: Frame, rows: int, shrink: int) -> NDArray[np.uint32] | None:
    """Decode at least the first `rows` rows at 1/`shrink` of the size, or return `None` on failure.

    The result is RGBX words, with a spare row at the end. libjpeg-turbo is made to stop early by giving it a
    copy of the file with a smaller height.
    """
    # Chroma is interpolated from the row below, so two more rows keep the pixels the same. With fewer
    # than 8, two scales could round to one size, and simplejpeg picks the scale by the size.
    rows = min(frame.height, max(8, rows + 2 * shrink))
    patched = bytearray(data)
    patched[frame.height_offset : frame.height_offset + 2] = rows.to_bytes(2)
    height, width = -(-rows // shrink), -(-frame.width // shrink)
    pixels = np.empty((height + 1, width), "<u4")
    pixels[height - 1, -1] = 0
    try:
        simplejpeg.decode_jpeg(patched, "RGBX", min_height=height, min_width=width, buffer=pixels)
    except ValueError as error:
        # The rows that we leave are reported as surplus data, after the buffer has been filled.
        # `strict=False` would hide that, but also any fatal error that follows a warning.
        if "extraneous bytes" not in str(error):
            return None
    return pixels if pixels[height - 1, -1] else None  # a decoded pixel's fourth byte is 255
