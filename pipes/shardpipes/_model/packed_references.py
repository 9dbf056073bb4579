"""References to the samples of local files, packed into one `bytes` each on their way to a `batch`.

The planner's time grows with the number of objects that it touches, since a shuffle leaves them cold in the
CPU's cache. An item is five objects. A packed reference is one, and becomes the same item in the worker.
"""

from __future__ import annotations

import functools
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, fields
from operator import itemgetter
from typing import Any

import msgpack
import numpy as np

from shardpipes._formats.catalog import FieldNames
from shardpipes._formats.registry import FORMATS
from shardpipes._formats.rows.row_format import RowFormat
from shardpipes._io.stores import LocalFile
from shardpipes._model.item import Form, Item, Origin
from shardpipes._model.keyed_random import MASK
from shardpipes._model.references import PackedSample
from shardpipes._model.rows import StoredRows

_ANY_TEXT = "surrogatepass"


def pack_heading(
    first_uid: int,
    url: str,
    source: Sequence[str],
    file: LocalFile,
    layout: FieldNames | RowFormat,
    key_prefix: str = "",
) -> bytes:
    """Pack what the references into one shard have in common. `layout` is their fields, or their format."""
    described = {layout.stage_name: astuple(layout)} if isinstance(layout, RowFormat) else layout
    return msgpack.packb((first_uid, url, source, file, described, key_prefix), unicode_errors=_ANY_TEXT)  # type: ignore[no-any-return]


def pack_references(rows: Iterable[tuple[bytes, int, str, bytes]]) -> Iterator[Any]:
    """Pack each row, which has a sample's heading, its number in the shard, its key and its record."""
    return map(msgpack.Packer(unicode_errors=_ANY_TEXT, buf_size=1024).pack, rows)


def pack_row_references(heading: bytes, numbers: Sequence[int], records: Sequence[bytes]) -> list[Any]:
    """The same for the rows of a text file, whose keys follow from their numbers and are left out.

    All such references have one length, so they are made at once, by filling in copies of the first.
    """
    model = msgpack.packb((heading, MASK, None, records[0]))  # this number takes eight bytes
    table = np.tile(np.frombuffer(model, np.uint8), (len(numbers), 1))
    size = len(records[0])
    table[:, -size:] = np.frombuffer(b"".join(records), np.uint8).reshape(-1, size)
    table[:, -size - 11 : -size - 3] = np.array(numbers, ">u8")[:, None].view(np.uint8)
    return table.view(f"V{len(model)}")[:, 0].tolist()  # type: ignore[no-any-return]


def unpack_references(packed: bytes) -> list[Item]:
    """The items for some packed references that have been joined end to end."""
    rows = msgpack.Unpacker(use_list=False, unicode_errors=_ANY_TEXT, max_buffer_size=len(packed))
    rows.feed(packed)
    return [
        (first_uid + number, (url, f"{prefix}{number}" if key is None else key) + source, form, record)  # noqa: RUF005 (quicker)
        for shared, number, key, record in rows
        for first_uid, url, source, form, prefix in [_read_heading(shared)]
    ]


def lazy_batch(packed: list[Any]) -> tuple[Sequence[Origin], Sequence[Item]]:
    """The origins and the items of a batch of packed references, which are unpacked only when needed."""
    items = _LazyList(unpack_references, b"".join(packed), len(packed))
    return _LazyList(_origins, items, len(packed)), items


@functools.lru_cache(maxsize=1024)
def _read_heading(shared: bytes) -> tuple[int, str, tuple[str, ...], Form, str]:
    first_uid, url, source, file, layout, prefix = msgpack.unpackb(
        shared, use_list=False, unicode_errors=_ANY_TEXT
    )
    if type(layout) is not dict:
        return first_uid, url, source, PackedSample(LocalFile(*file), layout), ""
    [(name, values)] = layout.items()
    [kind] = [type(known) for known in FORMATS if known.stage_name == name and isinstance(known, RowFormat)]
    row_format = kind(**{field.name: value for field, value in zip(fields(kind), values, strict=True)})
    return first_uid, url, source, StoredRows(row_format, LocalFile(*file)), prefix


def _origins(items: Sequence[Item]) -> list[Origin]:
    return list(map(itemgetter(1), items))


class _LazyList(UserList[Any]):
    """The list `make(argument)`, which is made only when it is looked into or unpickled."""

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


def as_item(member: Any) -> Item:
    """The item itself, or the one that a packed reference stands for."""
    return unpack_references(member)[0] if type(member) is bytes else member


def url_and_key(packed: bytes) -> tuple[str, str]:
    heading, number, key, _ = msgpack.unpackb(packed, use_list=False, unicode_errors=_ANY_TEXT)
    _, url, _, _, prefix = _read_heading(heading)
    return url, f"{prefix}{number}" if key is None else key


def chosen_origins(choices: list[tuple[Sequence[Origin], list[int]]]) -> Sequence[Origin]:
    """The origins at these positions of these batches. Packed ones stay packed, if the batches are few."""
    if len(choices) <= 3 and all(isinstance(origins, _LazyList) for origins, _ in choices):
        return _LazyList(_choose, choices, sum(len(positions) for _, positions in choices))
    return _choose(choices)


def _choose(choices: list[tuple[Sequence[Origin], list[int]]]) -> list[Origin]:
    return [origins[position] for origins, positions in choices for position in positions]
