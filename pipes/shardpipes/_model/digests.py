"""Numbers that stand for items and for sequences of them, by which a resume notices a change."""

from __future__ import annotations

import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from shardpipes._model.item import Item, Origin
from shardpipes._model.keyed_random import MASK

_MULTIPLIER = 0x5851F42D4C957F2D


_PARTS_LOOKED_AT = 8


def extend_digest(so_far: int, identity: int) -> int:
    """The digest of a sequence, from that of its start and one more element."""
    return (so_far + identity + 1) * _MULTIPLIER & MASK


def sequence_digest(identities: Iterable[int]) -> int:
    so_far = 0
    for identity in identities:
        so_far = extend_digest(so_far, identity)
    return so_far


def item_identity(item: Item) -> int:
    """A number that stands for an item wherever the data is stored: its place in the epoch, and its key."""
    origin = item[1]
    if type(origin) is tuple and type(key := origin[1]) is str:  # the usual case, without two further calls
        return item[0] + zlib.crc32(key.encode("utf-8", "surrogatepass"))
    return item[0] + origin_identity(origin)


def items_digest(items: Sequence[Item]) -> int:
    """Return the `sequence_digest` of the items' identities."""
    factors = np.full(len(items), _MULTIPLIER, np.uint64).cumprod()[::-1]
    terms = np.array([item_identity(item) + 1 & MASK for item in items], np.uint64)
    return int(terms @ factors)


def origin_identity(origin: Origin) -> int:
    """A batch's uid is that of its first member, so only its origin shows which the others are."""
    if type(origin) is not tuple:
        return sequence_digest(map(origin_identity, origin))
    key = origin[1]
    return _checksum(key) if type(key) is str else key or 0


def text_identity(text: str, folder: str) -> int:
    """A number that stands for a text, which may be a path or a signed URL within a folder that can move."""
    return _checksum((text.partition("?")[0] if "://" in text else text).removeprefix(folder))


def value_identity(value: Any, depth: int = 2, *, with_folder: bool = True) -> int:
    """A number that tells a user's items apart, as far as their keys, whole numbers and text do.

    Floats and arrays count for nothing, since random augmentations change them. The data may move, so of a
    path or URL only the names of the file and of its folder count. Earlier state formats left out the folder.
    """
    if isinstance(value, str):
        return _checksum("/".join(value.partition("?")[0].rsplit("/", 2)[-1 - with_folder :]))
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, torch.Tensor):
        is_whole_number = value.ndim == 0 and value.is_cpu and value.dtype is torch.int64
        return int(value) if is_whole_number else 0
    if hasattr(value, "__fspath__"):
        return value_identity(str(value), with_folder=with_folder)
    if depth and isinstance(value, Mapping):
        parts = [value["__key__"]] if "__key__" in value else islice(value.values(), _PARTS_LOOKED_AT)
        return sum(value_identity(part, depth - 1, with_folder=with_folder) for part in parts)
    if depth and isinstance(value, list | tuple):
        first = value[:_PARTS_LOOKED_AT]
        return sequence_digest(value_identity(part, depth - 1, with_folder=with_folder) for part in first)
    return 0


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode("utf-8", "surrogatepass"))
