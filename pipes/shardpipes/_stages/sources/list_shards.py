"""`list_shards`, the source that gives the names of shards."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

from shardpipes._errors import GraphError
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._io import listing
from shardpipes._io.urls import Shard
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.keyed_random import digest
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._model.stream_info import Kind
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node, Operator
from shardpipes._stages.sources.mix import mix
from shardpipes._stages.sources.shard_lists import find_shards, info_of_shards, shard_item, shards_signature


def list_shards(
    urls: listing.Urls | Pipe,
    *,
    index: bool | str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Pipe:
    """Make a pipe of shard names. The shards are listed once, by this call, so a missing one raises now.

    Args:
        urls: A path, an fsspec URL, a `pipe:` command, `{000..123}` braces, a glob, a folder, or a list of
            these. A pipe of shards is returned as it is, and a YAML file is read by `mix`, so that a named
            graph can be given either.
        index: `None` uses an index beside the data if there is one, and `False` uses no index. `True` also
            scans the shards that have no index, once, and keeps the result in the user's cache folder. A
            path or URL names another place to keep that result.
        storage_options: Options for the fsspec filesystem.
    """
    stage = _ListShards.name
    if isinstance(urls, Pipe):
        if info_of(urls).kind not in (Kind.SHARDS, Kind.UNKNOWN) or (index, storage_options) != (None, None):
            raise GraphError("a pipe must hold shard names, and takes no other argument.", stage=stage)
        return urls
    names: list[Any] = urls if isinstance(urls, list) else [urls]
    if len(names) == 1 and str(names[0]).lower().endswith((".yaml", ".yml")):
        return mix(names[0], index=True if index is None else index, storage_options=storage_options)
    shards = find_shards(stage, urls, index, storage_options)
    return Pipe(_ListShards(shards), (), info_of_shards(shards))


@dataclass
class _ListShards(Operator):
    """Gives one item for each shard. Its state is the number of shards that it has given."""

    shards: list[Shard]
    name = "list_shards"
    behaviour = Behaviour(Effect.LISTS)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        yield from islice(zip(self._items, count(1)), node.load_state(state, 0), None)

    def length(self, node: Node, context: Context) -> int:
        return len(self.shards)

    def signature(self) -> dict[str, Any]:
        return self._signature

    def contents(self) -> dict[str, Any]:
        return self._contents

    @cached_property
    def _contents(self) -> dict[str, Any]:
        counts = [shard.samples for shard in self.shards]
        return {} if None in counts else {"numbers of samples": f"{digest(counts):016x}"}

    @cached_property
    def _items(self) -> list[Item]:
        return [shard_item(number, ShardSlice(shard)) for number, shard in enumerate(self.shards)]

    @cached_property
    def _signature(self) -> dict[str, Any]:
        return shards_signature(self.shards)
