"""Recognising a user's function that can neither draw a random number nor change its argument.

Seeding the global generators takes far longer than a call of `lambda sample: sample["cls"] % 10`. The test is
a strict one: whatever it does not know counts as impure, and is seeded.
"""

from __future__ import annotations

import builtins
import dis
import gc
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CodeType, FunctionType, MappingProxyType, NoneType
from typing import Any

import numpy as np
import torch
from PIL import Image

from shardpipes._model.columns import Columns
from shardpipes._model.references import ReadOnlySample

_BUILT_INS = frozenset(
    map(id, (abs, all, any, bool, bytes, float, int, isinstance, len, max, min, round, sorted, str, sum))
)
_ATTRIBUTES = frozenset(
    "count decode encode endswith get height items keys lower ndim shape size split startswith strip upper "  # noqa: SIM905
    "values width".split()
)
_SIMPLE = {str, bytes, int, float, bool, NoneType, set, frozenset, torch.Tensor, ReadOnlySample}
_CONTAINERS = {dict, list, tuple, MappingProxyType}
_SCALARS_AND_IMAGES = (np.number, np.bool_, np.character, Image.Image)
_MOST_PARTS = 64
"""Looking through more parts than this for each value would take as long as seeding."""


def is_pure(fn: Callable[..., Any], arguments: Iterable[Any]) -> bool:
    """Whether calls of `fn` on these values run only its own code, and operations on plain data."""
    if (reached := _other_values(fn)) is None or not _are_plain(reached):
        return False
    parts = arguments.fields.values() if isinstance(arguments, Columns) else [arguments]
    return all(_are_plain(part) for part in parts if type(part) is list)


def is_self_contained(fn: Callable[..., Any]) -> bool:
    """Whether it computes from its argument alone, so that it cannot matter when it is called."""
    return _other_values(fn) == []


def _other_values(fn: Any) -> list[Any] | None:
    """Return all that a function reads besides its argument, or `None` if it does more than to compute."""
    reached: list[Any] = []
    while type(fn) is partial:
        fn, reached = fn.func, [*reached, *fn.args, *fn.keywords.values()]
    if id(fn) in _BUILT_INS:
        return reached
    if type(fn) is not FunctionType or (names := _globals_read(fn.__code__)) is None:
        return None
    try:
        reached += [
            fn.__globals__[name] if name in fn.__globals__ else vars(builtins)[name] for name in names
        ]
        reached += [cell.cell_contents for cell in fn.__closure__ or ()]
    except (KeyError, ValueError):  # a name has no value, which the call will report
        return None
    reached += [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    return [value for value in reached if id(value) not in _BUILT_INS]


@lru_cache(maxsize=1024)
def _globals_read(code: CodeType) -> frozenset[str] | None:
    """Return the global names that the code reads, or `None` if it does more than to compute."""
    names = set()
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            names.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval not in _ATTRIBUTES:
                return None
        elif step.opcode in dis.hasname or _changes_a_value(step):
            return None
        elif type(step.argval) is CodeType:
            if (inner := _globals_read(step.argval)) is None:
                return None
            names |= inner
    return frozenset(names)


def _changes_a_value(step: dis.Instruction) -> bool:
    is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    return is_in_place or (step.opname.startswith(("STORE_", "DELETE_")) and "_FAST" not in step.opname)


def _are_plain(values: list[Any]) -> bool:
    """Whether these are built-in values, arrays and images throughout, whose operators draw nothing."""
    room = _MOST_PARTS * len(values)
    while kinds := set(map(type, values)) - _SIMPLE:
        if not all(issubclass(kind, _SCALARS_AND_IMAGES) for kind in kinds - _CONTAINERS - {np.ndarray}):
            return False
        if np.ndarray in kinds and any(type(one) is np.ndarray and one.dtype.hasobject for one in values):
            return False
        values = gc.get_referents(*[value for value in values if type(value) in _CONTAINERS])
        if (room := room - len(values)) < 0:
            return False
    return True
