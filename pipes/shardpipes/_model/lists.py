"""Items whose value is a list: batches of other items, and batches of rows that workers have made."""

from __future__ import annotations

from itertools import compress
from operator import itemgetter
from typing import Any

from shardpipes._model.columns import join_columns, join_rows, owns_its_arrays
from shardpipes._model.item import Composite, Item, Origin, load, load_all
from shardpipes._model.keyed_random import mix
from shardpipes._model.packed_references import as_item, lazy_batch, unpack_references


def list_item(items: list[Item]) -> Item:
    """Combine items into one item, whose value is the list of their values."""
    return mix(items[0][0]), list(map(itemgetter(1), items)), _ListOfItems, items


def make_batch(members: list[Any]) -> Item:
    """Make a batch of items, packed references, or both. If all are packed, they are unpacked only later."""
    kinds = set(map(type, members))
    if kinds == {bytes}:
        origins, items = lazy_batch(members)
        first_uid, _, _, _ = unpack_references(members[0])[0]
        return mix(first_uid), origins, _ListOfItems, items
    if bytes in kinds:
        members = list(map(as_item, members))
    return list_item(members)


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
