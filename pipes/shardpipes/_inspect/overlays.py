"""Drawing the masks and boxes of an item over its image, for a gallery."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from shardpipes._codecs.pictures import in_mode
from shardpipes._inspect.media import is_array, pictures_in

_MASK_NAME = re.compile(r"(?i)mask|seg|label")
_BOX_NAME = re.compile(r"(?i)(^|[._])b?box(es)?($|[._])")
_COCO_BOX_NAME = re.compile(r"(?i)(^|[._])bbox($|[._])")
"""COCO's boxes are a corner and a size. All others are taken to be two corners, as torchvision's are."""
_COLOURS = np.array(
    [
        (230, 25, 75),
        (60, 180, 75),
        (0, 130, 200),
        (255, 225, 25),
        (145, 30, 180),
        (70, 240, 240),
        (245, 130, 48),
    ],
    np.uint8,
)
_DEEPEST, _MOST_PARTS = 3, 100
_UNLABELLED = 255


def annotated(fields: Mapping[str, Any]) -> dict[str, Image.Image]:
    """Return the item's first image under the name of its field, if there is anything to draw over it."""
    pictures = ((name, pictures_in(value)) for name, value in fields.items() if not _MASK_NAME.search(name))
    name, found = next((pair for pair in pictures if len(pair[1]) == 1), ("", []))
    if not found:
        return {}
    image = original = in_mode(found[0], "RGB")
    parts = list(_parts({other: value for other, value in fields.items() if other != name}, "", _DEEPEST))
    for part, value in parts:
        if (labels := _as_mask(part, value, image.size)) is not None:
            image = _with_mask(image, labels)
    boxes = [
        box for part, value in parts if _BOX_NAME.search(part) for box in _as_boxes(part, value, image.size)
    ]
    image = _with_boxes(image, boxes) if boxes else image
    return {} if image is original else {name: image}


def _parts(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Give the values within dicts and lists of dicts, each with its own name, also from encoded JSON."""
    if isinstance(value, bytes) and name.endswith("json"):
        with suppress(ValueError):
            value = json.loads(value)
    if depth and isinstance(value, Mapping):
        for inner, part in list(value.items())[:_MOST_PARTS]:
            yield from _parts(part, str(inner), depth - 1)
    elif isinstance(value, list) and value and all(isinstance(part, Mapping) for part in value):
        for part in value[:_MOST_PARTS]:
            yield from _parts(part, name, depth)
    else:
        yield name, value


def _as_array(value: Any) -> NDArray[Any] | None:
    if isinstance(value, torch.Tensor):
        is_whole = is_array(value) and not value.is_floating_point()
        return (value if is_whole else value.detach().double()).cpu().numpy() if is_array(value) else None
    with suppress(Exception):  # a gallery shows what it can
        if isinstance(value, bytes):
            value = np.load(io.BytesIO(value)) if value[1:6] == b"NUMPY" else Image.open(io.BytesIO(value))
        return array if is_array(array := np.asarray(value)) else None
    return None


def _as_mask(name: str, value: Any, size: tuple[int, int]) -> NDArray[np.int64] | None:
    """Return the label of each pixel. An element of a tuple has no name, so its type and size must tell."""
    is_named = bool(_MASK_NAME.search(name))
    if not (is_named or name.startswith("[")) or (array := _as_array(value)) is None:
        return None
    if array.ndim == 3 and array.shape[:2] == size[::-1] and array.shape[2] in (1, 3) and is_named:
        array = array.astype(np.int64) @ [1, 2, 4][: array.shape[2]]  # a grey mask that was decoded as RGB
        array = np.unique(np.append(array, 0), return_inverse=True)[1][:-1].reshape(array.shape)
    elif array.ndim == 3 and array.shape[1:] == size[::-1] and (is_named or len(array) == 1) and len(array):
        layers = np.arange(1, len(array) + 1)[:, None, None] * (array > 0.5)  # one layer for each object
        array = array[0] if len(array) == 1 and array.dtype.kind != "f" else layers.max(0)
    if array.shape != size[::-1] or (array.dtype.kind == "f" and not is_named):
        return None
    return (array > 0.5 if array.dtype.kind == "f" else array).astype(np.int64)


def _with_mask(image: Image.Image, labels: NDArray[np.int64]) -> Image.Image:
    """The label 0 is the background. So is 255 if there are others, as in Pascal VOC."""
    is_drawn = labels > 0
    if (is_drawn & (labels != _UNLABELLED)).any():
        is_drawn &= labels != _UNLABELLED
    colours = Image.fromarray(_COLOURS[(labels - 1) % len(_COLOURS)])
    return Image.composite(colours, image, Image.fromarray(is_drawn.astype(np.uint8) * 128))


def _as_boxes(name: str, value: Any, size: tuple[int, int]) -> list[list[float]]:
    """Return each box's two corners in pixels. Values that are all at most 1 are shares of the image."""
    if (array := _as_array(value)) is None or array.shape[-1:] != (4,) or not np.isfinite(array).all():
        return []
    boxes = array.reshape(-1, 4).astype(np.float64)
    if _COCO_BOX_NAME.search(name):
        boxes[:, 2:] += boxes[:, :2]
    boxes = boxes * (size * 2) if boxes.max(initial=0) <= 1 else boxes
    return [box for box in boxes.clip(-1, 2 * max(size)).tolist() if box[0] <= box[2] and box[1] <= box[3]]


def _with_boxes(image: Image.Image, boxes: list[list[float]]) -> Image.Image:
    pen = ImageDraw.Draw(image := image.copy())
    for number, box in enumerate(boxes):
        colour = tuple(_COLOURS[number % len(_COLOURS)].tolist())
        pen.rectangle(box, outline=colour, width=max(max(image.size) // 96, 1))
    return image
