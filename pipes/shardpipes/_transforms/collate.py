"""The stage that turns a list of items into tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.item_stage import BatchItemError, ItemStage
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin
from shardpipes._model import batch_memory
from shardpipes._model.columns import Columns
from shardpipes._model.encoded_images import EncodedImages
from shardpipes._model.epoch_argument import with_current_epoch
from shardpipes._model.global_generators import takes_rng
from shardpipes._model.packed_rows import has_cumulative_lengths, joined_lengths
from shardpipes._model.stream_info import Kind
from shardpipes._transforms.functions import label_with_function

_LISTED = str, bytes, type(None)
"""A batch has values of these types as a list."""


@builtin
def collate(pipe: Pipe, fn: Callable[..., Any] | None = None) -> Pipe:
    """Merge the items of each batch with `fn`, or by default as torch's `default_collate` does.

    Items that are tuples or lists become a tuple of columns. A list in the result therefore always has one
    entry for each item. The `cu_seqlens` of packed rows are joined into those of the whole batch.

    >>> sp.from_iterable([(1, "a"), (2, "b")]).batch(2).collate().peek()
    [(tensor([1, 2]), ['a', 'b'])]
    """
    if (kind := info_of(pipe).kind) in (Kind.SHARDS, Kind.MEMBERS, Kind.SAMPLES):
        problem = f"it works on batches, but gets {kind.value}. Put .batch(n) before it."
        raise GraphError(problem, stage="collate")
    if fn is None:
        stage = ItemStage("collate", _collate_batch, only_reads=True, takes_columns=True)
        return add_stage(pipe, stage, kind=Kind.UNKNOWN, batched=True)
    call = with_current_epoch(checks.function("collate", fn))
    stage = ItemStage("collate", call, seeded=True, takes_rng=takes_rng(fn))
    return add_stage(pipe, stage, label_with_function("collate", fn), kind=Kind.UNKNOWN, batched=True)


def _collate_batch(items: Any) -> Any:
    if isinstance(items, Columns):
        if not has_cumulative_lengths(items.fields):
            return _collate_columns(items)
        others = Columns({name: column for name, column in items.fields.items() if name != "cu_seqlens"})
        return _collate_columns(others) | joined_lengths(items.fields["cu_seqlens"])
    if not isinstance(items, list) or not items:
        raise SampleError(f"expected a list of items, not {type(items).__name__}. Put .batch(n) before it.")
    if all(map(has_cumulative_lengths, items)):
        rows = [{name: value for name, value in row.items() if name != "cu_seqlens"} for row in items]
        return _collate(rows, "item") | joined_lengths([row["cu_seqlens"] for row in items])
    return _collate(items, "item")


def _collate_columns(batch: Columns) -> Any:
    """Collate a result of `join_columns`, whose arrays are stacked already."""
    collated = {}
    for name, column in batch.fields.items():
        try:
            collated[name] = _collate(column, "") if type(column) is list else _as_tensor(column)
        except BatchItemError:
            return _collate(list(batch), "item")  # this raises the error again, with the field's name
    return tuple(collated.values()) if batch.are_tuples else collated


def _as_tensor(stacked: Any) -> torch.Tensor:
    return stacked if isinstance(stacked, torch.Tensor) else torch.from_numpy(stacked)


def _collate(values: Sequence[Any], path: str) -> Any:
    """Merge the values that the items have in one place, which `path` names in errors, as in `item[0]`."""
    first = values[0]
    if isinstance(first, _LISTED):
        if not all(issubclass(kind, _LISTED) for kind in set(map(type, values))):
            _check_alike(values, path, "type", lambda value: type(value).__name__)
        return list(values)
    if isinstance(first, torch.Tensor | np.ndarray | np.generic):
        return _stack(values, path)
    if isinstance(first, int | float):
        kinds = set(map(type, values))
        if not all(issubclass(kind, int | float | np.number) for kind in kinds):
            _check_alike(values, path, "type", lambda value: type(value).__name__)
        has_floats = any(issubclass(kind, float | np.floating) for kind in kinds)
        dtype = np.float64 if has_floats else bool if kinds == {bool} else np.int64
        try:
            numbers = np.array(values, dtype)
        except OverflowError:
            index = max(range(len(values)), key=lambda at: abs(values[at]))
            raise BatchItemError(f"{path} is too large for 64 bits.", index) from None
        if has_floats and len(kinds) > 1:
            _check_whole_numbers(values, numbers, path)
        return torch.from_numpy(numbers)
    if isinstance(first, Mapping):
        _check_alike(values, path, "fields", lambda value: set(value) if isinstance(value, Mapping) else None)
        return {name: _collate_field(values, path, name) for name in first}
    if isinstance(first, tuple | list):
        if not set(map(type, values)) <= {tuple, list} or len(set(map(len, values))) > 1:
            _check_alike(values, path, "length", lambda v: len(v) if isinstance(v, tuple | list) else None)
        columns = [_collate(column, f"{path}[{at}]") for at, column in enumerate(zip(*values, strict=True))]
        return getattr(first, "_make", tuple)(columns)
    raise BatchItemError(
        f"{path} is a {type(first).__name__}, which cannot be stacked. Turn it into a tensor first. "
        'A pipe of your own can do that for images with decode("torchrgb8"), or pass a function to collate.'
    )


def _collate_field(values: Sequence[Any], path: str, name: Any) -> Any:
    """Collate one key of a list of dicts, and name that field in any error."""
    try:
        return _collate([value[name] for value in values], f"{path}[{name!r}]")
    except BatchItemError as error:
        if path == "item":  # only the keys of the outermost dict are a sample's fields
            error.field = str(name)
        raise


def _stack(values: Sequence[Any], path: str) -> Any:
    """Stack tensors or arrays into one tensor, in batch memory where possible.

    Arrays that do not hold numbers are returned as a list.
    """
    first = values[0]
    kinds = set(map(type, values))
    all_arrays = kinds == {np.ndarray}
    if not all_arrays or len({value.shape for value in values}) > 1:
        _check_alike(values, path, "shape", lambda value: getattr(value, "shape", None))
    if EncodedImages in kinds:
        _check_alike(values, path, "decoding", lambda value: str(getattr(value, "spec", "no device")))
        return torch.stack(list(values))
    if isinstance(first, torch.Tensor):
        tensors = [torch.as_tensor(value) for value in values]
        is_plain = type(first) is torch.Tensor and first.is_cpu and first.layout is torch.strided
        if not is_plain or any(tensor.requires_grad or tensor.dtype != first.dtype for tensor in tensors):
            return torch.stack(tensors)
        return torch.stack(tensors, out=batch_memory.empty((len(values), *first.shape), first.dtype))
    dtypes = {value.dtype for value in (values if all_arrays else map(np.asarray, values))}
    if any(dtype.kind not in "biufc" for dtype in dtypes):
        return list(values)
    # Promote types as torch does. NumPy would turn float32 and int32 into float64.
    floats = {dtype for dtype in dtypes if dtype.kind in "fc"}
    dtype = np.result_type(*(floats or dtypes)).newbyteorder("=")
    if dtype.kind == "f" and not floats:  # NumPy has no integer for both uint64 and a signed type
        dtype = np.dtype(np.uint64)
    out = batch_memory.empty_array((len(values), *first.shape), dtype)
    if first.ndim and first.size:
        np.concatenate(values, out=out.reshape(-1, *first.shape[1:]), casting="unsafe")
    else:
        out[...] = values
    if len(dtypes) > 1:
        _check_whole_numbers(values, out, path)
    return torch.from_numpy(out)


def _check_whole_numbers(values: Sequence[Any], stacked: Any, path: str) -> None:
    """Raise if the type that an item's neighbours have given the batch has changed its whole numbers."""
    for index, value in enumerate(map(np.asarray, values)):
        if (
            value.dtype.kind in "iu"
            and value.dtype != stacked.dtype
            and value.tolist() != stacked[index].tolist()
        ):
            raise BatchItemError(
                f"{path} has whole numbers that {stacked.dtype} cannot hold, and others in its batch need "
                "that type. Give the items one type.",
                index,
            )


def _check_alike(values: Sequence[Any], path: str, aspect: str, measure: Callable[[Any], Any]) -> None:
    """Raise an error if `measure` does not give the same result for all values.

    Of the first two values that differ, the error blames the one whose result is rarer in the batch.
    """
    measures = list(map(measure, values))
    for index, measured in enumerate(measures):
        if measured != measures[0]:
            odd, usual = (0, index) if measures.count(measured) > measures.count(measures[0]) else (index, 0)
            found, wanted = (_describe(measures[at], values[at]) for at in (odd, usual))
            raise BatchItemError(
                f"{path} differs in {aspect} from others in its batch: {found} against {wanted}. Make the "
                "items alike, or pass a function to collate.",
                odd,
            )


def _describe(measured: Any, value: Any) -> Any:
    """Return what an error shows of a measurement, or the value's type if it could not be measured."""
    if isinstance(measured, set):
        return sorted(measured, key=str)
    return f"a {type(value).__name__}" if measured is None else measured
