"""The source that lists shards."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardpipes._core.context import Context
from shardpipes._core.item import State, Stream
from shardpipes._core.keys import digest
from shardpipes._core.pipe import Pipe
from shardpipes._core.plan import Node
from shardpipes._core.stage import Flow, Kind, Stage
from shardpipes._errors import GraphError, ShardError, redact
from shardpipes._stages.pieces import Piece
from shardpipes._storage import listing, settings
from shardpipes._storage.counting import with_counts
from shardpipes._storage.urls import Shard, absolute, protocol, without_query


def list_shards(
    urls: listing.Urls | Pipe,
    *,
    index: bool | str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Pipe:
    """The names of shards. They are listed here, once, so a missing one is an error now.

    Args:
        urls: A path, an fsspec URL, a `pipe:` command, `{000..123}` braces, a glob, a folder, or a list of
            these. A pipe of shards is returned as it is, so that a named graph can be given one.
        index: `None` uses an index beside the data if there is one, and `False` none. `True` also scans
            the shards that have none, once, and keeps the result in the user's cache folder. A path or URL
            names another place to keep it.
        storage_options: For the fsspec filesystem.
    """
    if isinstance(urls, Pipe):
        if urls._flow.kind not in (Kind.SHARDS, Kind.UNKNOWN) or (index, storage_options) != (None, None):
            raise GraphError("a pipe must hold shard names, and takes no other argument.", stage=_Shards.name)
        return urls
    shards = find_shards(_Shards.name, urls, index, storage_options)
    return Pipe(_Shards(shards), (), flow_of(shards))


def find_shards(stage: str, urls: listing.Urls, index: Any, options: Mapping[str, Any] | None) -> list[Shard]:
    if not isinstance(index, bool | str | os.PathLike | None):
        raise GraphError(f"index must be None, True, False or a place, not {index!r}.", stage=stage)
    if not isinstance(options, Mapping | None):
        raise GraphError(f"storage_options must be a dict, not {type(options).__name__}.", stage=stage)
    try:
        shards = listing.list_shards(urls, dict(options) if options else None)
        if index is False:
            return shards
        return with_counts(
            shards, settings.index_folder() if index is True else absolute(index) if index else None
        )
    except ShardError as error:
        error.stage = stage
        raise


def flow_of(shards: list[Shard]) -> Flow:
    counted = all(shard.samples is not None for shard in shards)
    return Flow(Kind.SHARDS, counted=counted, remote=any(protocol(shard.url) for shard in shards))


def identity(shards: list[Shard]) -> dict[str, Any]:
    """Names count from the shards' common folder, so a dataset may move, also to or from a store."""
    urls = [
        redact(s.url) if protocol(s.url) == "pipe" else without_query(s.url).replace(os.sep, "/")
        for s in shards
    ]
    root = os.path.commonprefix(urls).rfind("/") + 1  # noqa: RUF071 (cut at a slash)
    return {
        "number of shards": len(urls),
        "shard names": f"{digest([url[root:] for url in urls]):016x}",
        "shard sizes": f"{digest([shard.size for shard in shards]):016x}",
    }


@dataclass
class _Shards(Stage):
    shards: list[Shard]
    name = "list_shards"

    def run(self, node: Node, context: Context, state: State) -> Stream:
        for ordinal in range(state or 0, len(self.shards)):
            shard = self.shards[ordinal]
            yield (ordinal, (shard.url, None, Piece(shard)), None, shard.url), ordinal + 1

    def length(self, node: Node, context: Context) -> int:
        return len(self.shards)

    def signature(self) -> dict[str, Any]:
        return self._signature

    @cached_property
    def _signature(self) -> dict[str, Any]:
        return identity(self.shards)
