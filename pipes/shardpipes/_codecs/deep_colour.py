"""Decoding colour images with more than 8 bits a value, for which Pillow has no mode. TIFF is in `tiff`."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from shardpipes._errors import import_extra

_JPEG2000_SIZE_SEGMENT = b"\xff\x4f\xff\x51"
_AV1_HIGH_BIT_DEPTH = 0x40
_FFMPEG_FORMATS = {"L": "gray16le", "LA": "ya16le", "RGB": "rgb48le", "RGBA": "rgba64le"}


def is_deep(image: ImageFile.ImageFile, data: bytes) -> bool:
    """Whether Pillow, which has not loaded the image yet, will give fewer bits than the file has."""
    match image.format:
        case "PNG":
            return bool(image.tile) and image.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B")
        case "PPM":
            return image.mode == "RGB" and _largest_value(image) > 255
        case "JPEG2000":  # Pillow does not tell the depth of these two formats
            at = data.find(_JPEG2000_SIZE_SEGMENT)
            return image.mode != "I;16" and at >= 0 and int.from_bytes(data[at + 42 : at + 43]) & 0x7F > 7
        case "AVIF":
            at = data.find(b"av1C")
            return at >= 0 and bool(int.from_bytes(data[at + 6 : at + 7]) & _AV1_HIGH_BIT_DEPTH)
    return False


def read(image: ImageFile.ImageFile, data: bytes) -> NDArray[np.uint16]:
    """Decode a deep image's first frame, scaling values of 10 or 12 bits to 16 as Pillow does for grey."""
    if image.format == "PPM":
        return _read_ppm(image, data)
    if image.format != "PNG":
        return _read_with_ffmpeg(image, data)
    first, second = (Image.open(io.BytesIO(data), formats=("PNG",)) for _ in range(2))
    if image.tile[0].args == "LA;16B":  # its four bytes a pixel come through unchanged as RGBA
        return unpacked_as(first, "RGBA").view(">u2").astype(np.uint16)
    return from_both_bytes(first, second, "big")


def from_both_bytes(
    first: ImageFile.ImageFile, second: ImageFile.ImageFile, order: str
) -> NDArray[np.uint16]:
    """Read 16-bit colour by having Pillow load the image twice, once for each byte of a value.

    Pillow keeps only the high byte. Told that the byte order is reversed, it keeps the low byte instead.
    `first` and `second` are the same image, opened twice and not loaded yet.
    """
    right, wrong = ("B", "L") if order == "big" else ("L", "B")
    pixels = unpacked_as(first, f"{first.mode};16{right}").astype(np.uint16)
    pixels <<= 8
    pixels |= unpacked_as(second, f"{second.mode};16{wrong}")
    return pixels


def unpacked_as(image: ImageFile.ImageFile, raw_mode: str) -> NDArray[Any]:
    """Load an image as if its bytes were laid out in this one of Pillow's raw modes."""
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(image)


def restore_highlights(image: ImageFile.ImageFile, data: bytes) -> None:
    """Repair the brightest values of a deep JPEG 2000 image, which Pillow rounds to 256 and stores as 0."""
    pixels = np.array(image)
    if pixels.all() or image.mode not in _FFMPEG_FORMATS:
        return
    pixels[(pixels == 0) & (_read_with_ffmpeg(image, data) >= 0xFF00)] = 255
    image.frombytes(pixels.tobytes())


def _largest_value(ppm: ImageFile.ImageFile) -> int:
    arguments = ppm.tile[0].args
    return int(arguments[1]) if isinstance(arguments, tuple) else 255


def _read_ppm(image: ImageFile.ImageFile, data: bytes) -> NDArray[np.uint16]:
    """Read a deep PPM as a grey image three times as wide, because Pillow keeps the depth of grey."""
    magic = b"P2" if data.startswith(b"P3") else b"P5"
    header = b"%s %d %d %d\n" % (magic, 3 * image.width, image.height, _largest_value(image))
    grey = Image.open(io.BytesIO(header + data[image.tile[0].offset :]), formats=("PPM",))
    return np.asarray(grey).astype(np.uint16).reshape(image.height, image.width, 3)


def _read_with_ffmpeg(image: ImageFile.ImageFile, data: bytes) -> NDArray[np.uint16]:
    av = import_extra("av", "video")
    image.load()  # Pillow notices a truncated file, which FFmpeg's JPEG 2000 decoder does not
    is_avif = image.format == "AVIF"
    with av.open(io.BytesIO(data), format="mov" if is_avif else "j2k_pipe") as container:
        streams = container.streams.video
        # An AVIF file keeps alpha as a second picture, and a large image as a grid of pictures.
        modes = ["RGB", "L"] if is_avif and image.mode == "RGBA" else [image.mode]
        size = streams[0].codec_context.width, streams[0].codec_context.height
        if image.mode not in _FFMPEG_FORMATS or len(streams) < len(modes) or size != image.size:
            raise ValueError(
                f"this {image.format} image has more than 8 bits a value, in a layout that only Pillow "
                'reads. The form "rgb8" gives it with 8 bits.'
            )
        frames: dict[int, Any] = {}
        for stream in streams:
            stream.codec_context.thread_count = 1
        for packet in container.demux(streams[: len(modes)]):
            for frame in packet.decode():
                frames.setdefault(packet.stream.index, frame)
        planes = [_as_16_bits(av, frames[streams[n].index], mode) for n, mode in enumerate(modes)]
    pixels = np.dstack(planes)
    return pixels[..., 0] if image.mode == "L" else pixels


def _as_16_bits(av: Any, frame: Any, mode: str) -> NDArray[np.uint16]:
    # PyAV's shared scaler has threads, for which a forked worker would wait for ever.
    scaler = av.video.reformatter.VideoReformatter()
    [plane] = scaler.reformat(frame, format=_FFMPEG_FORMATS[mode], threads=1).planes
    rows = np.frombuffer(plane, "<u2").reshape(frame.height, -1)
    return rows[:, : frame.width * len(mode)].reshape(frame.height, frame.width, -1).astype(np.uint16)
