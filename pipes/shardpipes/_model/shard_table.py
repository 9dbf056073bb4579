"""How a state names its shards, so that they can be found again in a list that has changed.

Checkpoints get published, so a table has no URL and no command. It has each shard's name within the folder of
its dataset, and only a digest of that folder.
"""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from shardpipes._errors import redact
from shardpipes._io.urls import Shard, common_folder, protocol, without_query
from shardpipes._model.keyed_random import digest

_HIDDEN = "?"
"""This starts the digest that takes the place of a name which must not be saved."""


class Dataset(NamedTuple):
    """The shards of `list_shards`, or those of one entry of a mixture."""

    name: str
    shards: list[Shard]
    wanted: int = 0
    """How many samples it contributes to an epoch of a mixture."""


class ShardTable(NamedTuple):
    """What a state records of a `Dataset`."""

    name_digest: int
    name_order: int
    """The place of its name among the sorted names of a mixture, on which the split among ranks depends."""
    wanted: int
    folder_digest: int
    subfolder: str
    """Its folder, within the folder that all datasets of the mixture share."""
    names: list[str]
    sizes: list[int | None]
    counts: list[int | None]

    def only(self, places: Sequence[int]) -> ShardTable:
        """Return the table of the shards at these places."""
        return self._replace(
            names=[self.names[at] for at in places],
            sizes=[self.sizes[at] for at in places],
            counts=[self.counts[at] for at in places],
        )


class Match(NamedTuple):
    """Where the shards of a table are in today's list."""

    folder: str | None
    """The table's folder today, if that is known."""
    has_moved: bool
    places: list[int | None]
    """For each shard of the table, this has the place of today's shard with the same name and size."""

    @property
    def found(self) -> int:
        return len(self.places) - self.places.count(None)


def plain_names(shards: Sequence[Shard]) -> list[str]:
    """Return the shards' URLs without the parts that may change from run to run, such as signatures."""
    urls = [shard.url for shard in shards]
    return [redact(u) if protocol(u) == "pipe" else without_query(u).replace(os.sep, "/") for u in urls]


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN)


def tables_of(datasets: Sequence[Dataset]) -> list[ShardTable]:
    names = [plain_names(dataset.shards) for dataset in datasets]
    folders = list(map(common_folder, names))
    shared, order = common_folder(folders), sorted(dataset.name for dataset in datasets)
    return [
        ShardTable(
            digest(dataset.name),
            order.index(dataset.name),
            dataset.wanted,
            digest(folder),
            _saved_name(folder, shared),
            [_saved_name(name, folder) for name in own_names],
            [shard.size for shard in dataset.shards],
            [shard.samples for shard in dataset.shards],
        )
        for dataset, own_names, folder in zip(datasets, names, folders, strict=True)
    ]


def match(table: ShardTable, dataset: Dataset) -> Match:
    """Find the table's shards among those of a dataset.

    If none is in the table's folder any more, the data may have moved. The folder in which most of them are
    found then takes its place, unless both it and the dataset have other names than before.
    """
    shards, names = dataset.shards, plain_names(dataset.shards)
    parents = {name[: name.rfind("/") + 1] for name in names}
    folders = {"", *(parent[: at + 1] for parent in parents for at, c in enumerate(parent) if c == "/")}

    def within(folder: str, has_moved: bool) -> Match:
        free: defaultdict[tuple[str, int | None], deque[int]] = defaultdict(deque)
        for place, (name, shard) in enumerate(zip(names, shards, strict=True)):
            if name.startswith(folder):
                free[_saved_name(name, folder), shard.size].append(place)
        wanted = map(free.get, zip(table.names, table.sizes, strict=True))
        return Match(folder, has_moved, [places.popleft() if places else None for places in wanted])

    if same := [folder for folder in folders if digest(folder) == table.folder_digest]:
        return within(same[0], False)
    nowhere = Match(None, True, [None] * len(table.names))
    is_renamed = digest(dataset.name) != table.name_digest and not is_hidden(table.subfolder)
    ending = (
        "/" + table.subfolder.rstrip("/").rpartition("/")[2] + "/" if is_renamed and table.subfolder else ""
    )
    candidates = [within(folder, True) for folder in sorted(folders) if f"/{folder}".endswith(ending)]
    return max([nowhere, *candidates], key=lambda candidate: candidate.found)


def _saved_name(name: str, folder: str) -> str:
    within = name[len(folder) :]
    is_private = name.startswith("pipe:") or "://" in within or "@" in within
    return f"{_HIDDEN}{digest(within):016x}" if is_private else within
