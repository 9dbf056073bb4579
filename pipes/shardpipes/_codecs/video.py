"""Decoding video with PyAV. Only the frames that are asked for, and those they depend on, are decoded."""

from __future__ import annotations

import io
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from shardpipes._codecs.arrays import LARGEST_UNPACKED, too_large
from shardpipes._codecs.lengths import check_whole
from shardpipes._codecs.pictures import in_mode
from shardpipes._errors import import_extra

FIELDS = "mp4;webm;mkv;mov;avi"

# Without these limits FFmpeg would also read playlists, which name other files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,ogg,flv", "protocol_whitelist": "none"}


def decode_video(
    data: bytes, choose: Callable[[int], Sequence[int]] = range, size: int | None = None
) -> torch.Tensor:
    """Decode the frames that `choose(number of frames)` names, as a uint8 tensor of T×3×H×W.

    With `size`, each frame is scaled so that its shorter side has that length, and cut to its central square.
    """
    av = import_extra("av", "video")
    check_whole(data)
    try:
        with av.open(io.BytesIO(data), options=_OPTIONS) as container:
            if not container.streams.video:
                raise ValueError("the file has no video stream")
            stream = container.streams.video[0]
            if (codec := stream.codec_context) is None:
                raise ValueError("FFmpeg has no decoder for its codec")
            codec.thread_count = 1
            packets = [packet for packet in container.demux(stream) if packet.size]
            # `stream.frames` is not used, because it counts the frames that an edit list hides.
            if "mp4" in container.format.name and len(packets) < (listed := len(stream.index_entries)):
                raise ValueError(f"it is cut short: it has {len(packets)} of {listed} frames")
            times = sorted(packet.pts or 0 for packet in packets if not packet.is_discard)
            if not times:
                raise ValueError("the video has no frames")
            numbers = choose(len(times))
            aspect = _pixel_aspect(stream)
            if 3 * len(numbers) * (size or codec.width * aspect) * (size or codec.height) > LARGEST_UNPACKED:
                raise too_large()
            timed = container.format.name != "avi" and len(set(times)) == len(times)
            wanted = sorted(set(numbers))
            frames = _by_time(codec, packets, times, wanted) if timed else _in_order(codec, packets, wanted)
            # PyAV's shared scaler has threads, for which a forked worker would wait for ever.
            scaler = av.video.reformatter.VideoReformatter()
            pixels = {number: _pixels(scaler, frame, aspect, size) for number, frame in frames}
    except av.FFmpegError as error:
        raise ValueError(
            f"not a video that can be read ({error.strerror}): it starts with {data[:24]!r}"
        ) from None
    if missing := set(numbers) - pixels.keys():
        raise ValueError(f"frame {min(missing)} cannot be decoded")
    return torch.from_numpy(
        np.stack([pixels[number].transpose(2, 0, 1) for number in numbers]).copy(order="C")
    )


def _by_time(
    codec: Any, packets: list[Any], times: list[int], wanted: list[int]
) -> Iterator[tuple[int, Any]]:
    """Yield `(number, frame)` for each wanted frame, decoding from the keyframe before it."""
    keyframes = [(packet.pts, at) for at, packet in enumerate(packets) if packet.is_keyframe or not at]

    def start(number: int) -> int:
        return keyframes[max(bisect_right(keyframes, (times[number], len(packets))) - 1, 0)][1]

    for first, numbers in groupby(wanted, start):
        missing = {times[number]: number for number in numbers}
        codec.flush_buffers()
        for frame in _decoded(codec, packets[first:]):
            if frame.pts in missing:
                yield missing.pop(frame.pts), frame
            if not missing:
                break


def _in_order(codec: Any, packets: list[Any], wanted: list[int]) -> Iterator[tuple[int, Any]]:
    """Yield the wanted frames by decoding from the start, for a file without reliable timestamps."""
    frames = zip(range(wanted[-1] + 1), _decoded(codec, packets), strict=False)
    return ((number, frame) for number, frame in frames if number in wanted)


def _decoded(codec: Any, packets: list[Any]) -> Iterator[Any]:
    for packet in (*packets, None):
        yield from codec.decode(packet)


def _pixel_aspect(stream: Any) -> float:
    """Return a pixel's width over its height. Ratios such as 1280:1281 come from rounding and give 1."""
    aspect = float(stream.sample_aspect_ratio or 1)
    return 1 if abs(aspect - 1) < 0.01 else aspect


def _pixels(scaler: Any, frame: Any, aspect: float, size: int | None) -> NDArray[np.uint8]:
    """Return a frame's RGB pixels as a player shows them, scaled and cropped if there is a `size`."""
    scale = 1 if size is None else size / min(frame.width * aspect, frame.height)
    width, height = max(round(frame.width * aspect * scale), 1), round(frame.height * scale)
    if 3 * width * height > LARGEST_UNPACKED:
        raise too_large()
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    pixels = scaler.reformat(frame, width, height, "rgba" if has_alpha else "rgb24", threads=1).to_ndarray()
    pixels = _upright(np.asarray(in_mode(Image.fromarray(pixels), "RGB")) if has_alpha else pixels, frame)
    if size is None:
        return pixels
    top, left = ((side - size) // 2 for side in pixels.shape[:2])
    return pixels[top : top + size, left : left + size]


def _display_matrix(frame: Any) -> tuple[float, float, float, float]:
    """Return the (a, b, c, d) with which the stored point (x, y) is shown at (ax + cy, bx + dy)."""
    try:
        # `frame.side_data` would tie the frame into a cycle that only the garbage collector frees.
        matrix = import_extra("av.sidedata.sidedata", "video").SideDataContainer(frame).get("DISPLAYMATRIX")
    except ValueError:  # PyAV lists no side data if one kind, such as EXIF, is new to it
        angle = math.radians(frame.rotation)
        cosine, sine = round(math.cos(angle), 6), round(math.sin(angle), 6)
        return cosine, -sine, sine, cosine
    if matrix is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return a, b, c, d


def _upright(pixels: NDArray[np.uint8], frame: Any) -> NDArray[np.uint8]:
    """Turn and mirror a frame's pixels as its display matrix says."""
    a, b, c, d = _display_matrix(frame)
    angle = math.degrees(math.atan2(b, a))
    if abs(math.remainder(angle, 90)) > 1:
        raise ValueError(
            f"it is to be shown turned by {angle:.0f} degrees, and only quarter turns are applied. Encode it "
            "again with FFmpeg, which turns its frames."
        )
    if abs(b) > abs(a):
        pixels, a, d = pixels.transpose(1, 0, 2), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
