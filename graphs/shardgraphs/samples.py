"""The graph that reads samples, which all the other named graphs start from."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import shardpipes as sp


def samples(
    urls: Any,
    *,
    train: bool = True,
    interleave: int | None = None,
    shuffle_buffer: int | None = 20_000,
    join: Any = None,
    exclude: Iterable[str] | str | os.PathLike[str] | None = None,
    on_error: sp.OnError = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    whole_shards: bool | None = None,
    columns: str | Sequence[str] | None = None,
    encoding: str = "utf-8",
    arrays: bool = False,
) -> sp.Pipe:
    """This rank's samples, still encoded, for stages of your own. Each shard's extension chooses its reader.

    Args:
        train: Shuffle shards and samples. Otherwise keep their order.
        interleave: How many shards are read at a time. The default is 32 for training, and otherwise 1.
        shuffle_buffer: The size of the buffer that shuffles samples for training. `None` shuffles the
            rank's whole share.
        join: Parallel shards, whose fields are added to the samples that have the same key.
        exclude: The keys of samples to leave out, or a text file of them. They may change on any resume.
        columns: The only fields to read of JSONL and Parquet files.
        encoding: The encoding of JSONL and text files.
        arrays: Give the lists of numbers in JSONL and Parquet files as NumPy arrays.
    """
    shards = sp.list_shards(urls).detshuffle() if train else sp.list_shards(urls)
    pipe = shards.sharding_filter().load_by_extension(
        columns=columns,
        encoding=encoding,
        arrays=arrays,
        interleave=(32 if train else 1) if interleave is None else interleave,
        on_error=on_error,
        cache_dir=cache_dir,
        cache_size=cache_size,
        whole_shards=whole_shards,
    )
    pipe = pipe if join is None else pipe.join(join)
    pipe = pipe.detshuffle(shuffle_buffer) if train else pipe
    return pipe if exclude is None else pipe.exclude(exclude)
