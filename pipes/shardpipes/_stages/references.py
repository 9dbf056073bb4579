"""Samples and members that are still in their shard. The data of each is `(store, places)`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from shardpipes._core.item import Deferred, Download, Item, Move, Origin, locate
from shardpipes._errors import ShardError
from shardpipes._storage.files import read_small
from shardpipes._storage.ranges import RemoteSample


def labels(origin: Origin) -> dict[str, Any]:
    if len(origin) == 2:
        return {"__key__": origin[1], "__url__": origin[0]}
    return {"__key__": origin[1], "__url__": origin[0], "__source__": origin[2]}


class StoredSample(Deferred):
    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, Any]:
        store, fields = data
        sample = labels(origin)
        try:
            sample.update(zip(fields, store.members(fields.values()), strict=False))
        except ShardError as error:
            locate(error, "load_tar", origin)
            raise
        return sample

    @classmethod
    def load_all(cls, items: list[Item]) -> list[Any]:
        samples = [labels(item[1]) for item in items]
        for at in read_small(samples, [item[3] for item in items]):
            samples[at] = cls.load(items[at][1], items[at][3])
        return samples

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Mapping[str, Any]:
        return _LazySample(labels(origin), origin, *data)

    @staticmethod
    def downloads(origin: Origin, data: Any) -> list[tuple[Download, Origin]]:
        return [(data[0], origin)] if type(data[0]) is RemoteSample else []

    @staticmethod
    def detached(data: Any, move: Move) -> Any:
        return move(data[0], data[1].values()), data[1]


class StoredMember(Deferred):
    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, Any]:
        return dict(StoredMember.view(origin, data))

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Mapping[str, Any]:
        return _LazySample({"__url__": origin[0], "name": origin[1]}, origin, data[0], {"data": data[1]})

    @staticmethod
    def detached(data: Any, move: Move) -> Any:
        return move(data[0], [data[1]]), data[1]


class _LazySample(Mapping[str, Any]):
    """Reads a field when it is first asked for."""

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
