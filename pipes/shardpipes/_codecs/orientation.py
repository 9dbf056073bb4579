"""Applying the orientation tag of EXIF and TIFF to pixels that Pillow cannot hold."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

TAG = 0x0112


def oriented(pixels: NDArray[Any], orientation: Any, *, has_bands: bool) -> NDArray[Any]:
    """Turn and mirror the pixels as `ImageOps.exif_transpose` would."""
    rows, columns = (-3, -2) if has_bands else (-2, -1)
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(rows, columns)
    if orientation in (2, 3, 6, 7):
        pixels = np.flip(pixels, columns)
    return np.flip(pixels, rows) if orientation in (3, 4, 7, 8) else pixels
