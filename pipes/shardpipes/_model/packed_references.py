"""Samples of local files as one `bytes` each, on their way from `load_tar` through a planner's `batch`.

The planner's time goes with the number of objects that it touches, since a shuffle leaves them cold in the
CPU's cache. An item is five objects. A ticket is one, and becomes the same item in the worker.
"""

from __future__ import annotations

import functools
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import msgpack

from shardpipes._formats.catalog import FieldNames
from shardpipes._io.stores import LocalFile
from shardpipes._model.item import Item, Origin
from shardpipes._model.references import PackedSample

_ANY_TEXT = "surrogatepass"


def pack_heading(first: int, url: str, source: Sequence[str], file: LocalFile, names: FieldNames) -> bytes:
    """What the tickets of one reading of a shard share, if they have the same fields."""
    return msgpack.packb((first, url, source, file, names), unicode_errors=_ANY_TEXT)  # type: ignore[no-any-return]


def pack_references(rows: Iterable[tuple[bytes, int, str, bytes]]) -> Iterator[Any]:
    """From each sample's heading, its number in the shard, its key and its record."""
    return map(msgpack.Packer(unicode_errors=_ANY_TEXT, buf_size=1024).pack, rows)


def unpack_references(tickets: bytes) -> list[Item]:
    rows = msgpack.Unpacker(use_list=False, unicode_errors=_ANY_TEXT, max_buffer_size=len(tickets))
    rows.feed(tickets)
    return [
        (first + number, (url, key) + source, form, record)  # noqa: RUF005 (quicker)
        for shared, number, key, record in rows
        for first, url, source, form in [_read_heading(shared)]
    ]


def lazy_batch(tickets: list[Any]) -> tuple[Sequence[Origin], Sequence[Item]]:
    """A batch's origins and items."""
    items = _Later(unpack_references, b"".join(tickets), len(tickets))
    return _Later(_origins, items, len(tickets)), items


@functools.lru_cache(maxsize=1024)
def _read_heading(shared: bytes) -> tuple[int, str, tuple[str, ...], PackedSample]:
    first, url, source, file, names = msgpack.unpackb(shared, use_list=False, unicode_errors=_ANY_TEXT)
    return first, url, source, PackedSample(LocalFile(*file), names)


def _origins(items: Sequence[Item]) -> list[Origin]:
    return list(map(itemgetter(1), items))


class _Later(UserList[Any]):
    """The list `make(argument)`, made when it is looked into or unpickled."""

    def __init__(self, make: Callable[[Any], list[Any]], argument: Any, length: int) -> None:
        self._make = make
        self._argument = argument
        self._length = length

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return self._make(self._argument)

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, (self._argument,)
