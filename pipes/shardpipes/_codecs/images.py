"""Images through Pillow, in webdataset's forms."""

from __future__ import annotations

import io
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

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

_ORIENTATION = 0x0112

FORMS: dict[str, tuple[str, str, bool]] = {"pil": ("pil", "RGB", False), "torch": ("torch", "RGB", True)}
FORMS |= {
    "pilnative": ("pil", "", False),
    "native": ("numpy", "", False),
    "torchnative": ("torch", "", False),
}
"""For each name: the container, Pillow's mode (none keeps the file's), and whether values are floats."""
for _mode in ("l", "rgb", "rgba"):
    FORMS[f"pil{_mode}"] = "pil", _mode.upper(), False
    for _prefix in ("", "torch"):
        FORMS[f"{_prefix}{_mode}"] = _prefix or "numpy", _mode.upper(), True
        FORMS[f"{_prefix}{_mode}8"] = _prefix or "numpy", _mode.upper(), False


def identify(data: bytes) -> ImageFile.ImageFile:
    """Reads the header alone."""
    if not data:
        raise ValueError("the image is empty (zero bytes)")
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"not an image in a known format: it starts with {data[:24]!r}") from None


def is_rotated(image: Image.Image) -> bool:
    try:
        return image.getexif().get(_ORIENTATION) in range(2, 9)
    except Exception:  # a bad tag is no reason to lose the pixels
        return False


def open_image(data: bytes, mode: str, exif_rotate: bool = False) -> Image.Image:
    return _loaded(identify(data), mode, exif_rotate)


def decode_image(data: bytes, form: str, exif_rotate: bool = False) -> Any:
    container, mode, floats = FORMS[form]
    file = identify(data)
    deep = not mode and file.format == "PNG" and file.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B")
    if deep and (container == "pil" or file.tile[0].args == "LA;16B"):
        raise ValueError('Pillow would cut this 16-bit PNG to 8 bits. "native" keeps RGB and RGBA whole.')
    image = _loaded(file, mode, exif_rotate)
    if container == "pil":
        return image
    pixels = _with_low_bytes(image, data, exif_rotate) if deep else np.asarray(image)
    if container == "torch" and pixels.ndim == 3:
        pixels = pixels.transpose(2, 0, 1)
    pixels = pixels.astype(np.float32 if floats else pixels.dtype.newbyteorder("="), order="C")
    if floats:
        pixels /= 255
    return torch.from_numpy(pixels) if container == "torch" else pixels


def _loaded(image: Image.Image, mode: str, exif_rotate: bool) -> Image.Image:
    image.load()
    if exif_rotate and is_rotated(image):
        image = ImageOps.exif_transpose(image)
    if mode and image.mode[0] in "IF" and np.asarray(image).max() > 255:
        warnings.warn(
            "An image with more than 8 bits a value is being clipped at 255. To keep its depth, name the "
            "field, "
            'as in decode(fields={"png": "native"}).',
            stacklevel=1,
        )
    mode = mode or image.mode
    return image if image.mode == mode and not getattr(image, "is_animated", False) else image.convert(mode)


def _with_low_bytes(high: Image.Image, data: bytes, exif_rotate: bool) -> NDArray[np.uint16]:
    """Pillow keeps the high byte of 16-bit colour. Told that the order is reversed, it keeps the low."""
    low = identify(data)
    low.tile = [tile._replace(args=f"{high.mode};16L") for tile in low.tile]
    pixels = np.array(high, np.uint16)
    pixels <<= 8
    pixels |= np.asarray(_loaded(low, "", exif_rotate))
    return pixels
