"""The options that several graphs have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

import shardpipes as sp

Normalize: TypeAlias = bool | tuple[Sequence[float], Sequence[float]]
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def with_decoded(
    pipe: sp.Pipe, codecs: dict[str, str], on_error: sp.OnError, reading: Mapping[str, Any]
) -> sp.Pipe:
    """Decode these fields alone, with the encoding that the `samples` graph has been given."""
    encoding = reading.get("encoding", "utf-8")
    return pipe.decode(fields=codecs, only=list(codecs), encoding=encoding, on_error=on_error)


def columns_for(field: str) -> str:
    """A name such as "meta.text" is either a column, or a path into the column "meta"."""
    names = [name.strip() for name in field.split(";")]
    return ";".join(dict.fromkeys([*names, *(name.partition(".")[0] for name in names)]))


def check_device(transform: Any, decode_device: Any) -> None:
    if transform is not None and decode_device is not None:
        raise sp.GraphError("transform needs each image on the CPU, so it cannot be used with decode_device.")


def transformed(pipe: sp.Pipe, transform: Callable[..., Any] | None, normalize: Normalize = False) -> sp.Pipe:
    """Apply both to the first element of each tuple."""
    if transform is not None:
        pipe = pipe.map_tuple(transform)
    return pipe.map_tuple(partial(_normalize, *_mean_and_std(normalize)), seed=False) if normalize else pipe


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
