"""Encoding a PIL image, an array or a tensor as an image file, with all its frames, depth and alpha."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from shardpipes._codecs.images import frames_of, has_frames
from shardpipes._codecs.pictures import is_deep_grey
from shardpipes._errors import import_extra

_QUALITY = 95
_PIXEL_TYPES = ("bool", "uint8", "uint16", "int32", "float16", "float32", "float64")
_MOST_BANDS = 4
_FRAME_MILLISECONDS = 100
_LARGEST_ICON = 256
_PHOTOGRAPHIC = ("JPEG", "WEBP", "AVIF")
_WITH_ALPHA = ("PNG", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA", "ICO")
_ANIMATED = {"PNG": "PNG", "GIF": "GIF", "WEBP": "WEBP", "AVIF": "AVIF", "JPEG": "MPO"}
_SIXTEEN_BIT_CODECS = {"PNG": "png", "PPM": "ppm", "JPEG2000": "jpeg2000"}
_SIXTEEN_BIT_BANDS = {"PNG": (2, 3, 4), "PPM": (3,), "JPEG2000": (3, 4)}
_USE_TIFF = "Name the field tif or npy, which hold any pages, bands and depth"


def encode_image(extension: str, value: Any) -> bytes:
    """Encode an image in the format of this extension. Arrays have bands last, and tensors first."""
    kind = Image.registered_extensions()[f".{extension}"]
    if isinstance(value, Image.Image):
        return _with_all_frames(kind, value) if has_frames(value) else _with_pillow(kind, value)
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
    pixels = _as_unsigned(kind, pixels, has_bands)
    if pixels.dtype == np.uint16 and has_bands:
        return _sixteen_bit_colour(kind, pixels)
    if page_axes:
        return _animation(kind, list(map(Image.fromarray, pixels)))
    return _with_pillow(kind, Image.fromarray(pixels))


def _as_unsigned(kind: str, pixels: NDArray[Any], has_bands: bool) -> NDArray[Any]:
    """Convert floats from 0 to 1 to uint8, and signed integers to uint16."""
    if pixels.dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError(f"an image of floats must lie between 0 and 1. {_USE_TIFF}")
        levels = np.rint(scaled := pixels * np.float32(255))
        # Colours are a picture, but a single band of floats is often a measurement, such as a depth map.
        if not has_bands and kind not in _PHOTOGRAPHIC and np.abs(scaled - levels).max() > 0.1:
            raise ValueError(
                f"{kind} would round these grey floats to 8 bits. {_USE_TIFF}, or convert the values to "
                "uint8 or uint16 yourself"
            )
        return np.asarray(levels, np.uint8)
    if pixels.dtype.kind == "i":  # as Pillow gives a 16-bit PGM
        if not 0 <= pixels.min() <= pixels.max() < 2**16:
            raise ValueError(f"an image of int32 must lie between 0 and 65,535. {_USE_TIFF}")
        return pixels.astype(np.uint16)
    return pixels


def _with_pillow(kind: str, image: Image.Image, **options: Any) -> bytes:
    if kind == "ICO":
        if max(image.size) > _LARGEST_ICON:
            raise ValueError(f"ICO holds sides of up to {_LARGEST_ICON} pixels. Name the field png")
        options["sizes"] = [image.size]  # or Pillow would shrink it to the usual sizes of icons
    stream = io.BytesIO()
    quality = {} if kind == "TIFF" else {"quality": _QUALITY}  # Pillow refuses this option for TIFF
    _writable(kind, image).save(stream, kind, **options, **quality)
    return stream.getvalue()


def _writable(kind: str, image: Image.Image) -> Image.Image:
    """Return the image in a mode from which Pillow writes all its depth and alpha, or raise."""
    if is_deep_grey(image):
        if kind == "TIFF" or (kind, image.mode) in (("PPM", "F"), ("PNG", "I;16")):
            return image
        if kind not in _SIXTEEN_BIT_CODECS or image.mode == "F":
            raise ValueError(f"{kind} has no room for the depth of this image. {_USE_TIFF}")
        return Image.fromarray(_as_unsigned(kind, np.asarray(image), has_bands=False).astype(np.uint16))
    if kind == "PNG" or not image.has_transparency_data:
        return image
    # Other formats would drop the transparency of a palette, or that of a single colour.
    with_alpha = image.convert("RGBA")
    alphas = {alpha for alpha, count in enumerate(with_alpha.getchannel("A").histogram()) if count}
    if kind in _WITH_ALPHA:
        return image if image.mode in ("LA", "RGBA") else with_alpha
    if kind == "GIF" and alphas <= {0, 255}:
        return image if image.mode == "P" and isinstance(image.info.get("transparency"), int) else with_alpha
    if alphas != {255}:
        raise ValueError(f"{kind} has no room for the transparency of this image. Name the field png")
    return with_alpha.convert("RGB")


def _with_tifffile(pixels: NDArray[Any], bands: int) -> bytes:
    import tifffile

    stream, layout = io.BytesIO(), "contig" if bands > 1 else None
    if bands > 1 and pixels.dtype == bool:  # tifffile packs single bits correctly only in planes
        pixels, layout = np.moveaxis(pixels, -1, -3), "separate"
    is_colour = bands in (3, 4) and pixels.dtype != bool
    tifffile.imwrite(stream, pixels, photometric="rgb" if is_colour else "minisblack", planarconfig=layout)
    return stream.getvalue()


def _with_all_frames(kind: str, file: Image.Image) -> bytes:
    """Encode an open file that has several frames or pages."""
    if file.tell():
        raise ValueError(
            f"this image has been moved to its frame {file.tell()}. Pass image.copy() to write one frame, "
            "or call seek(0) to write them all"
        )
    try:
        frames = list(frames_of(file))
    finally:
        file.seek(0)
    if kind == "TIFF":
        rest = [_writable(kind, frame) for frame in frames[1:]]
        return _with_pillow(kind, frames[0], save_all=True, append_images=rest)
    are_alike = len({(frame.size, frame.mode) for frame in frames}) == 1
    if kind not in _ANIMATED or not are_alike or is_deep_grey(frames[0]):
        raise ValueError(f"{kind} has no room for these {len(frames)} frames. Name the field tif")
    if any(frame.has_transparency_data for frame in frames):
        return _animation(kind, [frame.convert("RGBA") for frame in frames])
    # A palette may change from frame to frame.
    return _animation(kind, [frame.convert("RGB") if frame.mode == "P" else frame for frame in frames])


def _animation(kind: str, frames: list[Image.Image]) -> bytes:
    durations = [round(frame.info.get("duration", _FRAME_MILLISECONDS)) for frame in frames]
    options: dict[str, Any] = {"duration": durations}
    if "loop" in frames[0].info:
        options["loop"] = frames[0].info["loop"]
    if kind == "GIF" and frames[0].has_transparency_data:
        options["disposal"] = 2  # clear each frame, or it would show through the next
    first, *rest = (_writable(kind, frame) for frame in frames)
    for frame in first, *rest:
        # The frames are whole pictures, so how their source file blended them no longer applies.
        frame.info = {name: frame.info[name] for name in ("icc_profile", "exif") if name in frame.info}
    data = _with_pillow(_ANIMATED[kind], first, save_all=True, append_images=rest, **options)
    if getattr(Image.open(io.BytesIO(data)), "n_frames", 1) != len(frames):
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
