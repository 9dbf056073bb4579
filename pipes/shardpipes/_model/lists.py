"""Items whose value is a list: batches of other items, and batches of rows that a program has made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, repeat
from typing import Any

from shardpipes._model.blocks import ItemArray, Items, joined
from shardpipes._model.columns import join_columns, join_rows, owns_its_arrays
from shardpipes._model.item import Composite, Download, Form, Item, Origin, load, load_all
from shardpipes._model.keyed_random import mix
from shardpipes._model.reference_table import References, origins_of


@dataclass(eq=False)
class Chunk:
    """The values that a program has made of several items, which have left the worker in one piece."""

    form: Form | None
    data: Any
    feeds_a_batch: bool
    """Whether the plan has made it for the `batch` that comes next, which then leaves it in one piece."""
    is_stacked: bool
    """Whether they are `Columns` that have no arrays but stacked ones."""

    @cached_property
    def values(self) -> list[Any]:
        return list(load((0, None, self.form, self.data)))


@dataclass(eq=False)
class ChunkRows(ItemArray):
    """Neighbouring items whose values are in one chunk."""

    chunk: Chunk
    rows: range
    uids: list[int]
    origins: Sequence[Origin]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Item]:
        return zip(self.uids, self.origins, repeat(None), map(self.chunk.values.__getitem__, self.rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return ChunkRows(self.chunk, self.rows[index], self.uids[index], self.origins[index])
        return self.uids[index], self.origins[index], None, self.chunk.values[self.rows[index]]


def list_item(items: Items) -> Item:
    """Combine items into one item, whose value is the list of their values."""
    members = items if type(items) is References else list(items)
    return mix(members[0][0]), origins_of(members), _ListOfItems, members


def make_batch(parts: list[Any]) -> Item:
    """Make one item of several runs of items. Rows of chunks are not taken out of their chunks."""
    if not all(type(part) is ChunkRows and part.chunk.feeds_a_batch for part in parts):
        return list_item(joined(parts))
    uid, origins = mix(parts[0].uids[0]), joined([part.origins for part in parts])
    form = ColumnsOfChunks if all(part.chunk.is_stacked for part in parts) else RowsOfChunks
    slices = (slice(part.rows.start, part.rows.stop, part.rows.step) for part in parts)
    data = [(uid, rows, part.chunk.form, part.chunk.data) for part, rows in zip(parts, slices, strict=True)]
    return uid, origins, form, data


def keeping_members(batch: Item, is_kept: list[bool]) -> Item | None:
    """Return a batch with only some of its members, or `None` if there are none."""
    uid, origins, form, data = batch
    form, members = (form, data) if form is _ListOfItems else (None, load(batch))
    kept = list(compress(members, is_kept))
    return (uid, list(compress(origins, is_kept)), form, kept) if kept else None


class _ListOfItems(Composite):
    """The form of a batch, which loads as the list of its items' values."""

    @staticmethod
    def load(origin: Origin, data: Any) -> list[Any]:
        return list(load_all(data))

    @staticmethod
    def downloads(origin: Origin, data: Any) -> list[tuple[Download, Origin]]:
        return [] if type(data) is References else Composite.downloads(origin, data)


class RowsOfChunks(Composite):
    """The form of a batch that is cut from the results of chunks.

    Its data has an item for each chunk. That item's value is all the rows that the chunk has given, and in
    the place of an origin it has the slice of them that belongs to this batch.
    """

    @staticmethod
    def load(origin: Origin, data: Any) -> list[Any]:
        return join_rows([load(part)[part[1]] for part in data])


class ColumnsOfChunks(RowsOfChunks):
    """The same, where each chunk has given stacked columns and `collate` is about to get the batch."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        borrowed = [
            (value if form is None else form.borrow(None, value))[rows] for _, rows, form, value in data
        ]
        joined = join_columns(borrowed)
        return joined if joined is not None and owns_its_arrays(joined) else RowsOfChunks.load(origin, data)
