"""The kinds of value that `to_tuple` can be told to expect.

A member of a tar gets its type from its extension. A value from a row or from JSON may be anything.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from PIL import Image

from shardpipes._codecs.json_values import as_array

Expected: TypeAlias = Literal["text", "integer", "image", "stackable"]
_NUMBERS = frozenset({int, float, bool})
_STACKED = _NUMBERS | {np.ndarray, torch.Tensor}


def converted(expected: Expected | None, value: Any) -> Any:
    """Return the value in the form that is expected, or raise a `ValueError` that says what it must be."""
    return value if expected is None else CONVERTERS[expected](value)


def converted_column(expected: Expected | None, column: Any) -> Any:
    """Do the same for each value in a list. Any other column is an array that has been stacked already."""
    if expected == "stackable" and (type(column) is not list or set(map(type, column)) <= _STACKED):
        return column
    return column if expected is None else list(map(CONVERTERS[expected], column))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise _wrong("text", value)
    try:
        if not value.isascii():
            value.encode("utf-16")
    except UnicodeEncodeError:  # JSON can hold half of an emoji, which no tokenizer takes
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value


def _integer(value: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        number = int(value)
        if (isinstance(value, str) or number == value) and -(2**63) <= number < 2**63:
            return number
    raise _wrong("a whole number", value)


def _image(value: Any) -> Image.Image:
    if not isinstance(value, Image.Image):
        raise _wrong("an image", value)
    return value


def _stackable(value: Any) -> Any:
    """`collate` would transpose a list, so that each of its places becomes a column of the batch."""
    if type(value) is dict:
        return {
            name: _stackable(part) if type(part) is dict else as_array(part, _NUMBERS)
            for name, part in value.items()
        }
    if type(value) is list and not (value and isinstance(value[0], np.ndarray | torch.Tensor)):
        if type(array := as_array(value, _NUMBERS)) is list:
            raise _wrong("numbers of one shape", value)
        return array
    if value is None:
        raise _wrong("a value that can be stacked", value)
    return value


def _wrong(wanted: str, value: Any) -> ValueError:
    return ValueError(f"it must be {wanted}, not {reprlib.repr(value)}.")


CONVERTERS: dict[Expected, Callable[[Any], Any]] = {
    "text": _text,
    "integer": _integer,
    "image": _image,
    "stackable": _stackable,
}
