"""The options that several graphs have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

import shardpipes as sp

Normalize: TypeAlias = bool | tuple[Sequence[float], Sequence[float]]
Weights: TypeAlias = Sequence[float] | Mapping[str, float] | sp.Schedule | None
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


def mixed(
    items_of: Callable[[Any], sp.Pipe], urls: Any, weights: Weights, *, train: bool, **options: Any
) -> sp.Pipe:
    """Return the items of one source, or those of several in the proportions of their weights."""
    if weights is None and not isinstance(urls, Mapping):
        return items_of(urls)
    first, *others = (
        items_of(source).cycle() if train else items_of(source) for source in _sources(urls, weights)
    )
    return first.mux(*others, weights=weights, **options)


def _sources(urls: Any, weights: Weights) -> list[Any]:
    """Return the sources in the order of their weights."""
    first = weights.phases[0] if isinstance(weights, sp.Schedule) else weights
    if isinstance(urls, Mapping) and isinstance(first, Mapping) and urls and urls.keys() == first.keys():
        return [urls[name] for name in first]
    if isinstance(urls, list | tuple) and urls and not isinstance(first, Mapping):
        return list(urls)
    problem = ""
    if isinstance(urls, Mapping) and isinstance(first, Mapping):
        problem = f" The sources are {list(urls)}, and the weights name {list(first)}."
        problem += " Pass weights that change as sp.Schedule({...})." * (0 in first)
    raise sp.GraphError(
        f"Give a list of sources with a list of weights, or two dicts that have the same names.{problem}"
    )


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
