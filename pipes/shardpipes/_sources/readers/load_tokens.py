"""The stage that gives the documents of token files as samples."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import numpy as np

from shardpipes._errors import GraphError, ShardError
from shardpipes._formats.shard_format import file_name
from shardpipes._formats.tokens.dtypes import CODES
from shardpipes._formats.tokens.token_format import PIECE_LENGTH, TokenFormat, has_index
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, info_of, stage_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.rewrite import rewritten
from shardpipes._graph.skip_policy import OnError
from shardpipes._io.thread_pool import concurrently
from shardpipes._io.urls import Shard, protocol, split
from shardpipes._sources.list_shards import ListShards
from shardpipes._sources.readers.read_shards import read_shards
from shardpipes._sources.shard_lists import info_of_shards

_NAME = TokenFormat.stage_name
_MOST_REMOTE_BYTES_TO_SCAN = 16 << 30


@builtin
def load_tokens(
    pipe: Pipe,
    dtype: Any = None,
    eos_id: int | None = None,
    *,
    piece_length: int = PIECE_LENGTH,
    interleave: int | None = None,
    on_error: OnError = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    whole_shards: bool | None = None,
) -> Pipe:
    """Give each document of token files as a sample with the field `input_ids`, an int64 array.

    A file is Megatron's `.bin` with its `.idx`, an `.npy` with a row for each document, or a flat `.bin` or
    `.npy`. The first three options concern flat files alone, and the others are those of `load_tar`.

    Args:
        dtype: The type of the tokens in a file that has no header, such as `"uint16"`.
        eos_id: The token that ends each document. The files are read once to find it, and the result is kept
            in the user's cache folder.
        piece_length: With no `eos_id`, each so many tokens count as a document.
        on_error: `"skip"` leaves out a file that is cut short or does not fit its `.idx`.
    """
    tokens = TokenFormat(
        code=None if dtype is None else _code_of(dtype),
        eos_id=None if eos_id is None else checks.whole_number(_NAME, "eos_id", eos_id),
        piece_length=checks.whole_number(_NAME, "piece_length", piece_length, least=1),
    )

    def counted(part: Pipe) -> Pipe | None:
        if not isinstance(stage := stage_of(part), ListShards) or info_of(part).counted:
            return None
        shards = _counted(stage.shards, tokens, may_be_damaged=on_error != "raise")
        return type(part)(ListShards(shards), (), info_of_shards(shards))

    return read_shards(
        rewritten(pipe, counted), tokens, interleave, on_error, cache_dir, cache_size, whole_shards
    )


def _code_of(dtype: Any) -> int:
    with suppress(TypeError, ValueError, KeyError):
        return CODES[np.dtype(str(dtype).removeprefix("torch.") if "torch." in str(dtype) else dtype)]
    raise GraphError(f"dtype must be a type of whole numbers, such as 'uint16', not {dtype!r}.", stage=_NAME)


def _lacking_their_indexes(shards: list[Shard], uncounted: list[Shard]) -> dict[str, Shard]:
    """A `.bin` among Megatron's files is not a flat one, and to read it as one could give wrong tokens."""
    unknown = [shard for shard in uncounted if file_name(shard.url).endswith(".bin")]
    bare = {one.url for one, has in zip(unknown, concurrently(has_index, unknown), strict=True) if not has}
    indexed = {
        split(one.url)[0] for one in shards if file_name(one.url).endswith(".bin") and one.url not in bare
    }
    problem = (
        "it has no .idx beside it that can be read, as the other files of its folder have. Copy that too."
    )
    return {
        one.url: one._replace(samples=0, damage=problem)
        for one in unknown
        if one.url in bare and split(one.url)[0] in indexed
    }


def _counted(shards: list[Shard], tokens: TokenFormat, *, may_be_damaged: bool) -> list[Shard]:
    uncounted = {shard.url: shard for shard in shards if shard.samples is None}
    remote_bytes = sum(shard.size or 0 for shard in uncounted.values() if protocol(shard.url))
    if tokens.eos_id is not None and remote_bytes > _MOST_REMOTE_BYTES_TO_SCAN:
        raise GraphError(
            "to find eos_id in files that have no .idx, each node would first download "
            f"{remote_bytes >> 30:,} GiB, and the limit is {_MOST_REMOTE_BYTES_TO_SCAN >> 30}. Leave out "
            "eos_id, or copy the files to a disk.",
            stage=_NAME,
        )
    try:
        found = _lacking_their_indexes(shards, list(uncounted.values()))
        rest = {url: shard for url, shard in uncounted.items() if url not in found}
        found |= zip(rest, concurrently(tokens.counted, rest.values()), strict=True)
        for shard in found.values():
            if shard.damage is not None and not may_be_damaged:
                raise ShardError(shard.damage, url=shard.url)
    except ShardError as error:
        error.stage = _NAME
        raise
    return [found.get(shard.url, shard) for shard in shards]
