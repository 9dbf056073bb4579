"""Stages that go from an encoded image to a resized crop, without decoding more than they need."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from shardpipes._codecs import jpeg
from shardpipes._codecs.crops import Crop, decode_crop, upright_jpeg
from shardpipes._codecs.normalization import IMAGENET, Normalization
from shardpipes._errors import GraphError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.skip_policy import OnError
from shardpipes._model.encoded_images import Entry, ImageSpec, encoded_images
from shardpipes._model.keyed_random import mix
from shardpipes._model.stream_info import DeviceStage
from shardpipes._transforms.decode import add_field_decoder

_IMAGE_FIELDS = "jpg;jpeg;png;webp"
_ATTEMPTS = 10

Shape: TypeAlias = tuple[int, int]
"""A height and a width, in that order."""
Size: TypeAlias = int | Shape | Sequence[Shape]
Normalize: TypeAlias = bool | tuple[Sequence[float], Sequence[float]]


@builtin
def decode_random_crop(
    pipe: Pipe,
    size: Size = 224,
    *,
    field: str = _IMAGE_FIELDS,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: float = 0.5,
    box_field: str | None = None,
    exif_rotate: bool = False,
    normalize: Normalize = False,
    device: torch.device | str | int | None = None,
    on_error: OnError = "raise",
) -> Pipe:
    """Replace an encoded image with a random resized crop of it, a uint8 tensor 3×H×W.

    Crops are distributed as those of torchvision's `RandomResizedCrop` and `RandomHorizontalFlip`.

    Args:
        size: The size of the result, as one number or as (height, width). With a list of such pairs, each
            image gets the one nearest to its own shape, and `ratio` is relative to that shape.
        scale: The smallest and largest fraction of the image's area that a crop covers.
        ratio: The smallest and largest ratio of a crop's width to its height.
        flip: The probability that the crop is mirrored.
        box_field: A field to receive `(left, top, width, height, flipped)`, in the source's pixels.
        exif_rotate: Whether to rotate the image first, as its EXIF tag says.
        normalize: Give float32 values, standardised with ImageNet's statistics or with `(mean, std)`.
        device: Decode whole batches on this device, such as `"cuda"`, after the pipe's last stage. The stages
            in between can see an image's shape, but not its pixels.
    """
    name = "decode_random_crop"
    if not isinstance(flip, int | float) or not 0 <= flip <= 1:
        raise GraphError(f"flip must be a chance between 0 and 1, not {flip!r}.", stage=name)
    shapes, is_list = _parse_size(name, size)
    scale, ratio = _parse_bounds(name, "scale", scale), _parse_bounds(name, "ratio", ratio)
    choose = partial(_random_crop, scale, ratio, is_list, flip)
    cropper = _make_cropper(name, choose, shapes, box_field, exif_rotate, normalize, device)
    return _add_cropper(pipe, name, field, cropper, on_error)


@builtin
def decode_center_crop(
    pipe: Pipe,
    size: Size = 224,
    *,
    field: str = _IMAGE_FIELDS,
    resize: int | None = None,
    box_field: str | None = None,
    exif_rotate: bool = False,
    normalize: Normalize = False,
    device: torch.device | str | int | None = None,
    on_error: OnError = "raise",
) -> Pipe:
    """Replace an encoded image with its centre, as torchvision's `Resize(resize)` and `CenterCrop(size)` do.

    `resize` is the length of the image's shorter side before the crop. By default it is 8/7 of `size`, so 256
    for 224. With a list of sizes, the image is scaled until it just covers the size that is nearest in shape.
    The other arguments are those of `decode_random_crop`.
    """
    name = "decode_center_crop"
    shapes, is_list = _parse_size(name, size)
    if is_list and resize is not None:
        raise GraphError("resize cannot be combined with a list of sizes.", stage=name)
    longest = max(shapes[0])
    resize = round(longest * 8 / 7) if resize is None else resize
    resize = checks.whole_number(name, "resize", resize, least=longest)
    choose = _covering_crop if is_list else partial(_center_crop, resize)
    cropper = _make_cropper(name, choose, shapes, box_field, exif_rotate, normalize, device)
    return _add_cropper(pipe, name, field, cropper, on_error)


def _make_cropper(
    stage: str,
    choose: Callable[..., Crop],
    shapes: list[Shape],
    box_field: str | None,
    exif_rotate: Any,
    normalize: Any,
    device: Any,
) -> _Cropper:
    """Check the options that both stages have, and return their codec."""
    rotates = checks.flag(stage, "exif_rotate", exif_rotate)
    normalization = _parse_normalize(stage, normalize)
    return _Cropper(choose, shapes, box_field, rotates, normalization, _parse_device(stage, device))


def _add_cropper(pipe: Pipe, name: str, field: str, cropper: _Cropper, on_error: OnError) -> Pipe:
    stages = info_of(pipe).device_stages
    if cropper.device is not None:
        stages |= {DeviceStage(name, str(cropper.device))}
    return add_field_decoder(pipe, name, field, cropper, on_error, device_stages=stages)


def _parse_size(stage: str, size: Any) -> tuple[list[Shape], bool]:
    """Return the shapes that `size` stands for, and whether it was given as a list of pairs."""
    is_list = isinstance(size, tuple | list) and bool(size) and isinstance(size[0], tuple | list)
    sizes = size if is_list else [size]
    pairs = [one if isinstance(one, tuple | list) and len(one) == 2 else (one, one) for one in sizes]
    checked = partial(checks.whole_number, stage, "size", least=1)
    return [(checked(height), checked(width)) for height, width in pairs], is_list


def _parse_bounds(stage: str, name: str, bounds: Any) -> tuple[float, float]:
    match bounds:
        case (int() | float() as least, int() | float() as most) if 0 < least <= most < math.inf:
            return least, most
    raise GraphError(f"{name} must be (least, most), both above 0, not {bounds!r}.", stage=stage)


def _parse_normalize(stage: str, normalize: Any) -> Normalization | None:
    if isinstance(normalize, bool):
        return IMAGENET if normalize else None
    with contextlib.suppress(TypeError, ValueError):
        mean, std = values = np.array(normalize, float).reshape(2, 3)
        if np.isfinite(values).all() and std.all():
            return Normalization(tuple(mean.tolist()), tuple(std.tolist()))
    problem = f"normalize must be True or (three means, three stds other than 0), not {normalize!r}."
    raise GraphError(problem, stage=stage)


def _parse_device(stage: str, device: Any) -> torch.device | None:
    if device is None:
        return None
    named = checks.device(stage, device)
    if named.type not in ("cuda", "cpu"):
        raise GraphError(f'it can decode on "cuda" or on "cpu", but not on {str(named)!r}.', stage=stage)
    return named


@dataclass
class _Cropper:
    """The `FieldCodec` of both stages, which decodes the crop that `choose` picks for an image."""

    choose: Callable[..., Crop]
    shapes: list[Shape]
    box_field: str | None
    exif_rotate: bool
    normalization: Normalization | None
    device: torch.device | None

    def __call__(self, data: bytes, seed: int) -> tuple[torch.Tensor, dict[str, Any]]:
        if self.device is None:
            planes, crop = decode_crop(data, partial(self._choose_crop, seed), self.exif_rotate)
            image = torch.from_numpy(planes)
            image = image if self.normalization is None else self.normalization.apply(image)
        else:
            image, crop = self._leave_encoded(data, seed, self.device)
        return image, {} if self.box_field is None else {self.box_field: crop[:5]}

    def _leave_encoded(self, data: bytes, seed: int, device: torch.device) -> tuple[torch.Tensor, Crop]:
        """Choose the crop, and leave the decoding to the device.

        A file that the device cannot decode, or that may be damaged, is decoded here. So it gives the same
        pixels, or the same error, as it does without a device.
        """
        frame = upright_jpeg(data, self.exif_rotate)
        if frame is not None and jpeg.suits_a_gpu(data, frame):
            crop, size = self._choose_crop(seed, frame.width, frame.height)
            contents = np.frombuffer(jpeg.without_exif(data), np.uint8)
            entry = Entry(len(contents), frame.width * frame.height, crop)
        else:
            planes, crop = decode_crop(data, partial(self._choose_crop, seed), self.exif_rotate)
            contents, size = planes.reshape(-1), planes.shape[1:]
            entry = Entry(planes.size, planes[0].size, None)
        return encoded_images(contents, [entry], ImageSpec(size, device, self.normalization)), crop

    def _choose_crop(self, seed: int, width: int, height: int) -> tuple[Crop, Shape]:
        """Pick the output shape whose aspect ratio is nearest to the image's, and then the crop for it."""
        shape = min(self.shapes, key=lambda shape: abs(math.log(shape[0] * width / (shape[1] * height))))
        return self.choose(shape, seed, width, height), shape


def _random_crop(
    scale: tuple[float, float],
    ratio: tuple[float, float],
    ratio_is_relative: bool,
    flip: float,
    size: Shape,
    seed: int,
    width: int,
    height: int,
) -> Crop:
    """Draw a box and a flip, distributed as torchvision's are.

    If `ratio_is_relative`, the bounds in `ratio` are multiplied by the aspect ratio of `size`.
    """
    if ratio_is_relative:
        ratio = ratio[0] * size[1] / size[0], ratio[1] * size[1] / size[0]
    across, down = _two_draws(seed)
    mirror, _ = _two_draws(seed + 1)
    for attempt in range(_ATTEMPTS):
        area_draw, aspect_draw = _two_draws(seed + 2 + attempt)
        area = width * height * (scale[0] + area_draw * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** aspect_draw
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return Crop(int(across * (width - w + 1)), int(down * (height - h + 1)), w, h, mirror < flip)
    # No attempt fitted into the image, so take the largest central box whose shape is allowed.
    w, h = max(1, min(width, round(height * ratio[1]))), max(1, min(height, round(width / ratio[0])))
    return Crop((width - w) // 2, (height - h) // 2, w, h, mirror < flip)


def _two_draws(seed: int) -> tuple[float, float]:
    """Derive two uniform numbers in [0, 1) from a seed."""
    high, low = divmod(mix(seed), 2**32)
    return high / 2**32, low / 2**32


def _covering_crop(size: Shape, seed: int, width: int, height: int) -> Crop:
    """Return the largest central box that has the aspect ratio of `size`."""
    scale = min(height / size[0], width / size[1])
    w, h = min(size[1] * scale, width), min(size[0] * scale, height)
    return Crop((width - w) / 2, (height - h) / 2, w, h, blend_edges=True)


def _center_crop(resize: int, size: Shape, seed: int, width: int, height: int) -> Crop:
    """Return the box, in the source's pixels, that is left by resizing the image and cropping its centre."""
    shorter = min(width, height)
    resized_width, resized_height = resize * width // shorter, resize * height // shorter
    x_scale, y_scale = width / resized_width, height / resized_height
    left, top = round((resized_width - size[1]) / 2), round((resized_height - size[0]) / 2)
    return Crop(left * x_scale, top * y_scale, size[1] * x_scale, size[0] * y_scale, blend_edges=True)
