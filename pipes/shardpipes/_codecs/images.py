"""Decoding images into webdataset's forms, such as "rgb8", with Pillow wherever it can hold them."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from shardpipes._codecs import deep_colour, orientation, pictures, png_metadata, tiff
from shardpipes._codecs.arrays import LARGEST_UNPACKED, too_large

T = TypeVar("T")

EXTENSIONS = frozenset(
    "apng avif bmp dib gif ico j2k jfif jp2 jpe jpeg jpg pbm pcx pgm png pnm ppm tga tif tiff webp".split()  # noqa: SIM905
)
_PNG_BIT_DEPTH = 24
"""The offset of that byte in a PNG file."""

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


def size_of(data: bytes) -> tuple[int, int]:
    """Return an image's width and height, from its header alone."""
    if data.startswith(tiff.MAGIC):  # Pillow cannot open every TIFF
        page = tiff.Tiff(data).pages[0]
        return page.imagewidth, page.imagelength
    return identify(data).size


def is_rotated(image: Image.Image) -> bool:
    """Whether the image's EXIF orientation asks for it to be turned or mirrored."""
    try:
        return image.getexif().get(orientation.TAG) in range(2, 9)
    except Exception:  # a bad tag is no reason to lose the pixels
        return False


def open_image(data: bytes, mode: str, exif_rotate: bool = False) -> Image.Image:
    """Decode an image, or an animation's first frame, in this Pillow mode or else in the file's own."""
    if data.startswith(tiff.MAGIC):
        return _load_in_mode(tiff.Tiff(data).only_page(keep_mode=not mode), mode, exif_rotate)
    return _open_and_read(partial(_first_frame, mode, exif_rotate), data)


def decode_image(data: bytes, form: str = "pil", exif_rotate: bool = False) -> Any:
    """Decode the bytes of an image file into one of the forms that the `decode` stage takes."""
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


def has_frames(image: Image.Image) -> bool:
    """Whether an open file has more than one frame or page."""
    return len(_frame_numbers(image, most=2)) > 1


def frames_of(file: Image.Image) -> Iterator[Image.Image]:
    """Yield a copy of each frame or page of an open file. This moves the file to its last frame."""
    # Each frame of a GIF may have a palette of its own, so its palette numbers mean nothing.
    mode = ("RGBA" if file.has_transparency_data else "RGB") if file.format == "GIF" else None
    for number in _frame_numbers(file):
        file.seek(number)
        yield file.convert(mode or file.mode)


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
    is_deep = deep_colour.is_deep(file, data)
    if is_deep and not mode:
        raise ValueError(f'Pillow would cut this {file.format} to 8 bits. The form "native" keeps it whole.')
    if is_deep and file.format == "JPEG2000":
        deep_colour.restore_highlights(file, data)
    has_colour_key = file.format == "PNG" and file.mode not in ("1", "P") and "transparency" in file.info
    if mode and has_colour_key:
        return _load_in_mode(_with_colour_key_as_alpha(file, data, is_deep), mode, exif_rotate)
    return _load_in_mode(file, mode, exif_rotate)


def _with_colour_key_as_alpha(file: ImageFile.ImageFile, data: bytes, is_deep: bool) -> Image.Image:
    """Make an alpha band of the colour that a PNG names as transparent, which Pillow finds only at 8 bits."""
    values = np.atleast_3d(deep_colour.read(file, data) if is_deep else np.asarray(file))
    key, bits = np.array(file.info["transparency"]), data[_PNG_BIT_DEPTH]
    if bits < 8 and key < 2**bits:  # Pillow scales the values up, but the key only from version 13.1 on
        key *= 255 // (2**bits - 1)
    alpha = (values != key).any(2)
    image = Image.fromarray(np.dstack([pictures.eight_bits(values), pictures.eight_bits(alpha)]))
    image.info = {name: value for name, value in file.info.items() if name != "transparency"}
    return image


def _all_frames(exif_rotate: bool, file: ImageFile.ImageFile, data: bytes) -> tuple[NDArray[Any], bool]:
    """Return the unconverted values of all frames, and whether their last axis is the bands of a pixel."""
    is_deep = deep_colour.is_deep(file, data)
    if has_frames(file):
        if is_deep:
            raise ValueError(
                "an animation in colour of more than 8 bits cannot be decoded whole. The form "
                '"rgb8" gives its first frame, and decode(fields=...) takes a function of your own.'
            )
        stack = _stack_frames(file, exif_rotate)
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
            other = Image.open(image._fp, formats=("JPEG",))  # `fp` is gone once the image is loaded
            other.seek(number)
            if other.size == size and other.mode == image.mode:
                numbers.append(number)
    return numbers


def _stack_frames(file: ImageFile.ImageFile, exif_rotate: bool) -> NDArray[Any]:
    if 4 * len(_frame_numbers(file)) * file.width * file.height > LARGEST_UNPACKED:
        raise too_large()
    exif_orientation = file.getexif()[orientation.TAG] if exif_rotate and is_rotated(file) else None
    stack = np.stack([np.asarray(frame) for frame in frames_of(file)])
    return orientation.oriented(stack, exif_orientation, has_bands=stack.ndim == 4)


def _load_in_mode(image: Image.Image, mode: str, exif_rotate: bool) -> Image.Image:
    """Load an image, and unless `mode` is empty reduce it to a picture in that mode."""
    image.load()
    is_ppm = image.format == "PPM"
    if getattr(image, "is_animated", False):
        image = image.copy()  # which is this frame alone
    if exif_rotate and is_rotated(image):
        image = ImageOps.exif_transpose(image)
    if not mode:
        return image
    if pictures.is_deep_grey(image):
        values = np.asarray(image)
        if is_ppm and image.mode == "I":  # Pillow scales a deep PGM to 16 bits, but holds it in 32
            values = values.astype(np.uint16)
        info, image = image.info, Image.fromarray(pictures.eight_bits(values))
        image.info = info
    return pictures.in_mode(image, mode)
