"""The values that JSON gives: how deeply they may nest, and which of their lists are arrays."""

from __future__ import annotations

import gc
from collections.abc import Set
from itertools import chain
from typing import Any

import numpy as np

DEEPEST = 200
"""Pickling a value for another process takes two of Python's 1,000 levels of recursion for each of these."""
_NUMBERS = frozenset({int, float})
_MOST_DIMENSIONS = 32
_EXACT_IN_A_FLOAT = 2**53


def too_deep() -> ValueError:
    return ValueError(f"its JSON is nested more deeply than the limit of {DEEPEST} levels.")


def check_nesting(values: list[Any]) -> None:
    """Raise a `ValueError` if any of these parsed values has over `DEEPEST` levels of lists and dicts."""
    for _ in range(DEEPEST):
        if not (values := gc.get_referents(*values)):  # all that they hold, without a loop in Python
            return
    if not {list, dict}.isdisjoint(map(type, values)):
        raise too_deep()


def as_array(value: Any, kinds: Set[type] = _NUMBERS) -> Any:
    """Make an array of a list of numbers, or of such lists of one shape, if that changes no number.

    Any other value is returned as it is. `kinds` are the types that count as numbers.
    """
    if type(value) is not list:
        return value
    numbers, shape = value, [len(value)]
    while (found := set(map(type, numbers))) == {list} and len(set(map(len, numbers))) == 1:
        shape.append(len(numbers[0]))
        numbers = list(chain.from_iterable(numbers))
    if not found or not found <= kinds or len(shape) > _MOST_DIMENSIONS:
        return value
    array = np.array(numbers)
    if int in found and array.dtype.kind != "i":
        whole = [number for number in numbers if type(number) is int]
        if float not in found and min(whole) >= 0 and max(whole) < 2**64:
            array = np.array(numbers, np.uint64)
        elif max(map(abs, whole)) > _EXACT_IN_A_FLOAT:
            return value
    return array if len(shape) == 1 else array.reshape(shape)
