"""The source that lists shards."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardpipes._core.context import Context
from shardpipes._core.item import State, Stream
from shardpipes._core.keys import digest
from shardpipes._core.pipe import Pipe
from shardpipes._core.plan import Node
from shardpipes._core.stage import Flow, Kind, Stage
from shardpipes._errors import ShardError
from shardpipes._storage import listing


def list_shards(urls: listing.Urls) -> Pipe:
    """The names of shards: a path, `{000..123}` braces, a glob, a folder, or a list of these.

    The shards are listed here, once, so a missing one is an error now and every epoch sees the same ones.
    """
    try:
        return Pipe(_Shards(listing.list_shards(urls)), (), Flow(Kind.SHARDS))
    except ShardError as error:
        error.stage = _Shards.name
        raise


@dataclass
class _Shards(Stage):
    shards: list[listing.Shard]
    name = "list_shards"

    def run(self, node: Node, context: Context, state: State) -> Stream:
        for ordinal in range(state or 0, len(self.shards)):
            url = self.shards[ordinal].url
            yield (ordinal, (url, None), None, url), ordinal + 1

    def length(self, context: Context, *inputs: int | None) -> int:
        return len(self.shards)

    def signature(self) -> dict[str, Any]:
        return self._signature

    @cached_property
    def _signature(self) -> dict[str, Any]:
        """Names count from the shards' common folder, so a dataset may move."""
        urls = [shard.url.replace(os.sep, "/") for shard in self.shards]
        root = os.path.commonprefix(urls).rfind("/") + 1  # noqa: RUF071 (cut at a slash)
        return {
            "number of shards": len(urls),
            "shard names": f"{digest([url[root:] for url in urls]):016x}",
            "shard sizes": f"{digest([shard.size for shard in self.shards]):016x}",
        }
