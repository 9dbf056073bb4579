"""Images that travel to the trainer as JPEG files, so that a device can decode a whole batch of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes._codecs.crops import Crop
from shardpipes._codecs.normalization import Normalization
from shardpipes._errors import GraphError
from shardpipes._model import batch_memory

_DESCRIPTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "layout", "requires_grad")),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_cpu", "is_nested", "is_quantized")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.__len__),
}
"""What a function may ask of an image that has no pixels yet."""


class ImageSpec(NamedTuple):
    """What the images will be once they have been decoded."""

    size: tuple[int, int]
    device: torch.device
    normalization: Normalization | None

    def __str__(self) -> str:
        normalize = self.normalization is not None and tuple(self.normalization)
        return f"device={str(self.device)!r} with normalize={normalize}"


class Entry(NamedTuple):
    """One image within the bytes of `EncodedImages`."""

    byte_count: int
    pixel_count: int
    """The area of the whole image, which says how much memory it takes to decode."""
    crop: Crop | None
    """If this is `None`, a worker has done the decoding, and the bytes are the crop's three planes."""


class StillEncodedError(GraphError):
    """A user's function has asked for the pixels of `EncodedImages`. That is never the sample's fault."""

    def __init__(self, problem: str = "", **place: Any) -> None:
        super().__init__(
            problem
            or "it needs the pixels of an image that is still encoded, because a crop with a `device` is "
            "decoded after the pipe's last stage. Until then an image can only be passed on, or stacked "
            "along a new first dimension. Work on the pixels in your training loop, or use the crop's "
            "`normalize`, or decode without a device.",
            **place,
        )


class EncodedImages(torch.Tensor):
    """A stand-in for one image, 3×H×W, or a batch of them. It has the shape and the type of the result.

    It can be stacked, and a batch can be taken apart. Any use of its pixels raises. It is a tensor because
    torchvision's transforms would pass an object of any other type through, and so do nothing in silence.
    """

    contents: NDArray[np.uint8]
    """The bytes of all the images, end to end."""
    entries: list[Entry]
    spec: ImageSpec
    batch_shape: tuple[int, ...]
    """The dimensions ahead of the last three, of which a single image has none."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        is_plain_stack = func is torch.stack and not any([*args[1:], *(kwargs or {}).values()])
        if is_plain_stack and (batch := stacked(args[0])) is not None:
            return batch
        raise StillEncodedError

    def __getitem__(self, rows: Any) -> EncodedImages:
        if not self.batch_shape or type(rows) is not slice or rows.step not in (None, 1):
            raise StillEncodedError
        chosen, per_row = range(self.batch_shape[0])[rows], math.prod(self.batch_shape[1:])
        start = sum(entry.byte_count for entry in self.entries[: chosen.start * per_row])
        entries = self.entries[chosen.start * per_row : chosen.stop * per_row]
        contents = self.contents[start : start + sum(entry.byte_count for entry in entries)]
        return encoded_images(contents, entries, self.spec, (len(chosen), *self.batch_shape[1:]))

    def __iter__(self) -> Iterator[EncodedImages]:
        if not self.batch_shape:
            raise StillEncodedError
        for number in range(self.batch_shape[0]):
            row = self[number : number + 1]
            yield encoded_images(row.contents, row.entries, self.spec, self.batch_shape[1:])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return encoded_images, (self.contents, self.entries, self.spec, self.batch_shape)

    def __deepcopy__(self, memo: Any) -> EncodedImages:
        return self  # nothing can change it

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{'×'.join(map(str, self.shape))}, to be decoded on {self.spec.device}>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def encoded_images(
    contents: NDArray[np.uint8], entries: list[Entry], spec: ImageSpec, batch_shape: tuple[int, ...] = ()
) -> EncodedImages:
    dtype = torch.uint8 if spec.normalization is None else torch.float32
    images = torch.empty((*batch_shape, 3, *spec.size), dtype=dtype, device="meta").as_subclass(EncodedImages)
    images.contents, images.entries, images.spec, images.batch_shape = contents, entries, spec, batch_shape
    return images


def stacked(values: Sequence[Any]) -> EncodedImages | None:
    """Do what `torch.stack` would, or return `None` unless all values are `EncodedImages` that are alike."""
    if not _are_alike(values, skipped_dimensions=0):
        return None
    return _joined(values, (len(values), *values[0].batch_shape))


def concatenated(batches: Sequence[Any]) -> EncodedImages | None:
    """The same for `torch.cat` of batches."""
    if not _are_alike(batches, skipped_dimensions=1):
        return None
    return _joined(batches, (sum(one.batch_shape[0] for one in batches), *batches[0].batch_shape[1:]))


def _are_alike(values: Sequence[Any], *, skipped_dimensions: int) -> bool:
    return (
        all(type(value) is EncodedImages for value in values)
        and len({(value.spec, value.batch_shape[skipped_dimensions:]) for value in values}) == 1
    )


def _joined(parts: Sequence[EncodedImages], batch_shape: tuple[int, ...]) -> EncodedImages:
    """Copy the parts' bytes into one block of the memory that batches are made in."""
    contents = batch_memory.empty_array((sum(len(part.contents) for part in parts),), np.dtype(np.uint8))
    np.concatenate([part.contents for part in parts], out=contents)
    entries = list(chain.from_iterable(part.entries for part in parts))
    return encoded_images(contents, entries, parts[0].spec, batch_shape)
