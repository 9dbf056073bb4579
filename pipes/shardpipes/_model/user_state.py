"""A user's own state, as text that a loader's state can hold.

JSON would turn tuples into lists and numeric keys into strings, so a resumed function would see other values
than it had left. A pickle could run code when a checkpoint is loaded. So this uses msgpack, and accepts only
the types that come back exactly as they were.
"""

from __future__ import annotations

import base64
import io
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import numpy as np
import safetensors.torch
import torch

_ANY_TEXT = "surrogatepass"


class _Extension(NamedTuple):
    """A type that msgpack lacks, with the functions that take it to simpler values and back."""

    kind: type
    simplify: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


def _save_array(array: Any) -> bytes:
    np.save(stream := io.BytesIO(), array, allow_pickle=False)
    return stream.getvalue()


def _load_array(data: bytes) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)


def _in_a_fixed_order(members: Any) -> list[Any]:
    """Equal sets must give equal text, since states are compared on resume."""
    return sorted(members, key=_pack)


# A type's place in this list is part of the state format, so new types go at the end.
_EXTENSIONS = (
    _Extension(tuple, list, tuple),
    _Extension(int, hex, lambda text: int(text, 16)),  # of more than 64 bits
    _Extension(set, _in_a_fixed_order, set),
    _Extension(frozenset, _in_a_fixed_order, frozenset),
    _Extension(deque, lambda queue: [list(queue), queue.maxlen], lambda parts: deque(*parts)),
    _Extension(Counter, dict, Counter),
    _Extension(OrderedDict, dict, OrderedDict),
    _Extension(np.ndarray, _save_array, _load_array),
    _Extension(np.generic, _save_array, lambda data: _load_array(data)[()]),
    _Extension(
        torch.Tensor,
        lambda tensor: safetensors.torch.save({"": tensor.contiguous()}),
        lambda data: safetensors.torch.load(data)[""],
    ),
)
_CODES = {extension.kind: code for code, extension in enumerate(_EXTENSIONS)}


def to_text(state: Any) -> str:
    """Encode a state, or raise a `TypeError` that names the type which cannot be saved."""
    return base64.b64encode(_pack(state)).decode()


def from_text(text: str) -> Any:
    return _unpack(base64.b64decode(text))


def _pack(value: Any) -> bytes:
    return bytes(msgpack.packb(value, default=_pack_extension, strict_types=True, unicode_errors=_ANY_TEXT))


def _pack_extension(value: Any) -> msgpack.ExtType:
    code = _CODES.get(np.generic if isinstance(value, np.generic) else type(value))
    if code is None:
        raise TypeError(
            f"a value of the type {type(value).__name__} cannot be saved in a state. Use numbers, text, "
            "bytes, arrays and tensors, in plain lists, tuples, dicts and sets."
        )
    return msgpack.ExtType(code, _pack(_EXTENSIONS[code].simplify(value)))


def _unpack(data: bytes) -> Any:
    def rebuild(code: int, packed: bytes) -> Any:
        return _EXTENSIONS[code].rebuild(_unpack(packed))

    return msgpack.unpackb(data, ext_hook=rebuild, strict_map_key=False, unicode_errors=_ANY_TEXT)
