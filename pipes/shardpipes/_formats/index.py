"""Reading and writing the files of an index.

An index is a folder. In it, `counts.json` says how many samples each shard has, and `NAME.offsets` says where
the fields of the samples of shard `NAME` are. The index is either beside the data or apart from it, under a
root folder that the user chooses. Shard names in an index are only ever looked up, never opened or run.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import msgpack

from shardpipes._errors import ShardError, shown
from shardpipes._formats.catalog import Catalog
from shardpipes._io import objects, urls
from shardpipes._io.urls import INDEX_FOLDER, Options, Shard

FORMAT = "shardpipes-index"
VERSION = 1

_log = logging.getLogger("shardpipes")
_LARGEST_FILE = 1 << 30


Offsets: TypeAlias = tuple[int | None, Catalog]
"""The size that a shard had when it was indexed, and the catalog of its samples."""


class Entry(NamedTuple):
    """What an index records about one shard, other than its catalog."""

    size: int | None
    samples: int
    offsets: bool
    """Whether the index has the shard's catalog. It has none for compressed shards and commands."""
    version: str | None = None
    """The shard's modification time or ETag, which only an index apart from the data records.

    An index beside the data is copied along with it, and a copy has another version.
    """
    damage: str | None = None
    """What has ended the count. Only an index apart from the data lists damaged shards."""


class _OffsetsFile(NamedTuple):
    """The contents of a `NAME.offsets` file."""

    entry: Entry
    catalog: Catalog
    series: int | None


class Index(NamedTuple):
    """The folder of an index, and the storage options that are needed to reach it."""

    folder: str
    options: Options

    def __repr__(self) -> str:
        return f"<index {shown(self.folder)!r}>"

    def offsets_url(self, shard: Shard) -> str:
        name = urls.split(shard.url)[1] if urls.is_http(self.folder) else entry_name(shard)
        return urls.join(self.folder, f"{name}.offsets")

    def read_counts(self) -> dict[str, Entry] | None:
        """Return the entries of `counts.json` by name, or `None` if the file is missing or damaged."""
        url = urls.join(self.folder, "counts.json")
        if (data := objects.read_if_exists(url, self.options)) is None:
            return None
        try:
            return {
                name: _parse_entry(entry) for name, entry in _check_format(json.loads(data))["shards"].items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            _warn_of_damage(url, error)
            return None

    def read_entry(self, shard: Shard) -> Entry | None:
        """Return the copy of a shard's entry that is in its offsets file, if that can be read."""
        found = _read_offsets_file(self.offsets_url(shard), self.options)
        return found.entry if found else None

    def read_series(self, shard: Shard) -> int | None:
        """Return the first number of the `ShardWriter` that has written a shard, if that is known."""
        found = _read_offsets_file(self.offsets_url(shard), self.options)
        return found.series if found and found.entry.size == shard.size else None

    def has_counts(self) -> bool:
        return objects.exists(urls.join(self.folder, "counts.json"), self.options)

    def write_counts(self, entries: Mapping[str, Entry | None]) -> int:
        """Merge these entries into `counts.json`, and return how many it has. `None` removes an entry.

        If two writers race, readers find the lost counts in the offsets files.
        """
        known = {**(self.read_counts() or {}), **entries}
        merged = sorted((name, entry) for name, entry in known.items() if entry is not None)
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(_as_dict(entry))}" for name, entry in merged)
        text = f'{{"format": "{FORMAT}", "version": {VERSION}, "shards": {{\n{lines}\n}}}}\n'
        objects.write(urls.join(self.folder, "counts.json"), self.options, text.encode())
        return len(merged)

    def write_offsets(self, shard: Shard, entry: Entry, catalog: Catalog, series: int | None = None) -> None:
        content = {"format": FORMAT, "version": VERSION, "shard": _as_dict(entry)}
        content |= {"end": catalog.end, "pages": catalog.pages if entry.offsets else []}
        content |= {} if series is None else {"series": series}
        objects.write(self.offsets_url(shard), self.options, zlib.compress(msgpack.packb(content)))


def entry_name(shard: Shard) -> str:
    """Return the name under which an index lists a shard: its file name, or else a hash of its URL."""
    if not can_be_beside(shard):
        return _digest(shard.directory + shard.url)
    name = urls.split(shard.url)[1]
    return unquote(name).replace("/", "%2F") if urls.is_http(shard.url) else name


def can_be_beside(shard: Shard) -> bool:
    """Whether an index can lie beside this shard, which rules out commands and URLs with a query."""
    return not shard.url.startswith("pipe:") and urls.without_query(shard.url) == shard.url


def beside(shard: Shard) -> Index:
    """Return the index that belongs beside a shard, whether or not it exists yet."""
    return Index(urls.join(urls.split(shard.path)[0], INDEX_FOLDER), shard.options)


def apart(shard: Shard, root: str) -> Index:
    """Return a shard's index under `root`, which has a subfolder for each folder of data.

    The subfolder's name includes a hash of the data folder's full path or URL.
    """
    data_folder = urls.split(shard.path)[0] if can_be_beside(shard) else "other"
    label = re.sub(r"[^\w.-]", "_", os.path.basename(shown(data_folder)))[:40]
    return Index(urls.join(root, f"{label}-{_digest(data_folder)}"), _options_at(root, shard))


def read_offsets(shard: Shard) -> Offsets | None:
    """Read a shard's catalog from its index, or return `None` if there is no usable one."""
    if shard.offsets is None:
        return None
    found = _read_offsets_file(shard.offsets, _options_at(shard.offsets, shard))
    return (found.entry.size, found.catalog) if found and found.entry.offsets else None


def _options_at(url: str, shard: Shard) -> Options:
    """Return the shard's storage options if it is safe to use them for `url`, and otherwise `None`.

    Credentials for the data must not go to another kind of store, nor HTTP headers to another host.
    """
    parts = 3 if urls.is_http(url) else 1
    return shard.options if url.split("/")[:parts] == shard.url.split("/")[:parts] else None


def _read_offsets_file(url: str, options: Options) -> _OffsetsFile | None:
    if (data := objects.read_if_exists(url, options)) is None:
        return None
    try:
        unpacker = zlib.decompressobj()
        content = _check_format(msgpack.unpackb(unpacker.decompress(data, _LARGEST_FILE)))
        if not unpacker.eof:
            raise ValueError("it is cut short")
        entry = _parse_entry(content["shard"])
        catalog = Catalog(end=int(content["end"]), count=entry.samples, pages=list(content["pages"]))
        return _OffsetsFile(entry, catalog, content.get("series"))
    except (AttributeError, KeyError, TypeError, ValueError, zlib.error) as error:
        _warn_of_damage(url, error)
        return None


def _check_format(content: Any) -> Any:
    """Return the parsed content of an index file, after checking its format name and version."""
    if content["format"] != FORMAT:
        raise ValueError("it is not a shardpipes index")
    if content["version"] != VERSION:
        raise ShardError(
            f"its index has format version {content['version']!r}, and this shardpipes reads version "
            f"{VERSION}. Upgrade shardpipes, or pass index=False to list_shards."
        )
    return content


def _parse_entry(fields: Mapping[str, Any]) -> Entry:
    entry = Entry(
        fields["size"],
        fields["samples"],
        bool(fields["offsets"]),
        fields.get("version"),
        fields.get("damage"),
    )
    if type(entry.samples) is not int or entry.samples < 0:
        raise ValueError(f"{entry.samples!r} is not a count")
    return entry


def _as_dict(entry: Entry) -> dict[str, Any]:
    """Return an entry as it is stored. A missing version or damage is left out, but a missing size is not."""
    return {name: value for name, value in entry._asdict().items() if value is not None or name == "size"}


def _warn_of_damage(url: str, error: Exception) -> None:
    _log.warning(
        "The index file %r is damaged (%.100r) and ignored. Run `shardpipes index`.", shown(url), error
    )


def _digest(text: str) -> str:
    return hashlib.blake2b(ascii(text).encode(), digest_size=8).hexdigest()
