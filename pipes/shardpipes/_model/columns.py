"""Many samples as one column for each field, as a query engine keeps its rows.

Reading, decoding and collating small samples column by column makes no dict or tuple for each one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes._model import batch_memory, encoded_images

_SCALARS = (str, bytes, int, float, type(None), np.generic)


@dataclass(slots=True)
class Columns:
    """Samples that are all dicts with the same keys in the same order, or all tuples of one length."""

    fields: dict[Any, Any]
    """Each column is a list of values, or an array whose rows are the values. A tuple's are numbered."""
    are_tuples: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def __iter__(self) -> Iterator[Any]:
        rows = zip(*self.fields.values(), strict=True)
        return rows if self.are_tuples else map(dict, map(zip, repeat(list(self.fields)), rows))

    def __getitem__(self, rows: slice) -> Columns:
        return Columns({name: column[rows] for name, column in self.fields.items()}, self.are_tuples)

    def taken(self, rows: NDArray[np.intp]) -> Columns:
        """Return these rows, with the arrays in the memory that batches are made in."""
        return Columns(
            {name: _rows_of(column, rows) for name, column in self.fields.items()}, self.are_tuples
        )

    def where(self, is_kept: list[bool]) -> Columns:
        """Return the samples for which the mask is true. It may end early."""
        rows = np.flatnonzero(is_kept)
        fields = {
            name: list(compress(column, is_kept)) if type(column) is list else column[rows]
            for name, column in self.fields.items()
        }
        return Columns(fields, self.are_tuples)


Values: TypeAlias = list[Any] | Columns
"""The values of several items. Iterating either kind gives them one by one."""


def as_columns(values: Values) -> Columns | None:
    """The values as columns, or `None` if they are not dicts or tuples that all have the same fields."""
    if isinstance(values, Columns):
        return values
    kinds = set(map(type, values))
    if kinds == {tuple} and len(set(map(len, values))) == 1 and values[0]:
        return Columns(dict(enumerate(map(list, zip(*values, strict=True)))), are_tuples=True)
    if (
        kinds == {dict}
        and (names := list(values[0]))
        and list(chain.from_iterable(values)) == names * len(values)
    ):
        return Columns({name: list(map(itemgetter(name), values)) for name in names})
    return None


def join_rows(parts: Sequence[Values]) -> list[Any]:
    return list(chain.from_iterable(parts))


def join_columns(parts: Sequence[Values]) -> Columns | None:
    """Join the parts end to end, or give `None` if they do not have the same fields.

    Arrays that are alike are stacked, in the memory that batches are made in. Nothing is converted, so
    collating any run of the result's rows gives what collating those values one by one would give.
    """
    tables = [as_columns(part) for part in parts if len(part)]
    alike = [table for table in tables if table is not None]
    if len(alike) < len(tables) or len({(table.are_tuples, *table.fields) for table in alike}) != 1:
        return None
    fields = {name: _join_column([table.fields[name] for table in alike]) for name in alike[0].fields}
    return Columns(fields, alike[0].are_tuples)


def owns_its_arrays(joined: Columns) -> bool:
    """Whether every array in a result of `join_columns` has been stacked, and so was copied."""
    lists = [column for column in joined.fields.values() if type(column) is list]
    return all(issubclass(kind, _SCALARS) for column in lists for kind in set(map(type, column)))


def _join_column(pieces: list[Any]) -> Any:
    if (images := encoded_images.concatenated(pieces)) is not None:
        return images
    if not any(type(piece) is list for piece in pieces):
        return _concatenate(pieces) if _are_alike(pieces, skipped_dimensions=1) else join_rows(pieces)
    values = join_rows(pieces)
    if (images := encoded_images.stacked(values)) is not None:
        return images
    return _stack(values) if _are_alike(values, skipped_dimensions=0) and values[0].ndim else values


def _are_alike(arrays: list[Any], *, skipped_dimensions: int) -> bool:
    """Whether they are plain numeric arrays, or plain tensors, of one type and one shape."""
    first = arrays[0]
    if type(first) not in (np.ndarray, torch.Tensor) or len(set(map(type, arrays))) > 1:
        return False
    if type(first) is np.ndarray:
        is_plain = first.dtype.kind in "biufc" and first.dtype.isnative and first.dtype.char not in "gG"
    else:
        is_plain = all(is_plain_tensor(tensor) for tensor in arrays)
    return is_plain and len({(array.dtype, array.shape[skipped_dimensions:]) for array in arrays}) == 1


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether a tensor is an ordinary one in the CPU's memory, which a copy of its values replaces."""
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and tensor.layout is torch.strided and not is_special


def _rows_of(column: Any, rows: NDArray[np.intp]) -> Any:
    if type(column) is list:
        return list(map(column.__getitem__, rows.tolist()))
    shape = len(rows), *column.shape[1:]
    if isinstance(column, torch.Tensor):
        return torch.index_select(
            column, 0, torch.from_numpy(rows), out=batch_memory.empty(shape, column.dtype)
        )
    return column.take(
        rows, 0, batch_memory.empty_array(shape, column.dtype), mode="clip"
    )  # it is unbuffered


def _stack(arrays: list[Any]) -> Any:
    return _concatenate(arrays).reshape(len(arrays), *arrays[0].shape)


def _concatenate(arrays: list[Any]) -> Any:
    first = arrays[0]
    shape = sum(map(len, arrays)), *first.shape[1:]
    if isinstance(first, torch.Tensor):
        return torch.cat(arrays, out=batch_memory.empty(shape, first.dtype))
    return np.concatenate(arrays, out=batch_memory.empty_array(shape, first.dtype))
