"""Helpers for the sources of shards, which list them, count them and describe them in a state."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardpipes._errors import GraphError, ShardError
from shardpipes._formats.counts import with_counts
from shardpipes._formats.discovery import discover_shards
from shardpipes._io import listing, settings
from shardpipes._io.urls import Shard, absolute, common_folder, protocol
from shardpipes._model.garbage_collector import collector_paused
from shardpipes._model.keyed_random import digest
from shardpipes._model.keys import with_key_prefixes
from shardpipes._model.shard_table import plain_names
from shardpipes._model.stream_info import Kind, StreamInfo


def find_shards(
    stage: str,
    urls: listing.Urls,
    index: Any,
    options: Mapping[str, Any] | None,
    *,
    split: str | None = None,
    commands: bool = True,
) -> list[Shard]:
    """List the shards, with their numbers of samples as far as `index` allows. See `list_shards`.

    Errors name `stage`. Unless `commands` is true, a `pipe:` command is an error.
    """
    if not isinstance(index, bool | str | os.PathLike | None):
        raise GraphError(f"index must be None, True, False, a path or a URL, not {index!r}.", stage=stage)
    if not isinstance(options, Mapping | None):
        raise GraphError(f"storage_options must be a dict, not {type(options).__name__}.", stage=stage)
    if not isinstance(split, str | None) or split == "":
        raise GraphError(f'split must be a name such as "train", not {split!r}.', stage=stage)
    try:
        with collector_paused():
            shards = with_key_prefixes(discover_shards(urls, dict(options) if options else None, split))
        if not commands and any(shard.trusted for shard in shards):
            raise GraphError("a file's commands are run only with mix(allow_commands=True).", stage=stage)
        if index is False:
            return shards
        if not index:
            with collector_paused():  # the collector stays on for the scan below, which may take hours
                return with_counts(shards, None)
        return with_counts(shards, settings.index_folder() if index is True else absolute(index))
    except ShardError as error:
        error.stage = stage
        raise


def info_of_shards(shards: Sequence[Shard]) -> StreamInfo:
    """Describe a stream of these shards' names."""
    counted = all(shard.samples is not None for shard in shards)
    return StreamInfo(Kind.SHARDS, counted=counted, remote=any(protocol(shard.url) for shard in shards))


def shards_signature(shards: list[Shard]) -> dict[str, Any]:
    """Return what a state records of these shards, so that a resume notices if they have changed.

    Names are taken relative to the shards' common folder, so a dataset may move, even to or from a store.
    """
    urls = plain_names(shards)
    root = len(common_folder(urls))
    return {
        "number of shards": len(urls),
        "shard names": f"{digest([url[root:] for url in urls]):016x}",
        "shard sizes": f"{digest([shard.size for shard in shards]):016x}",
    }
