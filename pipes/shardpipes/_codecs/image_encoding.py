"""Encoding a PIL image, an array or a tensor as an image file."""

from __future__ import annotations

import io
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from shardpipes._codecs.losses import LossWarning
from shardpipes._errors import import_extra

_QUALITY = 95
_PIXEL_TYPES = ("bool", "uint8", "uint16", "int32", "float16", "float32", "float64")
_MOST_BANDS = 4
_ANIMATED = {"PNG": "PNG", "GIF": "GIF", "WEBP": "WEBP", "AVIF": "AVIF", "JPEG": "MPO"}
_SIXTEEN_BIT_CODECS = {"PNG": "png", "PPM": "ppm", "JPEG2000": "jpeg2000"}
_SIXTEEN_BIT_BANDS = {"PNG": (2, 3, 4), "PPM": (3,), "JPEG2000": (3, 4)}
_USE_TIFF = "Name the field tif or npy, which hold any pages, bands and depth"


def encode_image(extension: str, value: Any) -> bytes:
    """Encode an image in the format of this extension. Arrays have bands last, and tensors first."""
    kind = Image.registered_extensions()[f".{extension}"]
    if isinstance(value, Image.Image):
        return _with_pillow(kind, value)
    is_tensor = isinstance(value, torch.Tensor)
    pixels = value.numpy(force=True) if is_tensor else np.asarray(value)
    is_pixel_type = pixels.dtype.kind in "biufc" if kind == "TIFF" else pixels.dtype.name in _PIXEL_TYPES
    if pixels.ndim < 2 or not pixels.size or not is_pixel_type:
        raise TypeError(
            "expected encoded bytes, a PIL image, an H×W×C array or a C×H×W tensor of uint8, uint16 or "
            f"floats, not a {type(value).__name__} of {pixels.dtype} with shape {pixels.shape}"
        )
    # An array's last axis is taken for bands if it is short, or shorter than both of the axes before it.
    # Otherwise it is a row of a grey page.
    has_bands = pixels.ndim > 2 and (
        is_tensor or pixels.shape[-1] <= _MOST_BANDS or pixels.shape[-1] < min(pixels.shape[-3:-1])
    )
    if has_bands and is_tensor:
        pixels = np.moveaxis(pixels, -3, -1)
    if has_bands and pixels.shape[-1] == 1:
        pixels, has_bands = pixels[..., 0], False
    bands = pixels.shape[-1] if has_bands else 1
    page_axes = pixels.ndim - 2 - has_bands
    if kind == "TIFF":
        grey_types = ("bool", "uint16", "float32") if bands == 1 else ()
        suits_pillow = not page_axes and bands <= _MOST_BANDS and pixels.dtype.name in ("uint8", *grey_types)
        return _with_pillow(kind, Image.fromarray(pixels)) if suits_pillow else _with_tifffile(pixels, bands)
    # Grey pages cannot be told from a C×H×W array that was passed by mistake.
    if bands > _MOST_BANDS or page_axes > has_bands or (page_axes and kind not in _ANIMATED):
        raise TypeError(
            f"{kind} takes an H×W×C array or a C×H×W tensor with up to 4 bands, not the shape "
            f"{tuple(np.shape(value))}. {_USE_TIFF}"
        )
    pixels = _as_unsigned(pixels)
    if pixels.dtype == np.uint16 and has_bands:
        return _sixteen_bit_colour(kind, pixels)
    return _animation(kind, pixels) if page_axes else _with_pillow(kind, Image.fromarray(pixels))


def _as_unsigned(pixels: NDArray[Any]) -> NDArray[Any]:
    """Convert floats from 0 to 1 to uint8, and signed integers to uint16."""
    if pixels.dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError("an image of floats must lie between 0 and 1")
        return np.asarray(np.rint(pixels * 255), np.uint8)
    if pixels.dtype.kind == "i":  # as Pillow gives a 16-bit PGM
        if not 0 <= pixels.min() <= pixels.max() < 2**16:
            raise ValueError(f"an image of int32 must lie between 0 and 65,535. {_USE_TIFF}")
        return pixels.astype(np.uint16)
    return pixels


def _with_pillow(kind: str, image: Image.Image, **options: Any) -> bytes:
    if lost := _what_pillow_drops(kind, image):
        warnings.warn(f"An image is being written as {kind} without {lost}.", LossWarning, stacklevel=1)
    stream = io.BytesIO()
    quality = {} if kind == "TIFF" else {"quality": _QUALITY}  # Pillow refuses this option for TIFF
    image.save(stream, kind, **options, **quality)
    return stream.getvalue()


def _what_pillow_drops(kind: str, image: Image.Image) -> str | None:
    """Name what saving the image in this format would lose, for a warning, or return `None`."""
    if getattr(image, "is_animated", False) and image.format != "MPO" and image.tell() == 0:
        return "its further pages or frames. To keep them, pass the file's bytes"
    if image.mode[0] in "IF" and kind != "TIFF":
        values = np.asarray(image)
        limit = 2**16 - 1 if kind in _SIXTEEN_BIT_CODECS else 255
        is_kept = image.mode == "F" and kind == "PPM"
        if not is_kept and (image.mode == "F" or values.min() < 0 or values.max() > limit):
            return f"its full depth. {_USE_TIFF}"
    if image.mode == "RGBA" and kind in ("PPM", "BMP", "DIB") and np.asarray(image)[..., 3].min() < 255:
        return "its alpha band. To keep it, name the field png"
    return None


def _with_tifffile(pixels: NDArray[Any], bands: int) -> bytes:
    import tifffile

    stream, layout = io.BytesIO(), "contig" if bands > 1 else None
    if bands > 1 and pixels.dtype == bool:  # tifffile packs single bits correctly only in planes
        pixels, layout = np.moveaxis(pixels, -1, -3), "separate"
    is_colour = bands in (3, 4) and pixels.dtype != bool
    tifffile.imwrite(stream, pixels, photometric="rgb" if is_colour else "minisblack", planarconfig=layout)
    return stream.getvalue()


def _animation(kind: str, pixels: NDArray[Any]) -> bytes:
    first, *rest = map(Image.fromarray, pixels)
    data = _with_pillow(_ANIMATED[kind], first, save_all=True, append_images=rest, duration=100)
    if getattr(Image.open(io.BytesIO(data)), "n_frames", 1) != len(pixels):
        raise ValueError(f"{kind} would merge the frames that are equal. {_USE_TIFF}")
    return data


def _sixteen_bit_colour(kind: str, pixels: NDArray[Any]) -> bytes:
    """Encode 16-bit colour with FFmpeg, because Pillow has no mode for it."""
    if pixels.ndim > 3 or pixels.shape[2] not in _SIXTEEN_BIT_BANDS.get(kind, ()):
        raise TypeError(f"{kind} cannot be written with 16 bits and the shape {pixels.shape}. {_USE_TIFF}")
    av = import_extra("av", "video")
    height, width, bands = pixels.shape
    order, suffix = ("<u2", "le") if kind == "JPEG2000" else (">u2", "be")
    codec = av.CodecContext.create(_SIXTEEN_BIT_CODECS[kind], "w")
    codec.width, codec.height, codec.thread_count = width, height, 1
    codec.pix_fmt = {2: "ya16", 3: "rgb48", 4: "rgba64"}[bands] + suffix
    codec.options = {"pred": "dwt53"} if kind == "JPEG2000" else {}  # the wavelet that loses nothing
    frame = av.VideoFrame(width, height, codec.pix_fmt)
    rows = np.frombuffer(frame.planes[0], order).reshape(height, -1)
    rows[:, : width * bands] = pixels.reshape(height, -1)
    return b"".join(map(bytes, [*codec.encode(frame), *codec.encode(None)]))
