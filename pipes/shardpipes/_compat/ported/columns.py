"""Stages that rearrange the columns of an item, which is a tuple, a list or a dict."""

from __future__ import annotations

import builtins
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

from shardpipes._errors import SampleError
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage


def drop(datapipe: Pipe, indices: Hashable | list[Hashable]) -> Pipe:
    """Take the columns with these positions or keys out of each item."""
    return add_stage(datapipe, ItemStage("drop", partial(_selected, _as_list(indices), False)))


def slice(datapipe: Pipe, index: Any, stop: int | None = None, step: int | None = None) -> Pipe:
    """Keep the columns `index:stop:step` of each item, or those in the list `index`."""
    return add_stage(datapipe, ItemStage("slice", partial(_sliced, builtins.slice(index, stop, step))))


def _as_list(indices: Any) -> list[Any]:
    return indices if isinstance(indices, list) else [indices]


def _sliced(bounds: builtins.slice, item: Any) -> Any:
    if isinstance(bounds.start, list) or (isinstance(item, dict) and bounds.start in item):
        return _selected(_as_list(bounds.start), True, item)
    if isinstance(item, tuple | list):
        return item[bounds]
    raise SampleError(f"an item of type {type(item).__name__} has no such columns.")


def _selected(indices: list[Any], keeps_them: bool, item: Any) -> Any:
    if not isinstance(item, tuple | list | dict):
        raise SampleError(f"an item of type {type(item).__name__} has no columns.")
    columns = _columns_of(item, indices if keeps_them else [])  # a column to drop may be absent
    kept = {index: value for index, value in columns.items() if (index in indices) == keeps_them}
    return kept if isinstance(item, dict) else _sequence_like(item)(kept.values())


def _columns_of(item: Any, named: list[Any]) -> dict[Any, Any]:
    columns = item if isinstance(item, dict) else dict(enumerate(item))
    if missing := [index for index in named if index not in columns]:
        raise SampleError(f"an item has no column {missing[0]!r}.")
    return columns


def _sequence_like(item: Any) -> Callable[[Iterable[Any]], Any]:
    return tuple if isinstance(item, tuple) else list


def flatten(datapipe: Pipe, indices: Hashable | list[Hashable] | None = None) -> Pipe:
    """Replace the columns that are nested with their parts, by one level. `indices` chooses the columns."""
    # torchdata takes the position 0, unless it is in a list, to mean all columns.
    return add_stage(datapipe, ItemStage("flatten", partial(_flattened, _as_list(indices or []))))


def _flattened(indices: list[Any], item: Any) -> Any:
    columns = _columns_of(item, indices)
    nested = dict if isinstance(item, dict) else list | tuple
    chosen = {index for index in indices or columns if isinstance(columns.get(index), nested)}
    if not isinstance(item, dict):
        parts = (value if index in chosen else [value] for index, value in columns.items())
        return _sequence_like(item)(value for part in parts for value in part)
    flat = {}
    for index, value in columns.items():
        for key, inner in value.items() if index in chosen else [(index, value)]:
            if key in flat:
                raise SampleError(f"an item has the key {key!r} twice, and would lose one of its values.")
            flat[key] = inner
    return flat


def rows2columnar(source_datapipe: Pipe, column_names: list[str] | None = None) -> Pipe:
    """Turn each batch of rows into a dict of lists. Rows that are lists need `column_names`."""
    return add_stage(source_datapipe, ItemStage("rows2columnar", partial(_columnar, column_names or [])))


def _columnar(names: list[str], rows: list[Any]) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for row in rows:
        if not isinstance(row, dict) and len(row) > len(names):
            raise SampleError(f"a row has {len(row)} columns, and column_names has {len(names)}.")
        named = (
            {name: row[name] for name in names or row}
            if isinstance(row, dict)
            else zip(names, row, strict=False)
        )
        for name, value in dict(named).items():
            columns[name].append(value)
    return columns
