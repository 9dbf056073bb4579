"""Decoding an image straight to a resized crop."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipes._codecs import jpeg
from shardpipes._codecs.images import identify, is_rotated, open_image
from shardpipes._codecs.resizers import as_image, resize


class Crop(NamedTuple):
    """A box in an image, in pixels, and how to treat it."""

    left: float
    top: float
    width: float
    height: float
    flip: bool = False
    blend_edges: bool = False
    """Let pixels outside the box contribute at its edge, as when a whole image is resized and then cut."""


def decode_crop(
    data: bytes, choose: Callable[[int, int], tuple[Crop, tuple[int, int]]], exif_rotate: bool
) -> tuple[NDArray[np.uint8], Crop]:
    """Decode and resize part of an image, and return its 3×H×W pixels and the crop that was used.

    `choose(width, height)` gets the size of the image, and returns the crop and the `(height, width)` to
    resize it to.
    """
    if frame := upright_jpeg(data, exif_rotate):
        crop, size = choose(frame.width, frame.height)
        scale = min(crop.height / size[0], crop.width / size[1])
        # libjpeg-turbo has other scales, but they are not vectorised and take longer than a full decode.
        shrink = 8 if scale >= 8 else 4 if scale >= 4 else 2 if scale >= 2 else 1
        pixels = jpeg.decode_top(data, frame, math.ceil(crop.top + crop.height + _margin(crop, size)), shrink)
        if pixels is not None:
            left, top, width, height = (edge / shrink for edge in crop[:4])
            return _resize(pixels, Crop(left, top, width, height, *crop[4:]), size), crop
    image = open_image(data, "RGB", exif_rotate)
    crop, size = choose(image.width, image.height)
    padded = image.tobytes("raw", "RGBX") + bytes(4 * image.width)
    return _resize(np.frombuffer(padded, "<u4").reshape(-1, image.width), crop, size), crop


def upright_jpeg(data: bytes, exif_rotate: bool) -> jpeg.Frame | None:
    """Return the frame of an ordinary JPEG that need not be rotated, and `None` for any other file."""
    frame = jpeg.read_frame(data)
    return None if frame is None or (exif_rotate and is_rotated(identify(data))) else frame


def resize_planes(planes: NDArray[np.uint8], crop: Crop, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Resize a crop of an image that has been decoded into three planes."""
    pixels = np.zeros((planes.shape[1] + 1, planes.shape[2], 4), np.uint8)
    for colour, plane in enumerate(planes):
        pixels[:-1, :, colour] = plane
    return _resize(pixels.view("<u4")[..., 0], crop, size)


def _margin(crop: Crop, size: tuple[int, int]) -> float:
    """Return how many pixels around the crop can contribute to the result."""
    return max(crop.height / size[0], crop.width / size[1], 1) if crop.blend_edges else 0


def _resize(pixels: NDArray[np.uint32], crop: Crop, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Resize a crop of `pixels` to `size`, and return it as three planes.

    `pixels` are RGBX words, which resize twice as fast as RGB, and split into planes by shifting. They have a
    spare row at the end, so that a window on them can start in any column.
    """
    margin, stride = _margin(crop, size), pixels.shape[1]
    x, y = max(0, math.floor(crop.left - margin)), max(0, math.floor(crop.top - margin))
    width = min(stride, math.ceil(crop.left + crop.width + margin)) - x
    height = min(len(pixels) - 1, math.ceil(crop.top + crop.height + margin)) - y
    box = None
    if (crop.width, crop.height) != (width, height):
        left, top = crop.left - x, crop.top - y
        box = left, top, _clamp_extent(left, crop.width, width), _clamp_extent(top, crop.height, height)
    words = resize(as_image(pixels.reshape(-1)[y * stride + x :], width, height, stride), box, size)
    if crop.flip:
        words = words[:, ::-1].copy()
    planes = np.empty((3, *size), np.uint8)
    planes[0] = words
    words >>= 8
    planes[1] = words
    words >>= 8
    planes[2] = words
    return planes


def _clamp_extent(start: float, extent: float, limit: int) -> float:
    """Shorten a box that rounding has left just outside its window, which the resizer would refuse."""
    return extent if start + extent <= limit else limit - start - 1e-9
