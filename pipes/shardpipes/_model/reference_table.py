"""References to samples as the rows of one array, which is how they go from a reader to a worker.

Such an array is interleaved, shuffled and cut into batches by NumPy, and a worker reads its columns. Its
elements are objects, so Python's reference counts keep a segment of the spool for as long as a row needs it.
"""

from __future__ import annotations

from collections import UserList
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import shown
from shardpipes._model.blocks import ItemArray, Items, Positions
from shardpipes._model.item import Excluded, Form, Item, Origin
from shardpipes._model.keyed_random import MASK, mixed

KEY, NAMES, UID, FORM, RECORD = range(5)
"""The columns. The first two make the origin, and the last is the item's data."""
_ANY_TEXT = "surrogatepass"


class ShardNames:
    """What the origins of one shard's samples have in common.

    The rows of a file have their numbers in place of keys, and `key_prefix` is what goes ahead of those.
    """

    def __init__(self, url: str, source: str | None, key_prefix: str = "") -> None:
        self.url, self.source, self.key_prefix = url, source, key_prefix

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardNames, (self.url, self.source, self.key_prefix)

    def origin(self, key: str | int) -> Origin:
        whole = key if type(key) is str else f"{self.key_prefix}{key}"
        return (self.url, whole) if self.source is None else (self.url, whole, self.source)

    @cached_property
    def shown_url(self) -> str:
        return shown(self.url)


class Origins(UserList[Origin]):
    """The origins of some references, which become tuples only if somebody looks at them."""

    def __init__(self, table: NDArray[np.object_]) -> None:
        self._table = table

    @cached_property
    def data(self) -> list[Origin]:  # type: ignore[override]
        return list(map(ShardNames.origin, self.names, self._table[:, KEY].tolist()))

    @property
    def names(self) -> list[ShardNames]:
        return self._table[:, NAMES].tolist()  # type: ignore[no-any-return]

    @property
    def keys(self) -> list[str]:
        keys = self._table[:, KEY].tolist()
        if set(map(type, keys)) == {str}:
            return keys  # type: ignore[no-any-return]
        return [f"{names.key_prefix}{key}" for names, key in zip(self.names, keys, strict=True)]

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Origin]:
        return iter(self.data)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return Origins(self._table[index])
        return self._table[index, NAMES].origin(self._table[index, KEY])

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_origins, (_packed(self._table[:, KEY]), self.names)

    def taken(self, positions: Positions) -> Origins:
        return Origins(self._table.take(positions, 0))

    @classmethod
    def joined(cls, parts: Sequence[Origins]) -> Origins:
        return Origins(np.concatenate([part._table for part in parts]))


class References(ItemArray):
    def __init__(self, table: NDArray[np.object_]) -> None:
        self.table = table

    @classmethod
    def of_shard(
        cls,
        names: ShardNames,
        first_uid: int,
        numbers: NDArray[np.intp],
        keys: Sequence[str] | None,
        forms: Any,
        records: Sequence[bytes],
    ) -> References:
        """`forms` is one form, or an array that has one for each sample. Rows of a file have no `keys`."""
        table = np.empty((len(numbers), 5), object)
        table[:, KEY] = numbers if keys is None else _objects(keys)
        table[:, NAMES], table[:, FORM] = names, forms
        table[:, UID] = numbers.astype(np.uint64) + np.uint64(first_uid & MASK)
        table[:, RECORD] = _objects(records)
        return cls(table)

    @cached_property
    def origins(self) -> Origins:
        """It is a copy, because origins outlive the references and must not keep their stores."""
        return Origins(self.table[:, :UID].copy())

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Item]:
        keys, names, uids, forms, records = self.table.T.tolist()
        return zip(uids, map(ShardNames.origin, names, keys), forms, records, strict=True)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return References(self.table[index])
        key, names, uid, form, record = self.table[index].tolist()
        return uid, names.origin(key), form, record

    def __reduce__(self) -> tuple[Any, ...]:
        uids, forms, records = self.table[:, UID:].T
        return _unpickled, (self.origins, _packed(uids), forms.tolist(), _packed(records))

    def taken(self, positions: Positions) -> References:
        return References(self.table.take(positions, 0))

    def renumbered(self, salt: int) -> References:
        table = self.table.copy()
        table[:, UID] = mixed(table[:, UID].astype(np.uint64) + np.uint64(salt & MASK))
        return References(table)

    @classmethod
    def joined(cls, parts: Sequence[References]) -> References:
        return References(np.concatenate([part.table for part in parts]))


def with_placeholders(items: Items, keys: dict[int, str]) -> Items:
    """Put a placeholder at each of these positions. Its data is the key as the user has written it."""
    if type(items) is not References:
        return [(*item[:2], Excluded, keys[at]) if at in keys else item for at, item in enumerate(items)]
    table = items.table.copy()
    table[list(keys), FORM], table[list(keys), RECORD] = Excluded, _objects(list(keys.values()))
    return References(table)


def uids_of(items: Items) -> list[int]:
    return items.table[:, UID].tolist() if type(items) is References else [item[0] for item in items]


def origins_of(items: Items) -> Sequence[Origin]:
    return items.origins if type(items) is References else [item[1] for item in items]


def forms_of(items: Items) -> list[Form | None]:
    return items.table[:, FORM].tolist() if type(items) is References else [item[2] for item in items]


def data_of(items: Items) -> list[Any]:
    return items.table[:, RECORD].tolist() if type(items) is References else [item[3] for item in items]


def urls_of(origins: Sequence[Origin]) -> set[str]:
    if type(origins) is Origins:
        return set(map(attrgetter("url"), set(origins.names)))
    return set(map(itemgetter(0), origins))


def _objects(values: Sequence[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object, len(values))


def _packed(column: NDArray[np.object_]) -> bytes:
    """msgpack is several times quicker than pickle at numbers, text and bytes, as it keeps no memo."""
    return msgpack.packb(column.tolist(), unicode_errors=_ANY_TEXT, buf_size=16384)  # type: ignore[no-any-return]


def _unpacked(packed: bytes) -> NDArray[np.object_]:
    return _objects(msgpack.unpackb(packed, unicode_errors=_ANY_TEXT))


def _unpickled_origins(keys: bytes, names: list[ShardNames]) -> Origins:
    table = np.empty((len(names), UID), object)
    table[:, KEY], table[:, NAMES] = _unpacked(keys), _objects(names)
    return Origins(table)


def _unpickled(origins: Origins, uids: bytes, forms: list[Form], records: bytes) -> References:
    table = np.empty((len(forms), 5), object)
    table[:, :UID] = origins._table
    table[:, UID], table[:, FORM], table[:, RECORD] = _unpacked(uids), _objects(forms), _unpacked(records)
    references = References(table)
    references.origins = origins
    return references
