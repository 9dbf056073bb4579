"""The catalog of a shard, which lists the key of each sample and where its fields are."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeAlias

import msgpack
import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import Damage
from shardpipes._io.compression import compression, zstd_module
from shardpipes._io.stores import Fields

FieldNames: TypeAlias = tuple[str, ...]
"""The names of a sample's fields, in order. This is also called the sample's layout."""

PAGE_SAMPLES = 256
_WIDEST_ROW = 512
_LARGEST_UNCOMPRESSED_PAGE, _LARGEST_PAGE = 1 << 10, 1 << 30
_UNICODE_ERRORS = "surrogateescape"
_PAGE_START, _SHORT_TEXT, _LONGER_TEXT, _SHORT_BYTES = b"\x94\xdc", 0xA0, 0xD9, 0xC4
"""How msgpack begins a page of 16 samples or more, a text of under 32 or 256 bytes, and so few bytes."""


class PageArrays(NamedTuple):
    layouts: Sequence[FieldNames]
    which: NDArray[np.uint8]
    """The place of each sample's layout among those."""
    numbers_in_a_place: int
    rows: NDArray[np.int64]
    """Each has a sample's record, then the bytes of its key, and then zeros."""

    @property
    def is_wide(self) -> bool:
        """Whether it has so many fields or so long a key that no other rows should be padded to match."""
        return len(self.rows[0]) > _WIDEST_ROW // 8 + 1


@dataclass
class Catalog:
    """The samples of one shard, and any problems that the scan of the shard found.

    Samples are stored by column, in compressed pages of up to `PAGE_SAMPLES`. That takes a few bytes for each
    sample, and gives the garbage collector no objects to visit.
    """

    damage: Damage | None = None
    """The damage that ended the scan, or `None` if the scan reached the end of the shard."""
    dropped: list[Damage] = field(default_factory=list)
    """The error for each sample that was left out because of `skips_bad_samples`."""
    stray_files: list[str] = field(default_factory=list)
    """The names of the files in the shard that belong to no sample."""
    end: int = 0
    """The offset of the shard's last end-of-archive mark, if its format has one."""
    count: int = 0
    """The number of samples."""
    pages: list[bytes] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[str, Fields]]:
        for keys, layouts, numbers, records in self.columns():
            yield from zip(keys, map(unpack_record, map(layouts.__getitem__, numbers), records), strict=True)

    def columns(self) -> Iterator[tuple[Sequence[str], Sequence[FieldNames], bytes, Sequence[bytes]]]:
        """Yield the `(keys, layouts, numbers, records)` of each page, which `add_page` explains."""
        return map(_columns_of, map(_unpacked, self.pages))

    def arrays(self) -> Iterator[PageArrays]:
        """Yield each page with its samples as the rows of an array, and with no object for any of them."""
        for page in map(_unpacked, self.pages):
            yield from [uniform] if (uniform := _if_uniform(page)) else _as_arrays(page)

    def part(self, start: int, count: int) -> Catalog:
        """Return the catalog of so many samples from the start of a page on. All its pages must be full."""
        return Catalog(
            count=count, pages=self.pages[start // PAGE_SAMPLES : -(-(start + count) // PAGE_SAMPLES)]
        )

    def fields_at(self, end: Literal[0, -1]) -> Fields:
        """Return the fields of the first sample, or of the last, without unpacking any others."""
        [(_, layouts, numbers, records)] = Catalog(pages=[self.pages[end]]).columns()
        return unpack_record(layouts[numbers[end]], records[end])

    def record_failure(self, failure: Exception | None) -> None:
        """Record a download's failure as the shard's damage, or raise it if it is not a `Damage`.

        To a scan, a failed download looks like a shard that was cut short. This puts the real cause in place
        of what the scan reported.
        """
        if isinstance(failure, Damage):
            failure.key = self.damage.key if self.damage else None
            self.damage = failure
        elif failure is not None:
            raise failure

    def digest(self) -> int:
        """Hash the number of samples and the first page's keys, which is enough to notice most changes."""
        keys = next(self.columns())[0] if self.pages else ()
        return zlib.crc32("\0".join(keys).encode("utf-8", _UNICODE_ERRORS), self.count)

    def add(self, samples: Iterable[tuple[str, Fields]]) -> None:
        """Append samples, each of which is a key and the places of its fields."""
        rows = iter(samples)
        while page := list(islice(rows, PAGE_SAMPLES)):
            layouts: dict[FieldNames, int] = {}
            numbers = bytes([layouts.setdefault(tuple(fields), len(layouts)) for _, fields in page])
            self.add_page([key for key, _ in page], list(layouts), numbers, [_packed(f) for _, f in page])

    def add_page(
        self, keys: list[str], layouts: list[FieldNames], numbers: bytes, records: list[bytes]
    ) -> None:
        """Append one page of samples that are already arranged in columns.

        `layouts` lists the distinct layouts in the page. Sample `i` has the key `keys[i]` and the field names
        `layouts[numbers[i]]`, and `records[i]` holds the places of those fields.
        """
        page = msgpack.packb((keys, layouts, numbers, records), unicode_errors=_UNICODE_ERRORS)
        self.pages.append(zstd_module().compress(page, 1) if len(page) > _LARGEST_UNCOMPRESSED_PAGE else page)
        self.count += len(keys)


def _unpacked(page: bytes) -> bytes:
    return (
        zstd_module().ZstdDecompressor().decompress(page, _LARGEST_PAGE)
        if compression(page) == "zstd"
        else page
    )


def _columns_of(page: bytes) -> Any:
    return msgpack.unpackb(page, use_list=False, unicode_errors=_UNICODE_ERRORS)


def _as_arrays(page: bytes) -> Iterator[PageArrays]:
    """If any of the page's rows is wide, each comes alone."""
    keys, layouts, which, records = _columns_of(page)
    rows = [record + key.encode("utf-8", _UNICODE_ERRORS) for record, key in zip(records, keys, strict=True)]
    step = 1 if max(map(len, rows)) > _WIDEST_ROW else len(rows)
    for at in range(0, len(rows), step):
        width = max(map(len, some := rows[at : at + step])) // 8 + 1
        numbers = np.array(some, f"S{8 * width}").view("<i8").reshape(-1, width)
        place_length = len(records[at]) // 8 // len(layouts[which[at]])
        yield PageArrays(layouts, np.frombuffer(which, np.uint8)[at : at + step], place_length, numbers)


def _if_uniform(page: bytes) -> PageArrays | None:
    """Do the same for the usual page, in which the samples have one layout and their keys one length.

    msgpack has then written the keys and the records at even distances, so NumPy can take them as they lie.
    """
    count, key_mark = int.from_bytes(page[2:4]), page[4]
    if page[:2] != _PAGE_START or not _SHORT_TEXT < key_mark <= _LONGER_TEXT:
        return None
    ahead_of_key, key_size = (2, page[5]) if key_mark == _LONGER_TEXT else (1, key_mark - _SHORT_TEXT)
    if (keys := _evenly_spaced(page, 4, count, ahead_of_key, key_size)) is None:
        return None
    rest = msgpack.Unpacker(use_list=False, unicode_errors=_UNICODE_ERRORS)
    rest.feed(page[(start := 4 + count * (ahead_of_key + key_size)) :])
    layouts, which, _ = rest.unpack(), rest.unpack(), rest.read_array_header()
    start += rest.tell()
    if (
        page[start] != _SHORT_BYTES
        or (records := _evenly_spaced(page, start, count, 2, size := page[start + 1])) is None
    ):
        return None
    rows = np.zeros((count, size + key_size // 8 * 8 + 8), np.uint8)
    rows[:, :size], rows[:, size : size + key_size] = records, keys
    return PageArrays(layouts, np.frombuffer(which, np.uint8), size // 8 // len(layouts[0]), rows.view("<i8"))


def _evenly_spaced(page: bytes, start: int, count: int, ahead: int, size: int) -> NDArray[np.uint8] | None:
    """Return `count` values of one size, if each has the same few bytes ahead of it."""
    stop, step = start + count * (ahead + size), ahead + size
    if stop > len(page) or any(
        page[at:stop:step].count(page[at]) < count for at in range(start, start + ahead)
    ):
        return None
    return np.frombuffer(page, np.uint8, stop - start, start).reshape(count, step)[:, ahead:]


def _packed(fields: Fields) -> bytes:
    """Pack the places of a sample's fields into a record of little-endian 64-bit integers."""
    numbers = [number for place in fields.values() for number in place]
    return struct.pack(f"<{len(numbers)}q", *numbers)


def places_in(records: Sequence[bytes]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the places in some records of an index as rows of one array, and the number in each record."""
    lengths = np.fromiter(map(len, records), np.int64)
    return np.frombuffer(b"".join(records), "<i8").reshape(-1, 3), lengths // 24


def unpack_record(names: FieldNames, record: bytes) -> Fields:
    """Turn a record back into a dict from each field's name to its place."""
    place_format = "<2q" if len(record) == 16 * len(names) else "<3q"  # the third number is a checksum
    return dict(zip(names, struct.iter_unpack(place_format, record), strict=True))
