"""Comparing the shards that a state names with those that a source lists today."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardpipes._errors import StateError, plural, shown
from shardpipes._io.urls import Shard
from shardpipes._model.keyed_random import digest
from shardpipes._model.shard_table import Dataset, Match, ShardTable, is_hidden, match, plain_names
from shardpipes._sources.shard_source import Succession, Successor

_NAMES_SHOWN = 3


class ShardChanges(NamedTuple):
    datasets: list[Dataset]
    """The datasets as they were saved. A shard that is no longer listed has the URL at which it should be."""
    succession: Succession
    description: list[str]


def compare_shards(tables: list[ShardTable], datasets: Sequence[Dataset]) -> ShardChanges:
    pairs = _paired(tables, datasets)
    saved, successors = [], []
    for table, (index, found), folder, name in zip(
        tables, pairs, _folders(tables, pairs), _dataset_names(tables, datasets), strict=True
    ):
        today = datasets[index or 0]  # for a removed dataset, any other lends its storage options
        rewritten = _rewritten(table, found, today)
        places = [None if at in rewritten else place for at, place in enumerate(found.places)]
        shards = [
            _unlisted(table, at, None if at in rewritten else folder, today.shards[0])
            if place is None
            else _with_count(today.shards[place], table.counts[at])
            for at, place in enumerate(places)
        ]
        saved.append(Dataset(name, shards, table.wanted))
        successors.append(Successor(table, index, places, frozenset(rewritten)))
    succession = Succession(successors, datasets)
    return ShardChanges(saved, succession, list(filter(None, _description(saved, succession))))


def _description(saved: list[Dataset], succession: Succession) -> Iterator[str]:
    """Say what has changed, or raise if a shard has changed its source."""
    successors, datasets = succession
    removed: list[Shard] = []
    kept: dict[int | None, set[int | None]] = {}
    for then, (_, index, places, _) in zip(saved, successors, strict=True):
        removed += [shard for shard, place in zip(then.shards, places, strict=True) if place is None]
        kept[index] = set(places)
        if index is None:
            yield "a source was removed"
        elif then.wanted not in (0, (now := datasets[index]).wanted) and now.name:
            yield f"the source {now.name!r} gives {now.wanted:,} samples, not {then.wanted:,}"
    added: list[Shard] = []
    for index, now in enumerate(datasets):
        added += [shard for place, shard in enumerate(now.shards) if place not in kept.get(index, ())]
        if index not in kept and now.name:
            yield f"the source {now.name!r} was added"
    if moved := {shard.url for shard in removed} & {shard.url for shard in added}:
        raise StateError(f"the shard {shown(min(moved))!r} has gone from one source to another.")
    parts = 1 if len(saved) == len(datasets) == 1 else 2
    yield _listing(removed, "removed", parts)
    yield _listing(added, "added", parts)


def _with_count(shard: Shard, count: int | None) -> Shard:
    """A saved split may rest on the count, even if the index has gone since."""
    return shard if shard.samples is not None or count is None else shard._replace(samples=count)


def _paired(tables: list[ShardTable], datasets: Sequence[Dataset]) -> list[tuple[int | None, Match]]:
    """Find each table's dataset by its name, or else by its shards, preferably where they were."""
    by_name = {digest(dataset.name): index for index, dataset in enumerate(datasets)}
    pairs = {
        number: (index, match(table, datasets[index]))
        for number, table in enumerate(tables)
        if (index := by_name.get(table.name_digest)) is not None
    }
    free = set(range(len(datasets))) - {index for index, _ in pairs.values()}
    candidates = [
        (number, index, found)
        for number, table in enumerate(tables)
        for index in sorted(free)
        if number not in pairs and (found := match(table, datasets[index])).found
    ]
    for number, index, found in sorted(candidates, key=lambda one: (one[2].has_moved, -one[2].found)):
        if number not in pairs and index in free:
            pairs[number] = index, found
            free.remove(index)
    return [pairs.get(number, (None, match(table, Dataset("", [])))) for number, table in enumerate(tables)]


def _folders(tables: list[ShardTable], pairs: list[tuple[int | None, Match]]) -> list[str | None]:
    """Return each table's folder. That of a removed source is found from the sources that remain."""
    shared = [
        found.folder.removesuffix(table.subfolder)
        for table, (_, found) in zip(tables, pairs, strict=True)
        if found.folder is not None and found.folder.endswith(table.subfolder)
    ]
    return [
        shared[0] + table.subfolder
        if found.folder is None and shared and not is_hidden(table.subfolder)
        else found.folder
        for table, (_, found) in zip(tables, pairs, strict=True)
    ]


def _dataset_names(tables: list[ShardTable], datasets: Sequence[Dataset]) -> list[str]:
    """Return the saved datasets' names. One that is gone gets a name that sorts as its own did."""
    known, names, name = {digest(dataset.name): dataset.name for dataset in datasets}, {}, ""
    for table in sorted(tables, key=lambda table: table.name_order):
        name = names[table.name_order] = known.get(table.name_digest, name + "\0")
    return [names[table.name_order] for table in tables]


def _rewritten(table: ShardTable, found: Match, today: Dataset) -> set[int]:
    """Return the places of the table's shards that are still listed, but have another size or count."""
    listed = set(plain_names(today.shards)) if None in found.places and not found.has_moved else set()
    return {
        at
        for at, (name, count, place) in enumerate(zip(table.names, table.counts, found.places, strict=True))
        if (
            f"{found.folder}{name}" in listed
            if place is None
            else _differ(count, today.shards[place].samples)
        )
    }


def _differ(count: int | None, other: int | None) -> bool:
    return None not in (count, other) and count != other


def _unlisted(table: ShardTable, at: int, folder: str | None, neighbour: Shard) -> Shard:
    """Describe a shard that is no longer listed. If its folder is not known, it cannot be opened."""
    name = table.names[at]
    url = (
        f"(unknown folder {table.folder_digest & 0xFFFFFF:x})/{name}"
        if folder is None or is_hidden(name)
        else folder + name
    )
    return Shard(
        url, table.sizes[at], None, neighbour.options, samples=table.counts[at], directory=neighbour.directory
    )


def _listing(shards: list[Shard], verb: str, parts: int) -> str:
    """Return a clause such as "1 shard was removed ('007.tar')", with so many parts of each path."""
    if not shards:
        return ""
    names = ", ".join(
        repr("/".join(shown(name).split("/")[-parts:])) for name in plain_names(shards[:_NAMES_SHOWN])
    )
    more = " and others" if len(shards) > _NAMES_SHOWN else ""
    return f"{plural(len(shards), 'shard')} {'was' if len(shards) == 1 else 'were'} {verb} ({names}{more})"
