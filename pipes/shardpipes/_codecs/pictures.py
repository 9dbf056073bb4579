"""Reducing an image to the picture that a viewer shows: 8 bits a value, with transparency laid on white."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def is_deep_grey(image: Image.Image) -> bool:
    """Whether the image has one of Pillow's modes of more than 8 bits, which `convert` would clip."""
    return image.mode[0] in "IF"


def eight_bits(values: NDArray[Any], bits: int | None = None) -> NDArray[np.uint8]:
    """Scale values to 8 bits by the range of their type, of which they may use only so many `bits`.

    The values at hand never set the scale, because equal values must stay equal from image to image.
    """
    kind, bits = values.dtype.kind, bits or 8 * values.itemsize
    if kind == "b":
        return values.astype(np.uint8) * np.uint8(255)
    if kind in "iu" and 8 <= bits <= 16:
        unsigned = values if kind == "u" else values.astype(np.int32) + (1 << bits - 1)
        return np.asarray(unsigned >> bits - 8, np.uint8)
    # No image uses the whole range of a wider type, so these go by convention.
    white = 1 if kind == "f" else 255
    if kind not in "iuf" or bits < 8 or not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its {values.dtype.name} values are no brightness from 0 to {white}, so they make no 8-bit "
            'picture. The form "native" keeps them whole, as in decode("native").'
        )
    return np.asarray(np.rint(values * 255.0) if kind == "f" else values, np.uint8)


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Return an 8-bit image as "L", "RGB" or "RGBA". The first two have its transparency laid on white."""
    if mode != "RGBA" and image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
        image.info = layer.info
    return image if image.mode == mode else image.convert(mode)
