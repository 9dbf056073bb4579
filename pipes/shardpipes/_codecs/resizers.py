"""Antialiased bilinear resizing: by cykooz.resizer, or by Pillow where that is not installed."""

from __future__ import annotations

import threading
from importlib.util import find_spec
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Box: TypeAlias = tuple[float, float, float, float]
"""Left, top, width and height."""

HAS_CYKOOZ = find_spec("cykooz_resizer") is not None
if HAS_CYKOOZ:
    from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer

    _BILINEAR = ResizeAlg.convolution(FilterType.bilinear)
    _WHOLE = ResizeOptions(_BILINEAR)


def as_image(words: NDArray[np.uint32], width: int, height: int, stride: int) -> Image.Image:
    """Wrap RGBX words in a Pillow image without copying them.

    The resizer copies arrays, but works on Pillow images in place. The mode is CMYK because that has four
    bytes and no alpha.
    """
    return Image.frombuffer("CMYK", (width, height), words, "raw", "CMYK", 4 * stride, 1)


def resize(image: Image.Image, box: Box | None, size: tuple[int, int]) -> NDArray[np.uint32]:
    """Resize a box of the image to `size`, which is `(height, width)`, and return a word for each pixel.

    The next call on this thread may overwrite the result.
    """
    if not HAS_CYKOOZ:
        corners = box and (box[0], box[1], box[0] + box[2], box[1] + box[3])
        return np.array(image.resize(size[::-1], Image.Resampling.BILINEAR, corners)).view("<u4")[..., 0]
    words, target = _workspace.target(size)
    options = _WHOLE if box is None else ResizeOptions(_BILINEAR, crop_box=CropBox(*box))
    _workspace.resizer.resize_pil(image, target, options)
    return words


class _Workspace(threading.local):
    """Each thread's resizer, and the output buffers that it reuses."""

    def __init__(self) -> None:
        if HAS_CYKOOZ:
            self.resizer = Resizer()
        self.targets: dict[tuple[int, int], tuple[NDArray[np.uint32], Image.Image]] = {}

    def target(self, size: tuple[int, int]) -> tuple[NDArray[np.uint32], Image.Image]:
        if size not in self.targets:
            words = np.zeros(size, "<u4")
            image = as_image(words, size[1], size[0], size[1])
            image.readonly = 0
            self.targets[size] = words, image
        return self.targets[size]


_workspace = _Workspace()
