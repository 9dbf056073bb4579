"""Images and class numbers, in the manner of ImageNet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import shardpipes as sp

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def image_classification(
    urls: Any,
    *,
    batch_size: int = 64,
    image_size: int = 224,
    train: bool = True,
    normalize: bool | tuple[Sequence[float], Sequence[float]] = False,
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
    if transform is not None and decode_device is not None:
        raise sp.GraphError("transform needs each image on the CPU, so it cannot be used with decode_device.")
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, **reading)
    codecs = {label_field: "cls"} if transform is None else {label_field: "cls", image_field: "pil"}
    pipe = pipe.decode(fields=codecs, only=list(codecs), on_error=on_error)
    if transform is None:
        crop = pipe.decode_random_crop if train else pipe.decode_center_crop
        on_device: dict[str, Any] = (
            {} if decode_device is None else {"device": decode_device, "normalize": normalize or False}
        )
        pipe = crop(image_size, field=image_field, on_error=on_error, **on_device)
    pipe = pipe.to_tuple(image_field, label_field, on_error=on_error)
    if transform is not None:
        pipe = pipe.map_tuple(transform)
    if normalize and decode_device is None:
        pipe = pipe.map_tuple(partial(_normalize, *_mean_and_std(normalize)), seed=False)
    return pipe.batch(batch_size, drop_last).collate()


def _mean_and_std(normalize: Any) -> torch.Tensor:
    values = _IMAGENET if normalize is True else normalize
    try:
        return torch.tensor(values, dtype=torch.float32).view(2, 3, 1, 1)
    except (RuntimeError, TypeError, ValueError):
        raise sp.GraphError(
            f"normalize must be True or (three means, three stds), not {normalize!r}."
        ) from None


def _normalize(mean: torch.Tensor, std: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
    floats = image.float().div_(255) if image.dtype == torch.uint8 else image.clone()
    return floats.sub_(mean).div_(std)
