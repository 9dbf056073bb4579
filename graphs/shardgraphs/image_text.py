"""Images and captions, as img2dataset writes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import shardpipes as sp


def image_text(
    urls: Any,
    *,
    batch_size: int = 64,
    image_size: int = 224,
    train: bool = True,
    aspect_ratios: Sequence[float] | None = None,
    tokenizer: Callable[[list[str]], Any] | None = None,
    image_field: str = "jpg;jpeg;png;webp",
    text_field: str = "txt",
    decode_device: torch.device | str | int | None = None,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of `(uint8 images N×3×H×W, captions)`.

    Args:
        train: Shuffle, and take a random crop of at least 90%. Images are not flipped, because that could
            make a caption false.
        aspect_ratios: Ratios of width to height. Each image gets the nearest of these shapes, with an area
            of about `image_size` squared, and each batch has one shape.
        tokenizer: A function that is applied to each batch's list of captions.
        decode_device: Decode and crop whole batches on this device, such as `"cuda"`.
        **reading: Any other option goes to the `samples` graph.
    """
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, **reading)
    pipe = pipe.decode(fields={text_field: "txt"}, only=text_field, on_error=on_error)
    size = image_size if aspect_ratios is None else _shapes(image_size, aspect_ratios)
    options: dict[str, Any] = {"field": image_field, "device": decode_device, "on_error": on_error}
    if train:
        pipe = pipe.decode_random_crop(size, scale=(0.9, 1), flip=0, **options)
    else:
        resize = image_size if aspect_ratios is None else None
        pipe = pipe.decode_center_crop(size, resize=resize, **options)
    pipe = pipe.to_tuple(image_field, text_field, on_error=on_error)
    if isinstance(size, list):
        edges = sorted({width / height for height, width in size})
        pipe = pipe.bucket(_aspect, batch_size=batch_size, boundaries=edges, buffer_size=64 * batch_size)
    else:
        pipe = pipe.batch(batch_size)
    return pipe.collate() if tokenizer is None else pipe.collate().map_tuple(None, tokenizer)


def _shapes(size: int, ratios: Sequence[float]) -> list[tuple[int, int]]:
    """Return a `(height, width)` for each ratio, in multiples of 16, as patches and autoencoders need."""
    try:
        scales = [math.sqrt(ratio) for ratio in ratios]
        return [(16 * max(round(size / 16 / x), 1), 16 * max(round(size / 16 * x), 1)) for x in scales]
    except (ArithmeticError, TypeError, ValueError):
        raise sp.GraphError(f"aspect_ratios must be a list of numbers above 0, not {ratios!r}.") from None


def _aspect(pair: tuple[Any, str]) -> float:
    return float(pair[0].shape[2] / pair[0].shape[1])
