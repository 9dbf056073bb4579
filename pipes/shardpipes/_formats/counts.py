"""Finding out how many samples shards have: from an index, from a count published nearby, or by a scan."""

from __future__ import annotations

import contextlib
import hashlib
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
from shardpipes._io import settings, urls
from shardpipes._io.job_store import once_for_the_job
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
    shortened: dict[str, Shard] = {}
    for location, group in _group_by_index([shard for shard in shards if index.can_be_beside(shard)], None):
        indexed = _look_up(location, group, apart=False)
        shortened |= {url: shard for url, shard in indexed.items() if shard.samples is None}
        found |= {url: shard for url, shard in indexed.items() if url not in shortened} or _published_counts(
            group
        )
    if root is not None:
        for location, group in _group_by_index([shard for shard in shards if shard.url not in found], root):
            found |= _look_up_or_scan(location, group, is_the_users=root != settings.index_folder())
    for url, shard in shortened.items():
        found[url] = found.get(url, shard)._replace(damage=shard.damage)
    return [found.get(shard.url, shard) for shard in shards]


def counted_in_the_cache(shards: list[Shard]) -> list[Shard]:
    """Return the shards with counts and offsets from the user's cache folder, to which they are added."""
    found: dict[str, Shard] = {}
    for location, group in _group_by_index(shards, settings.index_folder()):
        found |= _look_up_or_scan(location, group, is_the_users=False)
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
    shard's version too. A shard that `counts.json` does not cover is looked up in its offsets file. One that
    is shorter than its entry says is returned with that damage and no count.
    """
    counts = location.read_counts()
    if counts is None:
        return {}

    def with_entry(shard: Shard, entry: Entry | None) -> Shard | None:
        if entry is None or entry.size != shard.size or (apart and entry.version != shard.version):
            return None
        offsets_url = location.offsets_url(shard) if entry.offsets else None
        return shard._replace(samples=entry.samples, offsets=offsets_url, damage=entry.damage)

    counted = (with_entry(shard, counts.get(index.entry_name(shard))) for shard in group)
    found = {shard.url: shard for shard in counted if shard is not None}
    if rest := [shard for shard in group if shard.url not in found]:
        found |= _find_if_first_found(lambda shard: with_entry(shard, location.read_entry(shard)), rest)
    stale = {
        s.url: (s, counts[name])
        for s in rest
        if s.url not in found and (name := index.entry_name(s)) in counts
    }
    for url, (shard, entry) in list(stale.items()):
        if (shard.size or 0) < (entry.size or 0):
            damage = (
                f"it has {shard.size:,} bytes, and its index says {entry.size:,}, so it may have been cut "
                "short. Copy it again. If it is meant to be shorter, run `shardpipes index` on it."
            )
            found[url] = stale.pop(url)[0]._replace(damage=damage)
    if stale and not apart:
        _log.warning(
            "Shards that have grown since they were indexed have no known count: %d, such as %r. "
            "Run `shardpipes index` again.",
            len(stale),
            shown(next(iter(stale))),
        )
    return found


def _published_counts(group: list[Shard]) -> dict[str, Shard]:
    """Return, by URL, the shards whose writer recorded a count near them, with that count."""

    def counted(shard: Shard) -> Shard | None:
        count = format_of(shard.url).published_count(shard)
        return None if count is None else shard._replace(samples=count)

    if not (urls.protocol(group[0].url) and format_of(group[0].url).holds_its_count):
        return _find_if_first_found(counted, group)
    # A store may limit the rate of requests, so each file is opened once on a node, and if possible in a job.
    cache = index.apart(group[0], settings.index_folder())
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ShardError):  # there may be no place for a cache
            stack.enter_context(_scan_lock(cache))
        found = _up_to_date(cache, group)
        rest = [shard for shard in group if shard.url not in found]
        counts = once_for_the_job(
            lambda shard: format_of(shard.url).published_count(shard), rest, _name_in_the_job
        )
        new = {
            shard.url: shard._replace(samples=count)
            for shard, count in zip(rest, counts, strict=True)
            if count is not None
        }
        entries = {
            index.entry_name(s): Entry(s.size, s.samples or 0, False, s.version)
            for s in new.values()
            if s.version
        }
        if entries:
            with contextlib.suppress(ShardError):
                cache.write_counts(entries)
    return {url: shard for url, shard in found.items() if shard.damage is None} | new


def _name_in_the_job(shard: Shard) -> str:
    return hashlib.blake2b(ascii((shard.url, shard.size, shard.version)).encode(), digest_size=16).hexdigest()


def _up_to_date(location: Index, group: list[Shard]) -> dict[str, Shard]:
    return {
        url: shard
        for url, shard in _look_up(location, group, apart=True).items()
        if shard.samples is not None
    }


def _find_if_first_found(find: Callable[[Shard], Shard | None], shards: list[Shard]) -> dict[str, Shard]:
    """Call `find` on the first shard, and on the others only if that call finds something.

    Each call may cost a request, which is worth making for every shard only if the first one succeeds.
    """
    if (first := find(shards[0])) is None:
        return {}
    rest = concurrently(find, shards[1:]) if urls.protocol(first.url) else map(find, shards[1:])
    return {shard.url: shard for shard in (first, *rest) if shard is not None}


def _look_up_or_scan(location: Index, group: list[Shard], *, is_the_users: bool) -> dict[str, Shard]:
    """Look the shards up in an index that is apart from the data, first adding any that it lacks.

    An index that the user has named also says how long the shards should be.
    """
    found = _look_up(location, group, apart=True)
    if shortened := [shard for shard in found.values() if shard.samples is None and is_the_users]:
        raise ShardError(f"{shortened[0].damage} Name that index with --out.", url=shortened[0].url)
    if sum(shard.samples is not None for shard in found.values()) == len(group):
        return found
    with _scan_lock(location):
        found = _up_to_date(location, group)  # another rank may have scanned meanwhile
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
        damage = None if catalog.damage is None else catalog.damage.args[0]
        yield (
            shard,
            Entry(shard.size, catalog.count, has_offsets, shard.version if apart else None, damage),
            catalog,
        )
