"""Decoding images into webdataset's forms, such as "rgb8", with Pillow wherever it can hold them."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from shardpipes._codecs import deep_colour, losses, orientation, png_metadata, tiff
from shardpipes._codecs.arrays import LARGEST_UNPACKED, too_large

T = TypeVar("T")

EXTENSIONS = frozenset(
    "apng avif bmp dib gif ico j2k jfif jp2 jpe jpeg jpg pbm pcx pgm png pnm ppm tga tif tiff webp".split()  # noqa: SIM905
)

# A file's content decides its format, not its name. Pillow knows more formats than these, but some of the
# others start external programs.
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
"""Each form has a container, a Pillow mode (empty to keep the file's), and whether values are floats."""
FORMS |= {
    "pilnative": ("pil", "", False),
    "native": ("numpy", "", False),
    "torchnative": ("torch", "", False),
}
for _mode in ("l", "rgb", "rgba"):
    FORMS[f"pil{_mode}"] = "pil", _mode.upper(), False
    for _prefix in ("", "torch"):
        FORMS[f"{_prefix}{_mode}"] = _prefix or "numpy", _mode.upper(), True
        FORMS[f"{_prefix}{_mode}8"] = _prefix or "numpy", _mode.upper(), False


def identify(data: bytes) -> ImageFile.ImageFile:
    """Open an image, reading only its header."""
    if not data:
        raise ValueError("the image is empty (zero bytes)")
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"not an image in a known format: it starts with {data[:24]!r}") from None


def is_rotated(image: Image.Image) -> bool:
    """Whether the image's EXIF orientation asks for it to be turned or mirrored."""
    try:
        return image.getexif().get(orientation.TAG) in range(2, 9)
    except Exception:  # a bad tag is no reason to lose the pixels
        return False


def open_image(data: bytes, mode: str, exif_rotate: bool = False) -> Image.Image:
    """Decode the first page or frame in this Pillow mode, or in the file's own mode if `mode` is empty."""
    if data.startswith(tiff.MAGIC):
        return _load_in_mode(tiff.Tiff(data).first_page(keep_mode=not mode), mode, exif_rotate)
    return _open_and_read(partial(_first_frame, mode, exif_rotate), data)


def decode_image(data: bytes, form: str, exif_rotate: bool = False) -> Any:
    """Decode an image into one of the `FORMS`."""
    container, mode, floats = FORMS[form]
    if container == "pil":
        return open_image(data, mode, exif_rotate)
    if mode:
        pixels, has_bands = np.asarray(open_image(data, mode, exif_rotate)), mode != "L"
    elif data.startswith(tiff.MAGIC):
        file = tiff.Tiff(data)
        pixels, has_bands = file.pixels(), file.has_bands
    else:
        pixels, has_bands = _open_and_read(partial(_all_frames, exif_rotate), data)
    if container == "torch" and has_bands:
        pixels = np.moveaxis(pixels, -1, -3)
    pixels = pixels.astype(np.float32 if floats else pixels.dtype.newbyteorder("="), order="C")
    if floats:
        pixels /= 255
    return torch.from_numpy(pixels) if container == "torch" else pixels


def warn_of_further_frames(image: Image.Image) -> None:
    if len(_frame_numbers(image, most=2)) > 1:
        losses.warn_of_lost_pages()


def _open_and_read(read: Callable[[ImageFile.ImageFile, bytes], T], data: bytes) -> T:
    """Open an image and call `read` on it. If a PNG has too much metadata, try again without it.

    The whole of `read` is tried again because Pillow may meet the metadata at any time from opening the file
    to loading its last frame.
    """
    try:
        return read(identify(data), data)
    except ValueError as error:
        if not png_metadata.is_about_large_metadata(error):
            raise
    data, profile = png_metadata.without_large_metadata(data)
    file = identify(data)
    if profile is not None:
        file.info["icc_profile"] = profile
    return read(file, data)


def _first_frame(mode: str, exif_rotate: bool, file: ImageFile.ImageFile, data: bytes) -> Image.Image:
    if deep_colour.is_deep(file, data):
        if not mode:
            raise ValueError(
                f'Pillow would cut this {file.format} to 8 bits. The form "native" keeps it whole.'
            )
        losses.warn_of_lost_depth()
        if file.format == "JPEG2000":
            deep_colour.restore_highlights(file, data)
    warn_of_further_frames(file)
    return _load_in_mode(file, mode, exif_rotate)


def _all_frames(exif_rotate: bool, file: ImageFile.ImageFile, data: bytes) -> tuple[NDArray[Any], bool]:
    """Return the unconverted values of all frames, and whether their last axis is the bands of a pixel."""
    is_deep = deep_colour.is_deep(file, data)
    numbers = _frame_numbers(file)
    if len(numbers) > 1:
        if is_deep:
            warnings.warn(
                "An animation with more than 8 bits a value is being reduced to 8.",
                losses.LossWarning,
                stacklevel=1,
            )
        stack = _stack_frames(file, numbers, exif_rotate)
        return stack, stack.ndim == 4
    if not is_deep:
        pixels = np.asarray(_load_in_mode(file, "", exif_rotate))
        return pixels, pixels.ndim == 3
    pixels = deep_colour.read(file, data)
    if exif_rotate and is_rotated(file):
        pixels = orientation.oriented(pixels, file.getexif()[orientation.TAG], has_bands=pixels.ndim == 3)
    return pixels, pixels.ndim == 3


def _frame_numbers(image: Any, most: int | None = None) -> Sequence[int]:
    """List the frames that are pictures in their own right. With `most`, the list may be incomplete."""
    if not getattr(image, "is_animated", False):
        return [0]
    if image.format != "MPO":
        return range(most or image.n_frames)
    # Cameras add previews and gain maps, which are smaller. Editors remove them, but leave them listed.
    size, numbers = image.size, [0]
    for number in range(1, image.n_frames):
        with suppress(OSError, SyntaxError, ValueError):
            other = Image.open(io.BytesIO(image.fp.getvalue()), formats=("JPEG",))
            other.seek(number)
            if other.size == size and other.mode == image.mode:
                numbers.append(number)
    return numbers


def _stack_frames(file: ImageFile.ImageFile, numbers: Sequence[int], exif_rotate: bool) -> NDArray[Any]:
    if 4 * len(numbers) * file.width * file.height > LARGEST_UNPACKED:
        raise too_large()
    # Each frame of a GIF may have a palette of its own, so palette indices cannot be stacked.
    mode = file.mode
    if file.format == "GIF":
        mode = "RGBA" if file.has_transparency_data else "RGB"
    exif_orientation = file.getexif()[orientation.TAG] if exif_rotate and is_rotated(file) else None
    frames = []
    for number in numbers:
        file.seek(number)
        frames.append(np.asarray(file.convert(mode)))
    return orientation.oriented(np.stack(frames), exif_orientation, has_bands=frames[0].ndim == 3)


def _load_in_mode(image: Image.Image, mode: str, exif_rotate: bool) -> Image.Image:
    """Load an image and convert it to `mode`, with a warning if values are clipped or truncated."""
    image.load()
    if exif_rotate and is_rotated(image):
        image = ImageOps.exif_transpose(image)
    if mode and image.mode[0] in "IF":
        values = np.asarray(image)
        if values.max() > 255:
            losses.warn_of_image_loss(
                "An image with more than 8 bits a value is being clipped at 255", "its depth"
            )
        elif values.min() < 0 or (image.mode == "F" and (values != np.floor(values)).any()):
            losses.warn_of_image_loss(
                "An image with fractions or negative values is being cut to whole numbers from 0", "its depth"
            )
    mode = mode or image.mode
    return image if image.mode == mode and not getattr(image, "is_animated", False) else image.convert(mode)
