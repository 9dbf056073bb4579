"""The samples of one shard: for each, its key and where its fields are."""

from __future__ import annotations

import posixpath
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeAlias

import msgpack

from shardpipes._formats.tar.headers import END, FILE, SYMLINK, Damage, Read, walk
from shardpipes._formats.tar.member_names import KeyRule, first_dot, is_litter, tidy
from shardpipes._io.compression import compression, zstd_module
from shardpipes._io.stores import Place

Fields: TypeAlias = dict[str, Place]
Names: TypeAlias = tuple[str, ...]

PAGE = 256
_SMALL_PAGE, _LARGEST_PAGE = 1 << 10, 1 << 30
_ANY_NAME = "surrogateescape"
_LONGEST_LINK_CHAIN = 16


class Naming(NamedTuple):
    """How members become samples."""

    rule: KeyRule = first_dot
    whole_names: bool = False
    """Fields go by their member's name."""
    checks: bool = False
    """Places hold their header's CRC, for an index."""
    drops_bad_samples: bool = False
    """A fault that concerns one sample costs that sample, and does not end the walk."""


@dataclass
class Catalog:
    """Kept in compressed pages: a few bytes a sample, and nothing for the collector to visit."""

    damage: Damage | None = None
    """What ended the walk, if it was not the end of the shard."""
    dropped: list[Damage] = field(default_factory=list)
    """The fault of each sample that was left out, with `drops_bad_samples`."""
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
            yield msgpack.unpackb(page, use_list=False, unicode_errors=_ANY_NAME)

    def digest(self) -> int:
        """Of the number of samples and the first page's keys, which is enough to notice most changes."""
        keys = next(self.columns())[0] if self.pages else ()
        return zlib.crc32("\0".join(keys).encode("utf-8", _ANY_NAME), self.count)

    def add(self, samples: Iterable[tuple[str, Fields]]) -> None:
        rows = iter(samples)
        while page := list(islice(rows, PAGE)):
            layouts: dict[Names, int] = {}
            numbers = bytes([layouts.setdefault(tuple(fields), len(layouts)) for _, fields in page])
            self.add_page([key for key, _ in page], list(layouts), numbers, [_packed(f) for _, f in page])

    def add_page(self, keys: list[str], layouts: list[Names], numbers: bytes, records: list[bytes]) -> None:
        """`numbers` says which of the `layouts` each sample has, and its record has their places."""
        page = msgpack.packb((keys, layouts, numbers, records), unicode_errors=_ANY_NAME)
        self.pages.append(zstd_module().compress(page, 1) if len(page) > _SMALL_PAGE else page)
        self.count += len(keys)


def _packed(fields: Fields) -> bytes:
    numbers = [number for place in fields.values() for number in place]
    return struct.pack(f"<{len(numbers)}q", *numbers)


def unpacked(names: Names, record: bytes) -> Fields:
    return dict(
        zip(
            names, struct.iter_unpack("<2q" if len(record) == 16 * len(names) else "<3q", record), strict=True
        )
    )


def repeated(name: str, offset: int, key: str) -> Damage:
    return Damage(f"member {name!r} at byte {offset} repeats a field of this sample.", key=key)


def scan(read: Read, naming: Naming) -> Catalog:
    """Walk a whole shard, since a sample's members may lie anywhere in it.

    Samples are in the order of their first member.
    """
    rule, whole_names, checks, drops_bad_samples = naming
    catalog = Catalog()
    samples: dict[str, Fields] = {}
    places: dict[str, Place] = {}
    links: dict[str, str] = {}
    linked: list[tuple[str, str, str]] = []
    last, fields, scattered = None, {}, False
    labels: dict[str, str] = {}
    faults: dict[str, Damage] = {}
    try:
        for kind, name, offset, size, extra in walk(read):
            if kind == END:
                faults = _follow_links(samples, linked, links, places) | faults
                if faults and not drops_bad_samples:
                    raise next(iter(faults.values()))
                catalog.add((key, fields) for key, fields in samples.items() if key not in faults)
                catalog.dropped += faults.values()
                faults = {}
                catalog.end = offset
                samples, places, links, linked, last, scattered = {}, {}, {}, [], None, False
                continue
            if name[:2] == "./":
                name = tidy(name)
            place = (offset, size, zlib.crc32(extra)) if checks else (offset, size)
            if kind == FILE:
                places[name] = place
            else:
                folder = posixpath.dirname(name) if kind == SYMLINK else ""
                target = extra.decode("utf-8", "surrogateescape")
                links[name] = posixpath.normpath(posixpath.join(folder, target))
            if is_litter(name):
                continue
            parts = rule(name)
            if parts is None:
                catalog.strays.append(name)
                continue
            key, label = parts
            label = name if whole_names else labels.get(label) or labels.setdefault(label, label.lower())
            if key != last:
                last, fields = key, samples.setdefault(key, {})
                scattered = scattered or bool(fields)
            if label in fields:
                if not drops_bad_samples:
                    raise repeated(name, offset, key)
                faults.setdefault(key, repeated(name, offset, key))
            fields[label] = place
            if kind != FILE:
                linked.append((key, label, name))
    except Damage as damage:
        catalog.damage = damage
        damage.key = damage.key or last
        if places:
            places.popitem()  # the damage may lie inside the last file
        unreadable = _follow_links(samples, linked, links, places).keys() | faults.keys()
        samples = {key: fields for key, fields in samples.items() if key not in unreadable}
        catalog.add(_whole_ones(samples, last, scattered).items())
        catalog.dropped += faults.values() if drops_bad_samples else ()
    return catalog


def _follow_links(
    samples: dict[str, Fields],
    linked: list[tuple[str, str, str]],
    links: dict[str, str],
    places: dict[str, Place],
) -> dict[str, Damage]:
    """Give each link the place of its target. Returns, by key, the links that lead nowhere."""
    broken: dict[str, Damage] = {}
    for key, label, name in linked:
        target = name
        for _ in range(_LONGEST_LINK_CHAIN):
            target = links.get(target, target)
        if target in places:
            samples[key][label] = places[target]
        elif key not in broken:
            broken[key] = Damage(
                f"member {name!r} links to {links[name]!r}, which is no file in this shard. Make the tar "
                "again with --dereference.",
                key=key,
            )
    return broken


def _whole_ones(samples: dict[str, Fields], last: str | None, scattered: bool) -> dict[str, Fields]:
    """The samples before some damage, less those that may have had members in it or after it."""
    wanted = {label for fields in samples.values() for label in fields} if scattered else set()
    return {key: fields for key, fields in samples.items() if key != last and fields.keys() >= wanted}
