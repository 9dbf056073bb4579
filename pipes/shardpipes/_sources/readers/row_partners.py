"""For `join`: finding the row that has the same number in a parallel file."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from shardpipes._errors import PipeError, SampleError, ShardError, shown
from shardpipes._formats.registry import format_of
from shardpipes._formats.routes import ReadOptions
from shardpipes._formats.rows.row_format import RowFormat
from shardpipes._io.urls import Shard
from shardpipes._model.blocks import Cursor
from shardpipes._model.columns import Values
from shardpipes._model.item import Composite, Deferred, Item, Origin, load, load_all
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._order.interleave import cursor_over
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._sources.readers.row_reader import RowReader
from shardpipes._sources.readers.shard_log import ShardLog

_MOST_ROWS_PASSED_OVER = 1024


@dataclass(eq=False)
class _Place:
    """Where a partner file is being read. There is one for each open section of the pipe's own file."""

    url: str
    next_row: int
    rows: Cursor


class RowPartners:
    def __init__(
        self, node: Node, context: Context, options: ReadOptions, prefix: str, most_open: int
    ) -> None:
        self._run, self._log = context.run, ShardLog(node, context, None)
        self._options, self._prefix, self._most_open = options, prefix, most_open
        self._readers: dict[RowFormat, RowReader] = {}
        self._places: list[_Place] = []
        """The one that was used last is at the end."""

    def joined(self, item: Item, partner: Shard) -> Item:
        place = self._place_for(partner, number := int(item[1][1].rpartition("/")[2]))
        deque(place.rows.first(number - place.next_row), maxlen=0)
        rows = [items[0] for items, _ in place.rows.first(1)]
        place.next_row = number + 1
        if not rows:
            problem = (
                f"its partner {shown(partner.url)!r} has fewer rows, so they cannot be paired row by row."
            )
            raise ShardError(problem, stage="join", url=item[1][0])
        return *item[:2], _JoinedRows, (item, rows[0], (0, None, None, self._prefix))

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _place_for(self, partner: Shard, number: int) -> _Place:
        near = [
            one
            for one in self._places
            if one.url == partner.url and 0 <= number - one.next_row <= _MOST_ROWS_PASSED_OVER
        ]
        if near:
            self._places.remove(place := max(near, key=lambda one: one.next_row))
        else:
            pages = self._reader_for(partner).start(0, ShardSlice(partner), number).pages
            place = _Place(partner.url, number, cursor_over(pages))
        self._places = [*self._places[-self._most_open :], place]
        return place

    def _reader_for(self, partner: Shard) -> RowReader:
        row_format = format_of(partner.url)
        assert isinstance(row_format, RowFormat)
        if row_format not in self._readers:
            self._readers[row_format] = RowReader(
                row_format, self._options, self._run, self._log, has_long_keys=True
            )
        return self._readers[row_format]


class _JoinedRows(Composite):
    """Its data is the row's own item, its partner's, and an item that has the prefix."""

    may_be_spooled = True

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        return _merged(origin, *map(load, data))

    @staticmethod
    def load_all(items: Sequence[Item]) -> Values:
        if all(item[2] is _JoinedRows for item in items):
            with suppress(PipeError):  # loading them one by one shows which is at fault
                parts = map(load_all, map(list, zip(*[item[3] for item in items], strict=True)))
                return list(map(_merged, [item[1] for item in items], *parts))
        return Deferred.load_all(items)

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Any:
        return MappingProxyType(row) if type(row := cls.load(origin, data)) is dict else row

    @classmethod
    def view_all(cls, items: Sequence[Item]) -> list[Any]:
        return [MappingProxyType(row) if type(row) is dict else row for row in cls.load_all(items)]


def _merged(origin: Origin, own: Any, other: dict[str, Any], prefix: str) -> Any:
    """Fields that both rows have, such as an `id`, show whether the two files are in the same order."""
    if type(own) is not dict:  # a broken row, which a later step skips
        return own
    url, added = other["__url__"], {name: value for name, value in other.items() if name[:2] != "__"}
    for name in sorted(own.keys() & (added.keys() & {"id"} if prefix else added.keys())):
        if not _are_equal(own[name], added[name]):
            raise SampleError(
                f"it is {own[name]!r:.40} here, and {added[name]!r:.40} in the same row of {shown(url)!r}. "
                'Both files must have one order. If this field may differ, pass prefix="extra.".',
                stage="join",
                url=origin[0],
                key=origin[1],
                field=name,
            )
    return own | {prefix + name: value for name, value in added.items()}


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    return bool(one == other) or (one != one and other != other)
