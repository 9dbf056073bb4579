"""From an encoded image straight to a resized crop."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer
from numpy.typing import NDArray

from shardpipes._codecs import jpeg
from shardpipes._codecs.images import open_image

_BILINEAR = ResizeAlg.convolution(FilterType.bilinear)
_local = threading.local()


class Crop(NamedTuple):
    left: float
    top: float
    width: float
    height: float
    flip: bool = False
    blend_edges: bool = False
    """Let pixels outside the box contribute at its edge, as when a whole image is resized and then cut."""


def decode_crop(
    data: bytes, choose: Callable[[int, int], Crop], size: tuple[int, int]
) -> tuple[NDArray[np.uint8], Crop]:
    """The crop that `choose(width, height)` picks, as 3 × `size` (height, width), and that crop."""
    crop = None
    if frame := jpeg.read_frame(data):
        crop = choose(frame.width, frame.height)
        room = min(crop.height / size[0], crop.width / size[1])
        # libjpeg-turbo has other scales, but they are not vectorised and take longer than a full decode.
        shrink = next((factor for factor in (8, 4, 2) if factor <= room), 1)
        rows = math.ceil(crop.top + crop.height + _margin(crop, size))
        pixels = jpeg.decode_top(data, frame, rows, shrink)
        if pixels is not None:
            left, top, width, height = (edge / shrink for edge in crop[:4])
            return _resize(pixels, Crop(left, top, width, height, crop.flip, crop.blend_edges), size), crop
    image = open_image(data, "RGB")
    crop = crop or choose(image.width, image.height)
    pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)
    return _resize(pixels, crop, size), crop


def _margin(crop: Crop, size: tuple[int, int]) -> float:
    return max(crop.height / size[0], crop.width / size[1], 1) if crop.blend_edges else 0


def _resize(pixels: NDArray[np.uint8], crop: Crop, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Four bytes a pixel resize twice as fast as three, and split into planes as whole words."""
    margin = _margin(crop, size)
    x, y = max(0, math.floor(crop.left - margin)), max(0, math.floor(crop.top - margin))
    region = pixels[
        y : math.ceil(crop.top + crop.height + margin), x : math.ceil(crop.left + crop.width + margin)
    ]
    height, width = region.shape[:2]
    left, top = crop.left - x, crop.top - y
    # Rounding can leave the box a hair outside its region, which the resizer refuses.
    box = CropBox(left, top, _fit(left, crop.width, width), _fit(top, crop.height, height))
    if not hasattr(_local, "resizer"):
        _local.resizer = Resizer()
    resized = ImageData(size[1], size[0], PixelType.U8x4)
    source = ImageData(width, height, PixelType.U8x4, region.tobytes())
    _local.resizer.resize(source, resized, ResizeOptions(_BILINEAR, crop_box=box, use_alpha=False))
    words = np.frombuffer(resized.get_buffer(), "<u4").reshape(size)
    if crop.flip:
        words = words[:, ::-1].copy()
    planes = np.empty((3, *size), np.uint8)
    planes[0], planes[1], planes[2] = words, words >> 8, words >> 16
    return planes


def _fit(start: float, extent: float, limit: int) -> float:
    return extent if start + extent <= limit else limit - start - 1e-9
