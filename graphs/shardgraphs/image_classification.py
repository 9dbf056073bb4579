"""Images and class numbers, in the manner of ImageNet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import shardpipes as sp
from shardgraphs._shared import Normalize, check_device, transformed, with_decoded


def image_classification(
    urls: Any,
    *,
    batch_size: int = 64,
    image_size: int = 224,
    train: bool = True,
    normalize: Normalize = False,
    transform: Callable[..., Any] | None = None,
    image_field: str = "jpg;jpeg;png;webp",
    label_field: str = "cls",
    drop_last: bool = False,
    decode_device: torch.device | str | int | None = None,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of `(uint8 images N×3×H×W, int64 labels)`.

    Args:
        train: Shuffle, take a random resized crop and flip. Otherwise keep the order, resize and take
            the centre.
        normalize: Give float32 images, standardised with ImageNet's statistics or with `(mean, std)`.
        transform: A function from an RGB PIL image to a tensor, which replaces the built-in crop.
        decode_device: Decode, crop and normalise whole batches on this device, such as `"cuda"`.
        **reading: Any other option goes to the `samples` graph.
    """
    check_device(transform, decode_device)
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, **reading)
    codecs = {label_field: "cls"} if transform is None else {label_field: "cls", image_field: "pil"}
    pipe = with_decoded(pipe, codecs, on_error, reading)
    if transform is None:
        crop = pipe.decode_random_crop if train else pipe.decode_center_crop
        on_device: dict[str, Any] = (
            {} if decode_device is None else {"device": decode_device, "normalize": normalize or False}
        )
        pipe = crop(image_size, field=image_field, on_error=on_error, **on_device)
    pipe = pipe.to_tuple(
        image_field,
        label_field,
        expect=[None if transform is None else "image", "integer"],
        on_error=on_error,
    )
    pipe = transformed(pipe, transform, decode_device is None and normalize)
    return pipe.batch(batch_size, drop_last).collate()
