"""The form of the rows of text, Parquet and token files that are still in their stores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import SampleError, ShardError
from shardpipes._formats.rows.partitions import partitions_of
from shardpipes._formats.rows.row_format import UNREADABLE, Block, Records, RowFormat, Rows, UnreadableRows
from shardpipes._formats.tokens.dtypes import WIDTHS
from shardpipes._io.remote_samples import PartOfSample, RemoteSample, RemoteSamples
from shardpipes._io.stores import LocalFile, Store
from shardpipes._model.blocks import Items
from shardpipes._model.columns import Columns, Values, as_columns
from shardpipes._model.item import Deferred, Download, Form, Move, Origin, locate
from shardpipes._model.reference_table import (
    Heading,
    Names,
    References,
    forms_of,
    origins_of,
    records_of,
    urls_of,
)
from shardpipes._model.references import label_columns, labels

_FIRST = np.zeros(1, np.intp)
_FETCHED_TOGETHER = 64 << 10
_WIDTHS = np.array([WIDTHS.get(code, 0) for code in range(max(WIDTHS) + 1)])


class BrokenRow(NamedTuple):
    """The value of a row that cannot be parsed, where a later step is to skip it."""

    error: SampleError


def references_to(
    block: Block, row_format: RowFormat, names: Names, first_uid: int, remote: RemoteSamples | None = None
) -> References:
    """Return the rows of a block. If they are still `remote`, neighbours share a store."""
    stores: Iterable[Any] = [block.contents]
    which: Any = 0
    if remote is not None:
        offsets, sizes, _ = block.records.T
        _, firsts, which = np.unique(offsets // _FETCHED_TOGETHER, return_index=True, return_inverse=True)
        ends = np.maximum.reduceat(offsets + sizes, firsts)
        stores = remote.of_page(np.stack([offsets[firsts], ends - offsets[firsts]], 1), np.ones_like(firsts))
    names = names._replace(record_length=3)
    headings = [Heading(names, StoredRows(row_format, store)) for store in stores]
    return References.of_shard(headings, which, first_uid, block.numbers, block.records)


def places_of_tokens(items: References) -> tuple[list[Any], list[int], list[int], list[int]] | None:
    """If the items are all documents of token files, return the four parts of their places as columns."""
    forms, which = forms_of(items)
    if not all(type(form) is StoredRows and form.row_format.holds_tokens for form in forms):
        return None
    offsets, sizes, codes = cast(Records, records_of(items)).T
    stores, widths = [form.store for form in forms], _WIDTHS[codes]
    firsts, counts = (offsets // widths).tolist(), (sizes // widths).tolist()
    return list(map(stores.__getitem__, which.tolist())), firsts, counts, codes.tolist()


@dataclass(eq=False, slots=True)
class StoredRows:
    """The form that the rows of one store share. An item's data is the bytes of the row's record."""

    row_format: RowFormat
    store: Store

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRows, (self.row_format, self.store)

    @property
    def may_be_spooled(self) -> bool:
        return type(self.store) is not LocalFile

    @property
    def may_download(self) -> bool:
        return type(self.store) is RemoteSample

    def load(self, origin: Origin, data: bytes) -> Any:
        try:
            [sample] = _samples(self.row_format, [origin], [self.store], _FIRST, _record_in(data))
        except ShardError as error:
            locate(error, self.row_format.stage_name, origin)
            raise
        except UNREADABLE as error:
            broken = SampleError(f"{self.row_format.unit} {_record_in(data)[0, 2]:,} cannot be read: {error}")
            locate(broken, self.row_format.stage_name, origin)
            if self.row_format.skips_bad_samples:
                return BrokenRow(broken)
            raise broken from None
        return sample

    def load_all(self, items: Items) -> Values:
        forms, which = forms_of(items)
        if all(type(form) is StoredRows and form.row_format == self.row_format for form in forms):
            with suppress(ShardError, *UNREADABLE):  # loading them one by one shows which is at fault
                stores = [form.store for form in forms]
                return _samples(self.row_format, origins_of(items), stores, which, records_of(items))
        return Deferred.load_all(items)

    def view(self, origin: Origin, data: bytes) -> Any:
        return _read_only(self.load(origin, data))

    def view_all(self, items: Items) -> list[Any] | None:
        are_rows = set(map(type, forms_of(items)[0])) == {StoredRows}
        return list(map(_read_only, self.load_all(items))) if are_rows else None

    def downloads(self, origin: Origin, data: bytes) -> list[tuple[Download, Origin]]:
        if type(self.store) is not RemoteSample:
            return []
        return [(PartOfSample(self.store, int(_record_in(data)[0, 1])), origin)]

    def detached(self, data: bytes, move: Move) -> tuple[Form, Any]:
        [[place, size, _]] = _record_in(data).tolist()
        moved = self.store if type(self.store) is UnreadableRows else move(self.store, [(place, size)])
        return self if moved is self.store else StoredRows(self.row_format, moved), data


def _record_in(data: bytes) -> Records:
    return np.frombuffer(data, np.int64)[None]


def _read_only(sample: Any) -> Any:
    return MappingProxyType(sample) if type(sample) is dict else sample


def _samples(
    row_format: RowFormat,
    origins: Sequence[Origin],
    stores: Sequence[Store],
    which: NDArray[np.intp],
    records: Any,
) -> Values:
    rows = row_format.read_rows(stores, which, records)
    if any(map(partitions_of, urls_of(origins))):
        rows = _with_partitions(rows, origins, row_format)
    if isinstance(rows, list) and len(rows) > 1 and (columns := as_columns(rows)) is not None:
        rows = columns.fields
    if isinstance(rows, dict) and (fields := label_columns(origins)) is not None:
        return Columns(_with_fields(fields, rows))
    return list(map(_with_fields, map(labels, origins), _one_by_one(rows, len(origins))))


def _one_by_one(rows: Rows, count: int) -> list[dict[str, Any]]:
    if isinstance(rows, list):
        return rows
    return [{name: column[at] for name, column in rows.items()} for at in range(count)]


def _with_partitions(rows: Rows, origins: Sequence[Origin], row_format: RowFormat) -> Rows:
    """Add the columns of each row's folders that have been asked for, unless the row has them itself."""
    rows = _one_by_one(rows, len(origins))
    for row, (url, *_) in zip(rows, origins, strict=True):
        for name, value in partitions_of(url).items():
            if row_format.columns is None or name in row_format.named_columns:
                row.setdefault(name, value)
    return rows


def _with_fields(own: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Add a row's fields to its labels. One that is named as a label is kept as `__row_key__` or the like."""
    if len(sample := own | fields) == len(own) + len(fields):
        return sample
    return own | {f"__row_{name[2:]}" if name in own else name: value for name, value in fields.items()}
