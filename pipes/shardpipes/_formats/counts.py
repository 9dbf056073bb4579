"""Finding out how many samples shards have: from an index, from a count published nearby, or by a scan."""

from __future__ import annotations

import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator

from filelock import FileLock

from shardpipes._errors import ShardError, plural, shown
from shardpipes._formats import index
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.each_shard import catalogs_of
from shardpipes._formats.index import Entry, Index
from shardpipes._formats.registry import format_of
from shardpipes._io import urls
from shardpipes._io.thread_pool import concurrently
from shardpipes._io.urls import Shard

_log = logging.getLogger("shardpipes")


def with_counts(shards: list[Shard], root: str | None) -> list[Shard]:
    """Return the shards with `samples` and `offsets` filled in wherever they can be found.

    The index beside the data is tried first, and then the counts that the shards' writer published, such as
    img2dataset's statistics. If `root` names a folder for indexes, the remaining shards are looked up there,
    and those that are missing are scanned and added to it.
    """
    found: dict[str, Shard] = {}
    for location, group in _group_by_index([shard for shard in shards if index.can_be_beside(shard)], None):
        found |= _look_up(location, group, apart=False) or _published_counts(group)
    if root is not None:
        for location, group in _group_by_index([shard for shard in shards if shard.url not in found], root):
            found |= _look_up_or_scan(location, group)
    return [found.get(shard.url, shard) for shard in shards]


def write_index(shards: list[Shard], root: str | None) -> Iterator[tuple[Shard, int, ShardError | None]]:
    """Scan and index each shard, and yield it with its number of complete samples and any damage.

    The index goes under `root`, or beside the data if `root` is `None`. Damaged shards are left out of it.
    """
    for location, group in _group_by_index(shards, root):
        if root is None and not index.can_be_beside(group[0]):
            raise ShardError("an index cannot be stored beside it. Name another folder.", url=group[0].url)
        entries: dict[str, Entry | None] = {}
        for shard, entry, catalog in _scan_shards(group, apart=root is not None):
            if catalog.damage is None:
                location.write_offsets(shard, entry, catalog)
            entries[index.entry_name(shard)] = entry if catalog.damage is None else None
            yield shard, entry.samples, catalog.damage
        location.write_counts(entries)


def _group_by_index(shards: list[Shard], root: str | None) -> list[tuple[Index, list[Shard]]]:
    """Group the shards by folder, without duplicates, and pair each group with its index."""
    groups: defaultdict[str, dict[str, Shard]] = defaultdict(dict)
    for shard in shards:
        groups[urls.split(shard.url)[0] if index.can_be_beside(shard) else "pipe:"][shard.url] = shard
    lists = [list(group.values()) for group in groups.values()]
    return [
        (index.beside(group[0]) if root is None else index.apart(group[0], root), group) for group in lists
    ]


def _look_up(location: Index, group: list[Shard], *, apart: bool) -> dict[str, Shard]:
    """Return, by URL, the shards that have an up-to-date entry in this index, with their counts.

    An entry must match the shard's size. If the index is kept `apart` from the data, it must match the
    shard's version too. A shard that `counts.json` does not cover is looked up in its offsets file.
    """
    counts = location.read_counts()
    if counts is None:
        return {}

    def with_entry(shard: Shard, entry: Entry | None) -> Shard | None:
        if entry is None or entry.size != shard.size or (apart and entry.version != shard.version):
            return None
        offsets_url = location.offsets_url(shard) if entry.offsets else None
        return shard._replace(samples=entry.samples, offsets=offsets_url)

    counted = (with_entry(shard, counts.get(index.entry_name(shard))) for shard in group)
    found = {shard.url: shard for shard in counted if shard is not None}
    if rest := [shard for shard in group if shard.url not in found]:
        found |= _find_if_first_found(lambda shard: with_entry(shard, location.read_entry(shard)), rest)
    if not apart and (stale := [s for s in rest if s.url not in found and index.entry_name(s) in counts]):
        _log.warning(
            "Shards that have changed since they were indexed have no known count: %d, such as %r. "
            "Run `shardpipes index` again.",
            len(stale),
            shown(stale[0].url),
        )
    return found


def _published_counts(group: list[Shard]) -> dict[str, Shard]:
    """Return, by URL, the shards whose writer recorded a count near them, with that count."""

    def counted(shard: Shard) -> Shard | None:
        count = format_of(shard.url).published_count(shard)
        return None if count is None else shard._replace(samples=count)

    return _find_if_first_found(counted, group)


def _find_if_first_found(find: Callable[[Shard], Shard | None], shards: list[Shard]) -> dict[str, Shard]:
    """Call `find` on the first shard, and on the others only if that call finds something.

    Each call may cost a request, which is worth making for every shard only if the first one succeeds.
    """
    if (first := find(shards[0])) is None:
        return {}
    rest = concurrently(find, shards[1:]) if urls.protocol(first.url) else map(find, shards[1:])
    return {shard.url: shard for shard in (first, *rest) if shard is not None}


def _look_up_or_scan(location: Index, group: list[Shard]) -> dict[str, Shard]:
    """Look the shards up in an index that is apart from the data, first adding any that it lacks."""
    found = _look_up(location, group, apart=True)
    if len(found) == len(group):
        return found
    with _scan_lock(location):
        found = _look_up(location, group, apart=True)  # another rank may have scanned meanwhile
        entries = {}
        if rest := [shard for shard in group if shard.url not in found]:
            _log.warning(
                "Counting the samples of %s, once, for %r.",
                plural(len(rest), "shard"),
                shown(location.folder),
            )
        for shard, entry, catalog in _scan_shards(rest, apart=True):
            # A damaged shard gets no offsets, so `load_tar` finds the damage itself and obeys `on_error`.
            location.write_offsets(shard, entry, catalog)
            entries[index.entry_name(shard)] = entry
        if entries:
            location.write_counts(entries)
    return _look_up(location, group, apart=True)


def _scan_lock(location: Index) -> contextlib.AbstractContextManager[object]:
    """Lock a local index. The ranks of a node all get here at once, and only one should scan."""
    if urls.protocol(location.folder):
        return contextlib.nullcontext()
    try:
        os.makedirs(location.folder, exist_ok=True)
        return FileLock(os.path.join(location.folder, "lock")).acquire()
    except OSError as error:
        raise ShardError(f"no index can be kept in {location.folder!r}: {error.strerror}.") from None


def _scan_shards(shards: list[Shard], *, apart: bool) -> Iterator[tuple[Shard, Entry, Catalog]]:
    """Scan each shard, ignoring any index that it has, and yield it with its entry and catalog."""
    for shard, catalog, is_seekable in catalogs_of([shard._replace(offsets=None) for shard in shards]):
        has_offsets = is_seekable and catalog.damage is None and shard.size is not None
        yield shard, Entry(shard.size, catalog.count, has_offsets, shard.version if apart else None), catalog
