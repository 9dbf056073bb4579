"""Checking the documents that `pack` is given, and making arrays of their tokens and other fields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import GraphError, SampleError
from shardpipes._model.packed_rows import OWN_FIELDS
from shardpipes._transforms.fields import find_field

_DTYPES = {int: np.int64, float: np.float32, bool: np.bool_}
"""The type of a field's padding value decides that of its tensor."""
Tokens: TypeAlias = NDArray[Any]


def checked_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(fields, Mapping) or not all(type(value) in _DTYPES for value in fields.values()):
        problem = (
            f'fields must give a padding number for each name, as in {{"labels": -100}}, not {fields!r}.'
        )
        raise GraphError(problem, stage="pack")
    if taken := fields.keys() & OWN_FIELDS:
        raise GraphError(
            f"it makes the field {min(taken)!r} by itself, so leave it out of fields.", stage="pack"
        )
    return dict(fields)


def _flat(value: Any) -> NDArray[Any]:
    values = np.asarray(value)
    return values[0] if values.ndim == 2 and len(values) == 1 else values  # as return_tensors= gives


def token_sequence(value: Any) -> Tokens:
    tokens = _flat(value)
    if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size):
        raise SampleError(
            f"expected one sequence of whole numbers, not a {type(value).__name__} of {tokens.dtype} "
            f"with shape {tokens.shape}. Tokenize first."
        )
    return tokens


def with_fields(tokens: Tokens, sample: Any, fields: Mapping[str, Any]) -> Tokens:
    """Return a structured array of the tokens and their other fields, so that all are cut alike."""
    dtypes = {name: _DTYPES[type(padding)] for name, padding in fields.items()}
    document = np.empty(len(tokens), [("input_ids", np.int64), *dtypes.items()])
    document["input_ids"] = tokens
    for name, dtype in dtypes.items():
        values = _flat(sample[find_field(sample, (name,))])
        if values.shape != tokens.shape:
            raise SampleError(
                f"it has the shape {values.shape}, but there are {len(tokens):,} tokens. Give it a value "
                "for each token, or take it out of the sample ahead of this stage.",
                field=name,
            )
        if values.size and not np.can_cast(values.dtype, dtype, "same_kind"):
            raise SampleError(
                f"its values are {values.dtype}, so its padding value must be of that kind too. Give one "
                "in fields.",
                field=name,
            )
        document[name] = values
    return document
