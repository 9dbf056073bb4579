"""References to samples as the rows of one array of numbers, which is how they go from a reader to a worker.

Such an array is interleaved, shuffled and cut into batches by NumPy, and a worker reads its columns. A row
has the number of its heading, its uid, its number in the shard, its record and the bytes of its key. Rows
that need less than the array's width end in zeros.

A *heading* has all that the samples of one store share. A second array has each row's heading itself, so
Python's reference counts keep a segment of the spool for exactly as long as some row needs it.
"""

from __future__ import annotations

import itertools
import pickle
from collections import UserList
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._model.blocks import ItemArray, Items, Positions, merged_arrays
from shardpipes._model.item import Excluded, Form, Item, Origin
from shardpipes._model.keyed_random import MASK, mixed

Table: TypeAlias = NDArray[np.int64]
_HEADING, _UID, _NUMBER, _RECORD = range(4)


class Names(NamedTuple):
    """What makes an origin of a row of the table."""

    url: str
    source: str | None
    key_prefix: str = ""
    """If this is set, a key is this and the sample's number. Otherwise the row has the key's bytes."""
    record_length: int = 0

    def origin(self, key: str) -> Origin:
        return (self.url, key) if self.source is None else (self.url, key, self.source)

    def key_in(self, row: Table) -> str:
        if self.key_prefix:
            return f"{self.key_prefix}{row[_NUMBER]}"
        return _text(row[_RECORD + self.record_length :].tobytes().rstrip(b"\0"))


@dataclass(eq=False)
class Heading:
    names: Names
    form: Form
    excluded_as: str | None = None
    """The data of a placeholder, which has a heading to itself."""
    number: int = field(default_factory=itertools.count().__next__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_heading, self._pickled

    @cached_property
    def _pickled(self) -> tuple[bytes]:
        """Many tasks need one heading, so it is pickled only once."""
        return (pickle.dumps((self.names[:], self.form, self.excluded_as, self.number)),)


class Origins(UserList[Origin]):
    """The origins of some references. They keep no store, and become tuples only if they are looked at."""

    def __init__(self, table: Table, names: dict[int, Names]) -> None:
        self._table, self.names = table, names

    @cached_property
    def data(self) -> list[Origin]:  # type: ignore[override]
        return list(self.lazily())

    def lazily(self) -> Iterator[Origin]:
        if any(one.source is not None for one in self.names.values()):
            return map(Names.origin, self.each(self.names), self.keys)
        return zip(self.each({at: one.url for at, one in self.names.items()}), self.keys, strict=True)

    def each(self, by_heading: dict[int, Any]) -> list[Any]:
        """Return the value that belongs to each row's heading."""
        return list(map(by_heading.__getitem__, self._table[:, _HEADING].tolist()))

    @property
    def keys(self) -> list[str]:
        table, kinds = self._table, {(bool(one.key_prefix), one.record_length) for one in self.names.values()}
        if len(kinds) != 1:
            return list(map(Names.key_in, self.each(self.names), table))
        [(are_numbered, record_length)] = kinds
        if are_numbered:
            prefixes = self.each({number: one.key_prefix for number, one in self.names.items()})
            return [f"{prefix}{n}" for prefix, n in zip(prefixes, table[:, _NUMBER].tolist(), strict=True)]
        letters = table[:, _RECORD + record_length :].view(np.uint8)
        if letters.max(initial=0) < 128:
            return letters.astype(np.uint32).view(f"U{letters.shape[1]}")[:, 0].tolist()  # type: ignore[no-any-return]
        return list(map(_text, letters.view(f"S{letters.shape[1]}")[:, 0].tolist()))

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Origin]:
        return iter(self.data)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return Origins(self._table[index], self.names)
        names = self.names[int((row := self._table[index])[_HEADING])]
        return names.origin(names.key_in(row))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_origins, (self._table.tobytes(), self._table.shape, self.names)

    def taken(self, positions: Positions) -> Origins:
        return Origins(self._table.take(positions, 0), self.names)

    @classmethod
    def joined(cls, parts: Sequence[Origins]) -> Origins:
        names = {number: one for part in parts for number, one in part.names.items()}
        return Origins(np.concatenate(widened([part._table for part in parts])), names)


class References(ItemArray):
    def __init__(self, table: Table, headings: NDArray[np.object_]) -> None:
        self.table, self.headings = table, headings

    @classmethod
    def of_shard(
        cls,
        headings: list[Heading],
        which: NDArray[Any] | int,
        first_uid: int,
        numbers: NDArray[np.intp],
        rest: Table,
    ) -> References:
        """`which` chooses each row's heading, or that of all. `rest` has each row's record and key."""
        table = np.empty((len(numbers), _RECORD + rest.shape[1]), np.int64)
        table[:, _HEADING] = np.array([one.number for one in headings])[which]
        table[:, _UID] = (numbers.astype(np.uint64) + np.uint64(first_uid & MASK)).view(np.int64)
        table[:, _NUMBER], table[:, _RECORD:] = numbers, rest
        own = np.empty(len(numbers), object)
        own[:] = np.array(headings, object)[which]
        return cls(table, own)

    @cached_property
    def distinct(self) -> tuple[list[Heading], NDArray[np.intp]]:
        """The headings that occur, and the place of each row's heading among those."""
        return self._found, np.array([one.number for one in self._found]).searchsorted(
            self.table[:, _HEADING]
        )

    @cached_property
    def _found(self) -> list[Heading]:
        return sorted(set(self.headings.tolist()), key=attrgetter("number"))

    @cached_property
    def origins(self) -> Origins:
        table = self.table if self.table.base is None else self.table.copy()
        return Origins(table, {one.number: one.names for one in self._found})

    @property
    def uids(self) -> list[int]:
        return self.table[:, _UID].view(np.uint64).tolist()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Item]:
        rows = np.ascontiguousarray(self.table[:, _RECORD:])
        rests = rows.view(f"V{8 * rows.shape[1]}")[:, 0].tolist()
        return map(_item, self.headings.tolist(), self.uids, self.origins.keys, rests)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            is_whole = index.indices(len(self.table)) == (0, len(self.table), 1)
            return self if is_whole else References(self.table[index], self.headings[index])
        heading, row = self.headings[index], self.table[index]
        return _item(heading, int(row[_UID]) & MASK, heading.names.key_in(row), row[_RECORD:].tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.origins, self._found)

    def taken(self, positions: Positions) -> References:
        return References(self.table.take(positions, 0), self.headings.take(positions))

    def renumbered(self, salt: int) -> References:
        table = self.table.copy()
        table[:, _UID] = mixed(table[:, _UID].view(np.uint64) + np.uint64(salt & MASK)).view(np.int64)
        return References(table, self.headings)

    @classmethod
    def joined(cls, parts: Sequence[References]) -> References:
        tables, headings = widened([part.table for part in parts]), [part.headings for part in parts]
        return References(np.concatenate(tables), np.concatenate(headings))

    @classmethod
    def woven(cls, parts: Sequence[References], places: Sequence[Any], count: int) -> References:
        tables, headings = widened([part.table for part in parts]), [part.headings for part in parts]
        return References(merged_arrays(tables, places, count), merged_arrays(headings, places, count))


def widened(tables: list[Table]) -> list[Table]:
    """Return the tables, each as wide as the widest."""
    width = max([table.shape[1] for table in tables])
    return [
        one if one.shape[1] == width else np.pad(one, ((0, 0), (0, width - one.shape[1]))) for one in tables
    ]


def with_placeholders(items: Items, keys: dict[int, str]) -> Items:
    """Put a placeholder at each of these positions. Its data is the key as the user has written it."""
    if type(items) is not References:
        return [(*item[:2], Excluded, keys[at]) if at in keys else item for at, item in enumerate(items)]
    table, headings = items.table.copy(), items.headings.copy()
    for at, key in keys.items():
        headings[at] = Heading(headings[at].names, Excluded, key)
        table[at, _HEADING] = headings[at].number
    return References(table, headings)


def uids_of(items: Items) -> list[int]:
    return items.uids if type(items) is References else [item[0] for item in items]


def origins_of(items: Items) -> Sequence[Origin]:
    return items.origins if type(items) is References else [item[1] for item in items]


def urls_of(origins: Sequence[Origin]) -> set[str]:
    return {one[0] for one in (origins.names.values() if type(origins) is Origins else origins)}


def forms_of(items: Items) -> tuple[list[Any], NDArray[np.intp]]:
    """Return the forms that the items have, and the place of each item's form among those."""
    if type(items) is References:
        return [one.form for one in items.distinct[0]], items.distinct[1]
    places: dict[Form | None, int] = {}
    which = np.array([places.setdefault(item[2], len(places)) for item in items], np.intp)
    return list(places), which


def placeholders_in(items: Items) -> list[bool] | None:
    """Say for each item whether it is a placeholder, or return `None` if none is."""
    forms = (
        [one.form for one in items.headings.tolist()]
        if type(items) is References
        else [item[2] for item in items]
    )
    return [form is Excluded for form in forms] if Excluded in forms else None


def records_of(items: Items) -> Table | None:
    """Return the items' data as rows of numbers, or `None` if those differ in length."""
    if type(items) is References:
        lengths = {one.names.record_length for one in items.distinct[0]}
        return items.table[:, _RECORD : _RECORD + lengths.pop()] if len(lengths) == 1 else None
    records = [item[3] for item in items]
    are_alike = len(set(map(len, records))) == 1
    return np.frombuffer(b"".join(records), "<i8").reshape(len(records), -1) if are_alike else None


def _item(heading: Heading, uid: int, key: str, rest: bytes) -> Item:
    data = rest[: 8 * heading.names.record_length] if heading.excluded_as is None else heading.excluded_as
    return uid, heading.names.origin(key), heading.form, data


def _text(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def _unpickled_heading(pickled: bytes) -> Heading:
    names, *others = pickle.loads(pickled)
    return Heading(Names._make(names), *others)


def _unpickled_origins(table: bytes, shape: tuple[int, int], names: dict[int, Names]) -> Origins:
    return Origins(np.frombuffer(table, np.int64).reshape(shape), names)


def _unpickled(origins: Origins, headings: list[Heading]) -> References:
    which = np.array([one.number for one in headings]).searchsorted(origins._table[:, _HEADING])
    references = References(origins._table, np.fromiter(headings, object, len(headings))[which])
    references.origins, references.distinct = origins, (headings, which)
    return references
