"""The catalog of a shard, which lists the key of each sample and where its fields are."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, TypeAlias

import msgpack
import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import Damage
from shardpipes._io.compression import compression, zstd_module
from shardpipes._io.stores import Fields

FieldNames: TypeAlias = tuple[str, ...]
"""The names of a sample's fields, in order. This is also called the sample's layout."""

PAGE_SAMPLES = 256
_LARGEST_UNCOMPRESSED_PAGE, _LARGEST_PAGE = 1 << 10, 1 << 30
_UNICODE_ERRORS = "surrogateescape"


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
        for page in self.pages:
            if compression(page) == "zstd":
                page = zstd_module().ZstdDecompressor().decompress(page, _LARGEST_PAGE)
            yield msgpack.unpackb(page, use_list=False, unicode_errors=_UNICODE_ERRORS)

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
