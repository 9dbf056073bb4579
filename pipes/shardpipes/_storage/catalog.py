"""The samples of one shard: for each, its key and where its fields are."""

from __future__ import annotations

import marshal
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from shardpipes._storage.names import KeyRule, is_litter, tidy
from shardpipes._storage.tar import END, FILE, SYMLINK, Damage, Read, walk

Fields: TypeAlias = dict[str, tuple[int, int]]
"""Each field's offset and size."""

_PAGE = 256
_LONGEST_LINK_CHAIN = 16


@dataclass
class Catalog:
    """Kept in marshalled pages: a tenth of the memory of objects, and nothing for the collector to visit."""

    damage: Damage | None = None
    """What ended the walk, if it was not the end of the shard."""
    strays: list[str] = field(default_factory=list)
    """Files that belong to no sample."""
    _pages: list[bytes] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[str, Fields]]:
        for page in self._pages:
            yield from marshal.loads(page)

    def add(self, samples: dict[str, Any]) -> None:
        rows = list(samples.items())
        self._pages += [marshal.dumps(rows[at : at + _PAGE]) for at in range(0, len(rows), _PAGE)]


def scan(read: Read, rule: KeyRule, *, whole_names: bool = False) -> Catalog:
    """Walk a whole shard, since a sample's members may lie anywhere in it.

    Samples are in the order of their first member. With `whole_names`, fields go by their member's name.
    """
    catalog = Catalog()
    samples: dict[str, Fields] = {}
    places: dict[str, tuple[int, int]] = {}
    links: dict[str, str] = {}
    linked: list[tuple[str, str, str]] = []
    last, fields, scattered = None, {}, False
    labels: dict[str, str] = {}
    try:
        for kind, name, offset, size, target in walk(read):
            if kind == END:
                _follow_links(samples, linked, links, places)
                catalog.add(samples)
                samples, places, links, linked, last, scattered = {}, {}, {}, [], None, False
                continue
            if name[:2] == "./":
                name = tidy(name)
            place = offset, size
            if kind == FILE:
                places[name] = place
            else:
                folder = posixpath.dirname(name) if kind == SYMLINK else ""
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
                raise Damage(f"member {name!r} at byte {offset} repeats a field of this sample.", key=key)
            fields[label] = place
            if kind != FILE:
                linked.append((key, label, name))
    except Damage as damage:
        catalog.damage = damage
        damage.key = damage.key or last
        _follow_links(samples, linked, links, places, lenient=True)
        catalog.add(_whole_ones(samples, last, scattered))
    return catalog


def _follow_links(
    samples: dict[str, Fields],
    linked: list[tuple[str, str, str]],
    links: dict[str, str],
    places: dict[str, tuple[int, int]],
    *,
    lenient: bool = False,
) -> None:
    if lenient and places:
        places.popitem()  # the damage may lie inside the last file
    for key, label, name in linked:
        target = name
        for _ in range(_LONGEST_LINK_CHAIN):
            target = links.get(target, target)
        if target in places and key in samples:
            samples[key][label] = places[target]
        elif lenient:
            samples.pop(key, None)
        else:
            raise Damage(
                f"member {name!r} links to {links[name]!r}, which is no file in this shard. Make the tar "
                "again with --dereference.",
                key=key,
            )


def _whole_ones(samples: dict[str, Fields], last: str | None, scattered: bool) -> dict[str, Fields]:
    """The samples before some damage, less those that may have had members in it or after it."""
    wanted = {label for fields in samples.values() for label in fields} if scattered else set()
    return {key: fields for key, fields in samples.items() if key != last and fields.keys() >= wanted}
