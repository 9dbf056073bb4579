"""Finding the shards that a user's paths and patterns name."""

from __future__ import annotations

import os
from itertools import islice

from shardpipes._errors import ShardError
from shardpipes._formats.dataset_card import CARD, check_one_configuration
from shardpipes._formats.folder_rule import EVERY_FILE, one_split, shards_in_folder
from shardpipes._formats.registry import FORMATS, format_of
from shardpipes._formats.shard_format import file_name
from shardpipes._formats.tokens.token_format import index_url
from shardpipes._io import listing, urls
from shardpipes._io.urls import Options, Shard

_MOST_PEEKS = 4


def discover_shards(given: listing.Urls, options: Options = None, split: str | None = None) -> list[Shard]:
    """Expand paths, URLs and patterns into a list of shards, in the order in which they were given."""
    names, from_folders = [(_with_bin(name), part) for name, part in listing.expand_names(given)], set[str]()

    def choose(folder: str, files: list[str]) -> list[str]:
        chosen = shards_in_folder(folder, files, split)
        if CARD in files and split is not EVERY_FILE:
            check_one_configuration(folder, chosen, options)
        from_folders.update(urls.join(folder, name) for name in chosen)
        return chosen

    shards = _without_token_indexes(listing.find_files(names, options, choose))
    if not shards:
        raise ShardError("the list of shards is empty.")
    if split not in (None, EVERY_FILE) and (
        named := [shard.url for shard in shards if shard.url not in from_folders]
    ):
        wanted = from_folders | _of_split(named, str(split))
        shards = [shard for shard in shards if shard.url in wanted]
    _reject_non_shards(shards, {name for name, _ in names if not name.endswith(FORMATS[0].extension)})
    return shards


def _with_bin(name: str) -> str:
    """Megatron names a pair of local files by the prefix that they share."""
    is_prefix = not (name.endswith(".tar") or os.path.lexists(name)) and os.path.isfile(f"{name}.idx")
    return f"{name}.bin" if is_prefix else name


def _without_token_indexes(shards: list[Shard]) -> list[Shard]:
    """A glob such as `corpus/*` matches the `.idx` of each `.bin` too."""
    indexes = {index_url(shard.url) for shard in shards if shard.url.endswith(".bin")}
    others = [shard for shard in shards if shard.url not in indexes] if indexes else shards
    if lone := next((shard for shard in others if shard.url.endswith(".idx")), None):
        raise ShardError("it is an index, and no .bin of that name is among the shards.", url=lone.url)
    return others


def _of_split(named: list[str], split: str) -> set[str]:
    """Return those of the files from globs and lists that belong to a split."""
    paths = [
        file_name(url) if urls.protocol(url) == "pipe" else urls.without_query(url).replace(os.sep, "/")
        for url in named
    ]
    folder = urls.common_folder(paths)
    chosen = set(one_split(folder, [path.removeprefix(folder) for path in paths], split))
    return {url for url, path in zip(named, paths, strict=True) if path.removeprefix(folder) in chosen}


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
