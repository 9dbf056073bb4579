"""Grouping the members of a whole tar into samples, with every check. Only this scan reports damage."""

from __future__ import annotations

import posixpath
import zlib

from shardpipes._errors import Damage
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.tar.headers import END, FILE, SYMLINK, walk
from shardpipes._formats.tar.member_names import Grouping, is_litter, tidy
from shardpipes._io.stores import Fields, Place, Read

_LONGEST_LINK_CHAIN = 16


def repeated(name: str, offset: int, key: str) -> Damage:
    return Damage(f"member {name!r} at byte {offset} repeats a field of this sample.", key=key)


def careful_scan(read: Read, grouping: Grouping) -> Catalog:
    """Walk a whole shard, since a sample's members may lie anywhere in it.

    Samples are in the order of their first member.
    """
    rule, whole_names, with_checksums, skips_bad_samples = grouping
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
                if faults and not skips_bad_samples:
                    raise next(iter(faults.values()))
                catalog.add((key, fields) for key, fields in samples.items() if key not in faults)
                catalog.dropped += faults.values()
                faults = {}
                catalog.end = offset
                samples, places, links, linked, last, scattered = {}, {}, {}, [], None, False
                continue
            if name[:2] == "./":
                name = tidy(name)
            place = (offset, size, zlib.crc32(extra)) if with_checksums else (offset, size)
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
                if not skips_bad_samples:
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
        catalog.dropped += faults.values() if skips_bad_samples else ()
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
