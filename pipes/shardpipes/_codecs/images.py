"""Images through Pillow, in webdataset's forms."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

EXTENSIONS = frozenset(
    "apng avif bmp dib gif ico j2k jfif jp2 jpe jpeg jpg pbm pcx pgm png pnm ppm tga tif tiff webp".split()  # noqa: SIM905
)

# The content decides the format, not the name. Pillow knows more, but some of those start other programs.
_FORMATS = (
    "JPEG",
    "PNG",
    "BMP",
    "GIF",
    "PPM",
    "WEBP",
    "TIFF",
    "JPEG2000",
    "AVIF",
    "DIB",
    "ICO",
    "PCX",
    "TGA",
)

FORMS: dict[str, tuple[str, str, bool]] = {"pil": ("pil", "RGB", False), "torch": ("torch", "RGB", True)}
"""For each name: the container, Pillow's mode, and whether values are floats from 0 to 1."""
for _mode in ("l", "rgb", "rgba"):
    FORMS[f"pil{_mode}"] = "pil", _mode.upper(), False
    for _prefix in ("", "torch"):
        FORMS[f"{_prefix}{_mode}"] = _prefix or "numpy", _mode.upper(), True
        FORMS[f"{_prefix}{_mode}8"] = _prefix or "numpy", _mode.upper(), False


def open_image(data: bytes, mode: str) -> Image.Image:
    if not data:
        raise ValueError("the image is empty (zero bytes)")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"not an image in a known format: it starts with {data[:24]!r}") from None
    image.load()
    return image if image.mode == mode and not getattr(image, "is_animated", False) else image.convert(mode)


def decode_image(data: bytes, form: str) -> Any:
    container, mode, floats = FORMS[form]
    image = open_image(data, mode)
    if container == "pil":
        return image
    pixels = np.asarray(image)
    if container == "torch" and pixels.ndim == 3:
        pixels = pixels.transpose(2, 0, 1)
    pixels = pixels.astype(np.float32 if floats else np.uint8, order="C")
    if floats:
        pixels /= 255
    return torch.from_numpy(pixels) if container == "torch" else pixels
