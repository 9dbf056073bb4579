"""Images and captions, as img2dataset writes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import shardpipes as sp
from shardgraphs._shared import Normalize, check_device, transformed, with_decoded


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
    normalize: Normalize = False,
    transform: Callable[..., Any] | None = None,
    drop_last: bool = False,
    decode_device: torch.device | str | int | None = None,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of `(uint8 images N×3×H×W, captions)`.

    Args:
        train: Shuffle, and take a random crop of at least 90%. Images are not flipped, because that could
            make a caption false.
        aspect_ratios: Ratios of width to height. Each image is cropped to the nearest of these shapes, with
            an area of about `image_size` squared, and each batch has one shape.
        tokenizer: A function that is applied to each batch's list of captions.
        normalize: Give float32 images, standardised with ImageNet's statistics or with `(mean, std)`.
        transform: A function from an RGB PIL image to a tensor, which replaces the built-in crop.
        drop_last: Leave out short batches. With `aspect_ratios`, that is also what a rare shape gives.
        decode_device: Decode and crop whole batches on this device, such as `"cuda"`.
        **reading: Any other option goes to the `samples` graph.
    """
    check_device(transform, decode_device)
    if transform is not None and aspect_ratios is not None:
        raise sp.GraphError("transform replaces the crop, so it cannot be used with aspect_ratios.")
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, **reading)
    codecs = {text_field: "txt"} if transform is None else {text_field: "txt", image_field: "pil"}
    pipe = with_decoded(pipe, codecs, on_error, reading)
    size = image_size if aspect_ratios is None else _shapes(image_size, aspect_ratios)
    options: dict[str, Any] = {"field": image_field, "device": decode_device, "on_error": on_error}
    options |= {} if decode_device is None else {"normalize": normalize or False}
    if transform is None and train:
        # A crop that has exactly the shape of its bucket is not stretched.
        options |= {} if aspect_ratios is None else {"ratio": (1, 1)}
        pipe = pipe.decode_random_crop(size, scale=(0.9, 1), flip=0, **options)
    elif transform is None:
        pipe = pipe.decode_center_crop(size, resize=image_size if aspect_ratios is None else None, **options)
    pipe = pipe.to_tuple(
        image_field, text_field, expect=[None if transform is None else "image", "text"], on_error=on_error
    )
    pipe = transformed(pipe, transform, decode_device is None and normalize)
    if isinstance(size, list):
        edges = sorted({width / height for height, width in size})
        pipe = pipe.bucket(_aspect, batch_size=batch_size, boundaries=edges, buffer_size=64 * batch_size)
        pipe = pipe.filter(partial(_is_full, batch_size), seed=False) if drop_last else pipe
    else:
        pipe = pipe.batch(batch_size, drop_last)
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


def _is_full(batch_size: int, batch: list[Any]) -> bool:
    return len(batch) == batch_size
