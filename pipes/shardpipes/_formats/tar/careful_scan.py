"""Grouping the members of a whole tar into samples, with every check, and reporting any damage."""

from __future__ import annotations

import posixpath
import zlib

from shardpipes._errors import Damage
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.tar.headers import END, FILE, SYMLINK, walk_headers
from shardpipes._formats.tar.member_names import Grouping, is_junk, strip_dot_slash
from shardpipes._io.stores import ByteRange, Fields, Read

_LONGEST_LINK_CHAIN = 16


def repeat_error(name: str, offset: int, key: str) -> Damage:
    """Make the error for a member that gives its sample the same field a second time."""
    return Damage(f"member {name!r} at byte {offset} repeats a field of this sample.", key=key)


def careful_scan(read: Read, grouping: Grouping) -> Catalog:
    """Scan a whole shard before grouping, since a sample's members may lie anywhere in their archive.

    Samples are in the order of their first member. If the shard is several archives joined together, each is
    grouped by itself. Damage is not raised, but is recorded in the catalog with the complete samples before
    it.
    """
    rule, whole_names, with_checksums, skips_bad_samples = grouping
    catalog = Catalog()
    samples: dict[str, Fields] = {}
    places: dict[str, ByteRange] = {}
    targets: dict[str, str] = {}
    linked_fields: list[tuple[str, str, str]] = []
    last_key, fields = None, {}
    scattered = False  # whether the members of any sample have been found apart
    lowered: dict[str, str] = {}  # caches the lower-case form of each field name
    faults: dict[str, Damage] = {}
    try:
        for kind, name, offset, size, header_or_link in walk_headers(read):
            if kind == END:
                faults = _resolve_links(samples, linked_fields, targets, places) | faults
                if faults and not skips_bad_samples:
                    raise next(iter(faults.values()))
                catalog.add((key, fields) for key, fields in samples.items() if key not in faults)
                catalog.dropped += faults.values()
                faults = {}
                catalog.end = offset
                samples, places, targets, linked_fields, last_key, scattered = {}, {}, {}, [], None, False
                continue
            if name[:2] == "./":
                name = strip_dot_slash(name)
            place = (offset, size, zlib.crc32(header_or_link)) if with_checksums else (offset, size)
            if kind == FILE:
                places[name] = place
            else:
                folder = posixpath.dirname(name) if kind == SYMLINK else ""
                target = header_or_link.decode("utf-8", "surrogateescape")
                targets[name] = posixpath.normpath(posixpath.join(folder, target))
            if is_junk(name):
                continue
            parts = rule(name)
            if parts is None:
                catalog.stray_files.append(name)
                continue
            key, field = parts
            field = name if whole_names else lowered.get(field) or lowered.setdefault(field, field.lower())
            if key != last_key:
                last_key, fields = key, samples.setdefault(key, {})
                scattered = scattered or bool(fields)
            if field in fields:
                if not skips_bad_samples:
                    raise repeat_error(name, offset, key)
                faults.setdefault(key, repeat_error(name, offset, key))
            fields[field] = place
            if kind != FILE:
                linked_fields.append((key, field, name))
    except Damage as damage:
        catalog.damage = damage
        damage.key = damage.key or last_key
        if places:
            places.popitem()  # the damage may lie inside the last file
        unreadable = _resolve_links(samples, linked_fields, targets, places).keys() | faults.keys()
        samples = {key: fields for key, fields in samples.items() if key not in unreadable}
        catalog.add(_complete_samples(samples, last_key, scattered).items())
        catalog.dropped += faults.values() if skips_bad_samples else ()
    return catalog


def _resolve_links(
    samples: dict[str, Fields],
    linked_fields: list[tuple[str, str, str]],
    targets: dict[str, str],
    places: dict[str, ByteRange],
) -> dict[str, Damage]:
    """Give each field that is a link the place of its target, and return the broken links by key.

    `linked_fields` has the `(key, field, member name)` of each such field. `targets` maps the name of each
    link to the name that it points to, and `places` maps the name of each file to its place.
    """
    broken: dict[str, Damage] = {}
    for key, field, name in linked_fields:
        target = name
        for _ in range(_LONGEST_LINK_CHAIN):
            target = targets.get(target, target)
        if target in places:
            samples[key][field] = places[target]
        elif key not in broken:
            broken[key] = Damage(
                f"member {name!r} links to {targets[name]!r}, which is no file in this shard. Make the tar "
                "again with --dereference.",
                key=key,
            )
    return broken


def _complete_samples(samples: dict[str, Fields], last_key: str | None, scattered: bool) -> dict[str, Fields]:
    """Return the samples found before some damage, except those that may have lost members to it.

    The last sample is always left out. If members were `scattered`, so is each sample that lacks a field
    which another sample has.
    """
    all_fields = {field for fields in samples.values() for field in fields} if scattered else set()
    return {key: fields for key, fields in samples.items() if key != last_key and fields.keys() >= all_fields}
