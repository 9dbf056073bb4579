"""Stages that go from an encoded image to a resized crop, without decoding more than they need."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardpipes._codecs.crops import Crop, decode_crop
from shardpipes._core import checks
from shardpipes._core.keys import mix
from shardpipes._core.pipe import Pipe
from shardpipes._core.program import ItemStage
from shardpipes._core.registry import builtin
from shardpipes._core.skipping import OnError, skip_policy
from shardpipes._errors import GraphError, SampleError, summary
from shardpipes._stages.fields import alternatives, find_field

_IMAGE_FIELDS = "jpg;jpeg;png;webp"
_ATTEMPTS = 10


@builtin
def decode_random_crop(
    pipe: Pipe,
    size: int | tuple[int, int] = 224,
    *,
    field: str = _IMAGE_FIELDS,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: float = 0.5,
    box_field: str | None = None,
    exif_rotate: bool = False,
    on_error: OnError = "raise",
) -> Pipe:
    """Replace an encoded image with a random resized crop of it, a uint8 tensor 3×H×W.

    Crops are distributed as those of torchvision's `RandomResizedCrop` and `RandomHorizontalFlip`.

    Args:
        size: Of the result: one number, or (height, width).
        scale: The least and most of the image's area that a crop covers.
        ratio: The least and most of a crop's width over its height.
        flip: The chance of a mirror image.
        box_field: A field to receive `(left, top, width, height, flipped)`, in the source's pixels.
        exif_rotate: First turn the image as its EXIF tag says.
    """
    name = "decode_random_crop"
    if not isinstance(flip, int | float) or not 0 <= flip <= 1:
        raise GraphError(f"flip must be a chance between 0 and 1, not {flip!r}.", stage=name)
    choose = partial(_random_crop, _bounds(name, "scale", scale), _bounds(name, "ratio", ratio), flip)
    return _cropping(pipe, name, choose, _size(name, size), field, box_field, exif_rotate, on_error)


@builtin
def decode_center_crop(
    pipe: Pipe,
    size: int | tuple[int, int] = 224,
    *,
    field: str = _IMAGE_FIELDS,
    resize: int | None = None,
    box_field: str | None = None,
    exif_rotate: bool = False,
    on_error: OnError = "raise",
) -> Pipe:
    """Replace an encoded image with its centre, as torchvision's `Resize(resize)` and `CenterCrop(size)` do.

    `resize` is the length of the shorter side before the cut: by default 8/7 of `size`, so 256 for 224.
    The other arguments are those of `decode_random_crop`.
    """
    name = "decode_center_crop"
    shape = _size(name, size)
    if resize is None:
        resize = round(max(shape) * 8 / 7)
    choose = partial(_center_crop, shape, checks.whole_number(name, "resize", resize, least=max(shape)))
    return _cropping(pipe, name, choose, shape, field, box_field, exif_rotate, on_error)


def _size(stage: str, size: Any) -> tuple[int, int]:
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return checks.whole_number(stage, "size", height, least=1), checks.whole_number(
        stage, "size", width, least=1
    )


def _bounds(stage: str, name: str, bounds: Any) -> tuple[float, float]:
    match bounds:
        case (int() | float() as least, int() | float() as most) if 0 < least <= most < math.inf:
            return least, most
    raise GraphError(f"{name} must be (least, most), both above 0, not {bounds!r}.", stage=stage)


def _cropping(
    pipe: Pipe,
    name: str,
    choose: Callable[..., Crop],
    size: tuple[int, int],
    field: str,
    box_field: str | None,
    exif_rotate: bool,
    on_error: OnError,
) -> Pipe:
    checks.needs_samples(name, pipe._flow)
    fn = _Cropper(
        choose, size, alternatives(name, field), box_field, checks.flag(name, "exif_rotate", exif_rotate)
    )
    return pipe._then(ItemStage(name, fn, skip=skip_policy(name, on_error), takes_key=True), decoded=True)


@dataclass
class _Cropper:
    choose: Callable[..., Crop]
    size: tuple[int, int]
    fields: tuple[str, ...]
    box_field: str | None
    exif_rotate: bool

    def __call__(self, sample: Any, key: int) -> dict[str, Any]:
        field = find_field(sample, self.fields)
        if not isinstance(sample[field], bytes):
            raise SampleError(
                "it is already decoded. Use decode(None) to leave images to this stage.", field=field
            )
        try:
            planes, crop = decode_crop(sample[field], partial(self.choose, key), self.size, self.exif_rotate)
        except Exception as error:
            raise SampleError(summary(error), field=field) from error
        cropped = {**sample, field: torch.from_numpy(planes)}
        if self.box_field is not None:
            cropped[self.box_field] = crop[:5]
        return cropped


def _random_crop(
    scale: tuple[float, float],
    ratio: tuple[float, float],
    flip: float,
    key: int,
    width: int,
    height: int,
) -> Crop:
    across, down = _two_draws(key)
    mirror, _ = _two_draws(key + 1)
    for attempt in range(_ATTEMPTS):
        share, stretch = _two_draws(key + 2 + attempt)
        area = width * height * (scale[0] + share * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** stretch
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return Crop(int(across * (width - w + 1)), int(down * (height - h + 1)), w, h, mirror < flip)
    # Nothing fitted: take the largest centre whose shape is allowed.
    w, h = max(1, min(width, round(height * ratio[1]))), max(1, min(height, round(width / ratio[0])))
    return Crop((width - w) // 2, (height - h) // 2, w, h, mirror < flip)


def _two_draws(key: int) -> tuple[float, float]:
    high, low = divmod(mix(key), 2**32)
    return high / 2**32, low / 2**32


def _center_crop(size: tuple[int, int], resize: int, key: int, width: int, height: int) -> Crop:
    shorter = min(width, height)
    wide, high = resize * width // shorter, resize * height // shorter
    x, y = width / wide, height / high
    left, top = round((wide - size[1]) / 2), round((high - size[0]) / 2)
    return Crop(left * x, top * y, size[1] * x, size[0] * y, blend_edges=True)
