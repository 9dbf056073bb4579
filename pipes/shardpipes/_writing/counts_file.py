"""Keeping an index's `counts.json` up to date while shards are written, in linear time.

The file is written whole, so it is written each time that the shards have grown by a quarter, and at the
end. Until then, readers find the counts of the latest shards in their files of offsets.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from shardpipes._formats import index as indexes
from shardpipes._io.thread_pool import concurrently
from shardpipes._io.urls import Shard, protocol


@dataclass
class _Folder:
    index: indexes.Index
    listed: int = 0
    """How many shards the file had when this process last wrote it."""
    waiting: list[Shard] = field(default_factory=list)


_folders: dict[str, _Folder] = {}


def note_indexed(shard: Shard, *, at_once: bool = False) -> None:
    """Note a shard whose file of offsets has been written or removed."""
    index = indexes.beside(shard)
    folder = _folders.setdefault(index.folder, _Folder(index))
    folder.index = index
    folder.waiting.append(shard)
    if at_once or 4 * len(folder.waiting) >= folder.listed or not index.has_counts():
        _write(folder)


def write_waiting_counts() -> None:
    while _folders:
        folder = _folders.popitem()[1]
        if folder.waiting and folder.index.has_counts():  # the folder may have been deleted since
            _write(folder)


def _write(folder: _Folder) -> None:
    shards, folder.waiting = folder.waiting, []
    each = concurrently if protocol(folder.index.folder) else map
    entries: Iterable[indexes.Entry | None] = each(folder.index.read_entry, shards)
    folder.listed = folder.index.write_counts(
        dict(zip(map(indexes.entry_name, shards), entries, strict=True))
    )
