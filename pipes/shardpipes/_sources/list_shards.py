"""`list_shards`, the source that gives the names of shards."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardpipes._errors import GraphError
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._io import listing
from shardpipes._io.urls import Shard
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.keyed_random import digest
from shardpipes._model.ledger import Numbering, SourceRecord
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._model.shard_table import Dataset
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._sources.mix import mix
from shardpipes._sources.shard_lists import find_shards, info_of_shards, shards_signature
from shardpipes._sources.shard_source import PLAIN_LIST, ShardSource, first_uid


def list_shards(
    urls: listing.Urls | Pipe,
    *,
    split: str | None = None,
    index: bool | str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Pipe:
    """Make a pipe of shard names. The shards are listed once, by this call, so a missing one raises now.

    Args:
        urls: A path, an fsspec URL, a `pipe:` command, `{000..123}` braces, a glob, a folder, or a list of
            these. A pipe of shards is returned as it is, and a YAML file is read by `mix`, so that a named
            graph can be given either.
        split: Take only the files of this split, such as "train", by their names and those of their folders.
        index: `None` uses an index beside the data if there is one, and `False` uses no index. `True` also
            scans the shards that have no index, once, and keeps the result in the user's cache folder. A
            path or URL names another place to keep that result.
        storage_options: Options for the fsspec filesystem.
    """
    stage = ListShards.name
    if isinstance(urls, Pipe):
        if (
            info_of(urls).kind not in (Kind.SHARDS, Kind.UNKNOWN)
            or (split, index, storage_options) != (None,) * 3
        ):
            raise GraphError("a pipe must hold shard names, and takes no other argument.", stage=stage)
        return urls
    names: list[Any] = urls if isinstance(urls, list) else [urls]
    if len(names) == 1 and str(names[0]).lower().endswith((".yaml", ".yml")):
        if split is not None:
            raise GraphError("a mixture takes no split. Give one to each of its entries.", stage=stage)
        return mix(names[0], index=True if index is None else index, storage_options=storage_options)
    shards = find_shards(stage, urls, index, storage_options, split=split)
    return Pipe(ListShards(shards), (), info_of_shards(shards))


@dataclass
class ListShards(ShardSource):
    """Gives one item for each shard."""

    shards: list[Shard]
    name = "list_shards"
    _latest_items: tuple[SourceRecord | None, list[Item]] | None = field(default=None, init=False, repr=False)
    first_dataset = PLAIN_LIST

    def __post_init__(self) -> None:
        self.datasets = [Dataset("", self.shards)]

    def slices(
        self, node: Node, context: Context, numberings: list[Numbering]
    ) -> Iterator[tuple[int, ShardSlice]]:
        [(dataset, numbers)] = numberings
        return zip(map(first_uid(dataset, 0).__add__, numbers), map(ShardSlice, self.shards), strict=True)

    def _items(self, node: Node, context: Context) -> Iterator[Item]:
        """The items depend on nothing but the ledger, so a long list is built only once for each."""
        record = context.ledger.sources.get(context.scope()) if context.ledger else None
        if (latest := self._latest_items) is None or latest[0] is not record:
            latest = self._latest_items = record, list(super()._items(node, context))
        return iter(latest[1] if context.only_shard is None else [latest[1][context.only_shard]])

    def length(self, node: Node, context: Context) -> int:
        return len(self.shards) if context.ledger is None else super().length(node, context)

    def signature(self) -> dict[str, Any]:
        return self._signature

    def contents(self) -> dict[str, Any]:
        return self._contents

    @cached_property
    def _contents(self) -> dict[str, Any]:
        counts = [shard.samples for shard in self.shards]
        return {} if None in counts else {"numbers of samples": f"{digest(counts):016x}"}

    @cached_property
    def _signature(self) -> dict[str, Any]:
        return shards_signature(self.shards)


@dataclass
class OneSlice(Operator):
    """Gives one part of one shard, for a look-up outside any loader."""

    part: ShardSlice
    name = ListShards.name
    behaviour = Behaviour(Effect.LISTS)

    def __post_init__(self) -> None:
        self.shards = [self.part.shard]

    def run(self, node: Node, context: Context, state: State) -> Stream:
        yield (0, (self.part.shard.url, None, self.part), None, self.part.shard.url), 1
