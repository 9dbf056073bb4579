"""Finding the shards that a user's paths and patterns name."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from itertools import islice

from shardpipes._errors import ShardError, shown
from shardpipes._formats.registry import FORMATS, format_of
from shardpipes._formats.rows.json_lines import JsonLinesFormat
from shardpipes._formats.rows.parquet import ParquetFormat
from shardpipes._io import listing, urls
from shardpipes._io.urls import Options, Shard

_MOST_PEEKS = 4
_log = logging.getLogger("shardpipes")


def discover_shards(given: listing.Urls, options: Options = None) -> list[Shard]:
    """Expand paths, URLs and patterns into a list of shards, in the order in which they were given."""
    names = listing.expand_names(given)
    shards = listing.find_files(names, options, _shards_in_folder)
    if not shards:
        raise ShardError("the list of shards is empty.")
    _reject_non_shards(shards, {name for name, _ in names if not name.endswith(FORMATS[0].extension)})
    return shards


def _shards_in_folder(folder: str, names: Iterable[str]) -> list[str]:
    """Pick the shards among a folder's files: those of the first format in `FORMATS` that has any."""
    in_order = sorted(names)
    for shard_format in FORMATS:
        if shards := list(filter(shard_format.is_listed_from_folders, in_order)):
            if isinstance(shard_format, ParquetFormat) and any(
                map(JsonLinesFormat().is_listed_from_folders, in_order)
            ):
                _log.warning(
                    "%r has Parquet and JSONL files, and only the former are listed. A glob can choose.",
                    shown(folder),
                )
            return shards
    extension = FORMATS[0].extension
    example = shown(urls.join(folder, f"**/*{extension}"))
    raise ShardError(
        f"the folder {shown(folder)!r} holds no file that ends in {extension}, .parquet, .jsonl or .txt, "
        "compressed or not. "
        f"For other names or for subfolders, use a glob such as {example!r}."
    )


def _may_list_shards(url: str) -> bool:
    return url.lower().endswith(".txt") or not format_of(url).has_own_extension(url)


def _reject_non_shards(shards: list[Shard], given: set[str]) -> None:
    """Raise if a file that the user named is clearly not a shard, such as a text that lists shards.

    When it is read, such a file would count as a damaged shard, which `on_error` may skip. That is right for
    a stray file that a glob has matched, so this peeks only at files that were named explicitly.
    """
    suspects = (shard for shard in shards if shard.url in given and _may_list_shards(shard.url))
    for shard in islice(suspects, _MOST_PEEKS):
        if problem := format_of(shard.url).objection_to(listing.peek_at(shard)):
            raise ShardError(problem, url=shard.url)
