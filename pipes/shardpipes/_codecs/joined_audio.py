"""Finding where sound files were joined end to end. The decoders would stop after the first of them."""

from __future__ import annotations

import re
from itertools import pairwise

from shardpipes._codecs import ogg
from shardpipes._codecs.lengths import after_id3_tags

_OGG_FIRST_PAGE = ogg.PAGE + b"\x02"
_FLAC_START = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")
# An MP3 file starts with an ID3v2 tag, with the empty frame that holds a Xing header, or with the first frame
# after the ID3v1 or APE tag that ends another file.
_MP3_START = re.compile(
    rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}"
    rb"|\xff[\xe2-\xfb](?:..\x00{9,32}(?:Xing|Info)|(?<=TAG.{127})|(?<=APETAGEX.{26}))",
    re.DOTALL,
)


def split_ogg(data: bytes) -> list[bytes]:
    """Split a chained Ogg file into its links.

    Streams that play together have their first pages side by side, and stay in one link.
    """
    starts, at = [0], 0
    while (at := data.find(_OGG_FIRST_PAGE, at + 1)) > 0:
        if not data.startswith(_OGG_FIRST_PAGE, data.rfind(ogg.PAGE, 0, at)):
            starts.append(at)
    return _split(data, starts)


def split_wav(data: bytes) -> list[bytes]:
    starts = [0]
    while True:
        at = starts[-1] + 8 + int.from_bytes(data[starts[-1] + 4 : starts[-1] + 8], "little")
        if not (data.startswith(b"RIFF", at) and data.startswith(b"WAVE", at + 8)):
            return _split(data, starts)
        starts.append(at)


def split_flac(data: bytes) -> list[bytes]:
    return _split(data, [found.start() for found in _FLAC_START.finditer(data, after_id3_tags(data))])


def split_mp3(data: bytes) -> list[bytes]:
    """Split joined MP3 files, dropping the tags ahead of each. A tag with no frames is not a file."""
    files, start = [], after_id3_tags(data)
    while start < len(data):
        following = _MP3_START.search(data, start + 1)
        end = following.start() if following else len(data)
        files.append(data[start:end])
        start = after_id3_tags(data, end)
    return [file for file in files if b"\xff" in file]


def _split(data: bytes, starts: list[int]) -> list[bytes]:
    return [data[start:end] for start, end in pairwise([*starts, len(data)])]
