"""Reading PNG files with more metadata than Pillow allows. Its limits are global, so we do not raise them."""

from __future__ import annotations

import io
import zlib

from PIL import PngImagePlugin

_SIGNATURE_SIZE = 8
_CHECKSUM_SIZE = 4
_METADATA = (b"iCCP", b"iTXt", b"tEXt", b"zTXt")
_LARGEST_PROFILE = 64 << 20


def is_about_large_metadata(error: ValueError) -> bool:
    return "MAX_TEXT_" in str(error)


def without_large_metadata(data: bytes) -> tuple[bytes, bytes | None]:
    """Return the file without the chunks that Pillow refuses, and its colour profile if that was one."""
    file = io.BytesIO(data)
    chunks = PngImagePlugin.PngStream(file)
    kept, profile, start = [data[:_SIGNATURE_SIZE]], None, _SIGNATURE_SIZE
    while start + 8 <= len(data):
        file.seek(start)
        kind, body, length = chunks.read()
        end = body + length + _CHECKSUM_SIZE
        try:
            if kind in _METADATA:
                chunks.call(kind, body, length)
            kept.append(data[start:end])
        except ValueError as error:
            if not is_about_large_metadata(error):
                raise
            if kind == b"iCCP":
                profile = _profile(data[body : body + length])
        if kind == b"IEND":
            break
        start = end
    return b"".join(kept), profile


def _profile(chunk: bytes) -> bytes | None:
    """Decompress the colour profile in an iCCP chunk, or return `None` if it is too large or cut short.

    The chunk holds a name that ends in a zero, a byte for the method, and the compressed profile.
    """
    inflater = zlib.decompressobj()
    profile = inflater.decompress(chunk.partition(b"\0")[2][1:], _LARGEST_PROFILE)
    return profile if inflater.eof else None
