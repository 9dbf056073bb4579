"""The samples of one shard: for each, its key and where its fields are."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeAlias

import msgpack

from shardpipes._errors import Damage
from shardpipes._io.compression import compression, zstd_module
from shardpipes._io.stores import Fields

Names: TypeAlias = tuple[str, ...]

PAGE_SAMPLES = 256
_LARGEST_UNCOMPRESSED_PAGE, _LARGEST_PAGE = 1 << 10, 1 << 30
_UNICODE_ERRORS = "surrogateescape"


@dataclass
class Catalog:
    """Kept in compressed pages: a few bytes a sample, and nothing for the collector to visit."""

    damage: Damage | None = None
    """What ended the walk, if it was not the end of the shard."""
    dropped: list[Damage] = field(default_factory=list)
    """The fault of each sample that was left out, with `skips_bad_samples`."""
    strays: list[str] = field(default_factory=list)
    """Files that belong to no sample."""
    end: int = 0
    """Where the last end-of-archive mark is."""
    count: int = 0
    pages: list[bytes] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[str, Fields]]:
        for keys, layouts, numbers, records in self.columns():
            yield from zip(keys, map(unpacked, map(layouts.__getitem__, numbers), records), strict=True)

    def columns(self) -> Iterator[tuple[Sequence[str], Sequence[Names], bytes, Sequence[bytes]]]:
        """What `add_page` was given."""
        for page in self.pages:
            if compression(page) == "zstd":
                page = zstd_module().ZstdDecompressor().decompress(page, _LARGEST_PAGE)
            yield msgpack.unpackb(page, use_list=False, unicode_errors=_UNICODE_ERRORS)

    def take_failure(self, failure: Exception | None) -> None:
        """Take note of how a download ended. To a scan, its failure looks like a shard that was cut short."""
        if isinstance(failure, Damage):
            failure.key = self.damage.key if self.damage else None
            self.damage = failure
        elif failure is not None:
            raise failure

    def digest(self) -> int:
        """Of the number of samples and the first page's keys, which is enough to notice most changes."""
        keys = next(self.columns())[0] if self.pages else ()
        return zlib.crc32("\0".join(keys).encode("utf-8", _UNICODE_ERRORS), self.count)

    def add(self, samples: Iterable[tuple[str, Fields]]) -> None:
        rows = iter(samples)
        while page := list(islice(rows, PAGE_SAMPLES)):
            layouts: dict[Names, int] = {}
            numbers = bytes([layouts.setdefault(tuple(fields), len(layouts)) for _, fields in page])
            self.add_page([key for key, _ in page], list(layouts), numbers, [_packed(f) for _, f in page])

    def add_page(self, keys: list[str], layouts: list[Names], numbers: bytes, records: list[bytes]) -> None:
        """`numbers` says which of the `layouts` each sample has, and its record has their places."""
        page = msgpack.packb((keys, layouts, numbers, records), unicode_errors=_UNICODE_ERRORS)
        self.pages.append(zstd_module().compress(page, 1) if len(page) > _LARGEST_UNCOMPRESSED_PAGE else page)
        self.count += len(keys)


def _packed(fields: Fields) -> bytes:
    numbers = [number for place in fields.values() for number in place]
    return struct.pack(f"<{len(numbers)}q", *numbers)


def unpacked(names: Names, record: bytes) -> Fields:
    place_format = "<2q" if len(record) == 16 * len(names) else "<3q"  # the third number is a checksum
    return dict(zip(names, struct.iter_unpack(place_format, record), strict=True))
