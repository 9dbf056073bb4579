"""Items whose value is a list: batches of other items, and batches of rows that a program has made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, islice, repeat
from operator import getitem
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes._model.blocks import ItemArray, Items, joined, merged_arrays, taken
from shardpipes._model.columns import Columns, join_columns, join_rows, owns_its_arrays
from shardpipes._model.item import Composite, Download, Form, Item, Origin, load, load_all
from shardpipes._model.keyed_random import mix
from shardpipes._model.reference_table import References, forms_of, origins_of


@dataclass(eq=False)
class Chunk:
    """The values that a program has made of several items, which have left the worker in one piece."""

    form: Form | None
    data: Any
    feeds_a_batch: bool
    """Whether the plan has made it for the `batch` that comes next, which then leaves it in one piece."""
    is_stacked: bool
    """Whether they are `Columns` that have no arrays but stacked ones."""
    lengths: list[int] | None
    """Their lengths, if they are `JoinedDocuments`."""

    @cached_property
    def values(self) -> list[Any]:
        values = load((0, None, self.form, self.data))
        return list(values if self.lengths is None else values.each())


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

    @classmethod
    def woven(cls, parts: Sequence[ChunkRows], places: Sequence[Any], count: int) -> Items:
        owners = merged_arrays([np.full(len(part), at) for at, part in enumerate(parts)], places, count)
        return WovenRows(parts, owners)


@dataclass(eq=False)
class WovenRows(ItemArray):
    """The rows of several chunks, which take turns, as those of a rank's lanes do."""

    parts: Sequence[ChunkRows]
    owners: NDArray[np.intp]
    """The part that gives each item."""

    def __len__(self) -> int:
        return len(self.owners)

    def __iter__(self) -> Iterator[Item]:
        return map(next, map(list(map(iter, self.parts)).__getitem__, self.owners.tolist()))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not slice:
            owner = self.owners[index]
            return self.parts[owner][np.count_nonzero(self.owners[:index] == owner)]
        start, stop, step = index.indices(len(self))
        if step != 1:
            return list(self)[index]
        starts, stops = (np.bincount(self.owners[:end], minlength=len(self.parts)) for end in (start, stop))
        return WovenRows(list(map(getitem, self.parts, map(slice, starts, stops))), self.owners[index])


def list_item(items: Items) -> Item:
    """Combine items into one item, whose value is the list of their values."""
    members = items if type(items) is References else list(items)
    return mix(members[0][0]), origins_of(members), _ListOfItems, members


def make_batch(runs: list[Any]) -> Item:
    """Make one item of several runs of items. Rows of chunks are not taken out of their chunks."""
    parts = [part for run in runs for part in (run.parts if type(run) is WovenRows else [run]) if len(part)]
    if not all(type(part) is ChunkRows and part.chunk.feeds_a_batch for part in parts):
        return list_item(joined(runs))
    order = _order_of_parts(runs) if WovenRows in map(type, runs) else None
    first = 0 if order is None else order[0]
    uid = mix(next(islice(chain.from_iterable(part.uids for part in parts), first, None)))
    origins = joined([part.origins for part in parts])
    form = ColumnsOfChunks if all(part.chunk.is_stacked for part in parts) else RowsOfChunks
    slices = (slice(part.rows.start, part.rows.stop, part.rows.step) for part in parts)
    data = [(uid, rows, part.chunk.form, part.chunk.data) for part, rows in zip(parts, slices, strict=True)]
    if order is None:
        return uid, origins, form, data
    return uid, taken(origins, order), _Reordered, [(uid, None, form, data), (uid, None, None, order)]


def _order_of_parts(runs: list[Any]) -> NDArray[np.intp]:
    """Return where each item of the runs is, when all their parts are laid end to end."""
    owners, parts = [], 0
    for run in runs:
        owners.append(parts + (run.owners if type(run) is WovenRows else np.zeros(len(run), np.intp)))
        parts += len(run.parts) if type(run) is WovenRows else 1
    return np.concatenate(owners).argsort(kind="stable").argsort()


def load_for_collating(item: Item) -> Any:
    """Load a batch, as stacked columns if the form of its members can make those."""
    _, _, form, members = item
    load_columns = getattr(members[0][2], "load_columns", None) if form is _ListOfItems else None
    return (load_columns and load_columns(members)) or load(item)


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
        if type(data) is References and not any(getattr(f, "may_download", False) for f in forms_of(data)[0]):
            return []
        return Composite.downloads(origin, data)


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


class _Reordered(Composite):
    """The form of a batch whose data is another batch, and the order in which to take its rows."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        rows, order = map(load, data)
        if isinstance(rows, Columns) and set(map(type, rows.fields.values())) <= {
            list,
            np.ndarray,
            torch.Tensor,
        }:
            return rows.taken(order)
        return taken(list(rows), order)
