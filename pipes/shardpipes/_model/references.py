"""The forms of samples and tar members that are still in their shards.

The data of such an item is a store and the byte ranges of the fields, unless a class says otherwise.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from shardpipes._errors import ShardError, shown
from shardpipes._formats.catalog import FieldNames, unpack_record
from shardpipes._formats.registry import format_of
from shardpipes._io.remote_samples import RemoteSample
from shardpipes._io.stores import Store, read_small
from shardpipes._model.blocks import Items
from shardpipes._model.columns import Columns, Values, as_columns
from shardpipes._model.item import Deferred, Download, Form, Move, Origin, locate
from shardpipes._model.reference_table import Origins, forms_of, origins_of, records_of

_FEW = 7
"""Up to this many samples are read sooner one by one than together."""

_shown = lru_cache(maxsize=4096)(shown)


def labels(origin: Origin) -> dict[str, Any]:
    """The fields that a sample has besides its own, such as `__key__`, without the secrets in names."""
    if len(origin) == 2:
        return {"__key__": origin[1], "__url__": _shown(origin[0])}
    return {"__key__": origin[1], "__url__": _shown(origin[0]), "__source__": _shown(origin[2])}


def label_columns(origins: Sequence[Origin]) -> dict[str, list[Any]] | None:
    """The same fields of several samples as columns, or `None` if only some are from a mixture."""
    if type(origins) is not Origins:
        columns = as_columns(list(map(labels, origins)))
        return columns and columns.fields  # type: ignore[return-value]
    names = origins.names.items()
    fields = {"__key__": origins.keys, "__url__": origins.each({at: _shown(one.url) for at, one in names})}
    if not (sources := {at: _shown(one.source) for at, one in names if one.source is not None}):
        return fields
    return fields | {"__source__": origins.each(sources)} if len(sources) == len(names) else None


class StoredSample(Deferred):
    may_be_spooled = True

    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, Any]:
        store, fields = data
        sample = labels(origin)
        try:
            sample.update(zip(fields, store.read_fields(fields.values()), strict=False))
        except ShardError as error:
            locate(error, format_of(origin[0]).stage_name, origin)
            raise
        return sample

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Mapping[str, Any]:
        return ReadOnlySample(labels(origin), origin, *data)

    @staticmethod
    def downloads(origin: Origin, data: Any) -> list[tuple[Download, Origin]]:
        return [(data[0], origin)] if type(data[0]) is RemoteSample else []

    @classmethod
    def detached(cls, data: Any, move: Move) -> tuple[Form, Any]:
        return cls, (move(data[0], data[1].values()), data[1])


@dataclass(eq=False, slots=True)
class PackedSample:
    """The form that one file's samples share if they have the same fields. The data is a catalog's record."""

    store: Store
    names: FieldNames

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedSample, (self.store, self.names)

    def load(self, origin: Origin, data: Any) -> dict[str, Any]:
        return StoredSample.load(origin, (self.store, unpack_record(self.names, data)))

    def load_all(self, items: Items) -> Values:
        return (self._load_alike(items) if len(items) > _FEW else None) or Deferred.load_all(items)

    def _load_alike(self, items: Items) -> Columns | None:
        """Read small samples that have the same fields with one call each, or give `None` for any others."""
        forms, which = forms_of(items)
        if not all(type(form) is PackedSample and form.names == self.names for form in forms):
            return None
        # The records of an index are longer than others.
        if (records := records_of(items)) is None or (fields := label_columns(origins_of(items))) is None:
            return None
        places = records.reshape(len(records), len(self.names), -1)
        if (columns := read_small([form.store for form in forms], which, places)) is None:
            return None
        return Columns(fields | dict(zip(self.names, columns, strict=True)))

    def view(self, origin: Origin, data: Any) -> Mapping[str, Any]:
        return StoredSample.view(origin, (self.store, unpack_record(self.names, data)))

    def downloads(self, origin: Origin, data: Any) -> list[tuple[Download, Origin]]:
        return []

    def detached(self, data: Any, move: Move) -> tuple[Form, Any]:
        return StoredSample.detached((self.store, unpack_record(self.names, data)), move)


class RemoteRecord(Deferred):
    """A sample of an indexed remote shard. The data is its store, its field names and its record."""

    may_be_spooled = True

    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, Any]:
        return StoredSample.load(origin, (data[0], unpack_record(*data[1:])))

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Mapping[str, Any]:
        return StoredSample.view(origin, (data[0], unpack_record(*data[1:])))

    downloads = staticmethod(StoredSample.downloads)

    @classmethod
    def detached(cls, data: Any, move: Move) -> tuple[Form, Any]:
        return StoredSample.detached((data[0], unpack_record(*data[1:])), move)


class StoredMember(Deferred):
    may_be_spooled = True

    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, Any]:
        return dict(StoredMember.view(origin, data))

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Mapping[str, Any]:
        known = {"__url__": _shown(origin[0]), "name": origin[1]}
        return ReadOnlySample(known, origin, data[0], {"data": data[1]})

    @classmethod
    def detached(cls, data: Any, move: Move) -> tuple[Form, Any]:
        return cls, (move(data[0], [data[1]]), data[1])


class ReadOnlySample(Mapping[str, Any]):
    """A sample that reads each field when it is first asked for."""

    def __init__(self, known: dict[str, Any], origin: Origin, store: Any, fields: dict[str, Any]) -> None:
        self._names = [*known, *fields]
        self._known = known
        self._origin = origin
        self._store = store
        self._fields = fields

    def __getitem__(self, field: str) -> Any:
        if field not in self._known:
            one = StoredSample.load(self._origin, (self._store, {field: self._fields[field]}))
            self._known[field] = one[field]
        return self._known[field]

    def __contains__(self, field: object) -> bool:
        return field in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __repr__(self) -> str:
        return f"<{self._origin[1]!r} with fields {list(self._fields)}>"
