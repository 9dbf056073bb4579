"""Turning columns of Arrow into Python values, of which each follows from its own row alone."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from shardpipes._codecs.files import stored_files
from shardpipes._codecs.json_values import as_array, check_nesting, too_deep
from shardpipes._errors import import_extra


@cache
def arrow() -> Any:
    """Return the `pyarrow` package, with its Parquet reader imported."""
    import_extra("pyarrow.parquet", "parquet")
    return import_extra("pyarrow", "parquet")


def values_of(column: Any, *, arrays: bool) -> list[Any]:
    """Return a column's values. With `arrays`, lists of numbers that have no nulls become NumPy arrays."""
    kind = column.type
    if arrays and _is_json(kind):
        return list(map(as_array, _values(column)))
    if arrays and _extension_name(kind) == "arrow.fixed_shape_tensor":
        return [
            column[at].to_numpy().copy() if isinstance(flat, np.ndarray) else flat
            for at, flat in enumerate(_arrays(column.storage))
        ]
    if _is_foreign(kind):
        return values_of(column.storage, arrays=arrays)
    return _arrays(column) if arrays and _holds_numbers(kind) else _values(column)


def single_values(column: Any, *, arrays: bool) -> Callable[[int], Any] | None:
    """For text, bytes, numbers or lists of numbers without nulls, return a function that gives a row's value.

    It reads Arrow's buffers itself, which takes a tenth of the time that slicing the column does.
    """
    pa, kind = arrow(), column.type
    if column.null_count:
        return None
    if _is_plain_number(kind):
        return column.to_numpy().item  # type: ignore[no-any-return]
    if _is_list(kind) and _is_plain_number(kind.value_type) and not (items := column.flatten()).null_count:
        numbers, stops = items.to_numpy(), memoryview(np.r_[0, column.value_lengths().to_numpy()].cumsum())
        make: Any = np.ndarray.copy if arrays else np.ndarray.tolist
        return lambda row: make(numbers[stops[row] : stops[row + 1]])
    is_text, is_large = (
        kind in (pa.string(), pa.large_string()),
        kind in (pa.large_string(), pa.large_binary()),
    )
    if not (is_text or is_large or kind == pa.binary()):
        return None
    _, ends, contents = column.buffers()
    offsets, data = (
        memoryview(ends).cast("q" if is_large else "i")[column.offset :],
        memoryview(contents or b""),
    )
    if is_text:
        return lambda row: str(data[offsets[row] : offsets[row + 1]], "utf-8")
    return lambda row: data[offsets[row] : offsets[row + 1]].tobytes()


def _values(column: Any) -> list[Any]:
    kind, types = column.type, arrow().types
    if not _needs_conversion(kind):
        values: list[Any] = column.to_pylist()
        return values
    if _is_file(kind):
        return list(map(stored_files, column.to_pylist()))
    if _is_json(kind):
        return _parsed(column.storage.to_pylist())
    if _is_foreign(kind):
        return _values(column.storage)
    if _has_nanoseconds(kind):
        return _times(column)
    if types.is_struct(kind):
        rows = zip(column.is_valid().to_pylist(), *map(_values, column.flatten()), strict=True)
        return [dict(zip(kind.names, parts, strict=True)) if is_valid else None for is_valid, *parts in rows]
    if types.is_map(kind):
        entries = _values(column.cast(arrow().list_(kind.field(0))))
        return [row and [tuple(entry.values()) for entry in row] for row in entries]
    items = iter(_values(column.flatten()))
    return [
        None if size is None else list(islice(items, size)) for size in column.value_lengths().to_pylist()
    ]


def _arrays(column: Any) -> list[Any]:
    """Make an array of each row of a column of lists, unless it has a null or lists of several lengths."""
    items, sizes = column.flatten(), column.value_lengths().to_pylist()
    stops = np.cumsum([size or 0 for size in sizes]).tolist()
    spans = [
        None if size is None else slice(stop - size, stop) for size, stop in zip(sizes, stops, strict=True)
    ]
    if _is_list(items.type):
        inner = _arrays(items)
        rows = [span and _stacked(inner[span]) for span in spans]
    elif items.null_count:
        rows = [
            span and (None if items[span].null_count else items[span].to_numpy().copy()) for span in spans
        ]
    else:
        numbers = items.to_numpy()
        rows = [span and numbers[span].copy() for span in spans]
    return [column[at].as_py() if row is None else row for at, row in enumerate(rows)]


def _stacked(parts: list[Any]) -> Any:
    are_alike = set(map(type, parts)) == {np.ndarray} and len({part.shape for part in parts}) == 1
    return np.stack(parts) if are_alike else None


def _parsed(texts: list[str | None]) -> list[Any]:
    try:
        values = [None if text is None else json.loads(text) for text in texts]
    except RecursionError:
        raise too_deep() from None
    check_nesting(values)
    return values


def _times(column: Any) -> list[Any]:
    """Without pandas, pyarrow refuses a time that has nanoseconds. NumPy's types can hold it."""
    exact: Any = np.datetime64 if arrow().types.is_timestamp(column.type) else np.timedelta64
    values = []
    for time in column:
        try:
            values.append(time.as_py())
        except ValueError:
            values.append(exact(time.value, "ns"))
    return values


def _needs_conversion(kind: Any) -> bool:
    """Whether `to_pylist` is not enough for this type, or for one within it."""
    if _is_file(kind) or _is_json(kind) or _is_foreign(kind) or _has_nanoseconds(kind):
        return True
    return any(_needs_conversion(kind.field(at).type) for at in range(kind.num_fields))


def _is_file(kind: Any) -> bool:
    pa = arrow()
    has_the_names = pa.types.is_struct(kind) and sorted(kind.names) == ["bytes", "path"]
    return has_the_names and kind.field("bytes").type in (pa.binary(), pa.large_binary())


def _extension_name(kind: Any) -> str:
    return getattr(kind, "extension_name", "")


def _is_json(kind: Any) -> bool:
    return _extension_name(kind) == "arrow.json"


def _is_foreign(kind: Any) -> bool:
    """Whether another library defines the type. A process that has not imported that sees its storage."""
    return _extension_name(kind).partition(".")[0] not in ("", "arrow")


def _has_nanoseconds(kind: Any) -> bool:
    return getattr(kind, "unit", None) == "ns"


def _is_plain_number(kind: Any) -> bool:
    return bool(arrow().types.is_integer(kind) or kind in (arrow().float32(), arrow().float64()))


def _is_list(kind: Any) -> bool:
    pa = arrow()
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
    return type(kind) in lists


def _holds_numbers(kind: Any) -> bool:
    if not _is_list(kind):
        return False
    item, types = kind.value_type, arrow().types
    return bool(types.is_integer(item) or types.is_floating(item) or _holds_numbers(item))
