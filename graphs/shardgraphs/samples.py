"""The graph that reads samples, which all the other named graphs start from."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import shardpipes as sp


def samples(
    urls: Any,
    *,
    train: bool = True,
    split: str | None = None,
    interleave: int | None = None,
    shuffle_buffer: int | Literal["auto"] | None = "auto",
    lanes: int | None = None,
    join: Any = None,
    missing: Literal["raise", "skip", "keep"] = "raise",
    prefix: str = "",
    key: Any = "first_dot",
    exclude: Iterable[str] | str | os.PathLike[str] | None = None,
    on_error: sp.OnError = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    whole_shards: bool | None = None,
    columns: str | Sequence[str] | None = None,
    encoding: str = "utf-8",
    arrays: bool = False,
    dtype: Any = None,
    eos_id: int | None = None,
    piece_length: int = 32_768,
) -> sp.Pipe:
    """This rank's samples, still encoded, for stages of your own. Each shard's extension chooses its reader.

    `urls` may also be a pipe of samples, which is split among the ranks and shuffled unless it has been.

    Args:
        train: Shuffle shards and samples. Otherwise keep their order.
        split: Take only the files of this split of a folder, as for `list_shards`.
        interleave: How many shards are read at a time. The default is 32 for training, and otherwise 1.
        shuffle_buffer: The size of the buffer that shuffles samples for training, which is 20,000 by default.
            `None` shuffles the rank's whole share.
        lanes: Give the same global batches on any number of ranks, as for `sharding_filter`. The two options
            above then count for each lane. Their defaults are divided by the lanes, down to 4 and 2,000.
        join: Parallel shards, whose fields are added to the samples that have the same key.
        missing: What to do with a sample whose key those shards lack.
        prefix: It goes before the names of their fields.
        key: Where the key ends in the name of a tar's member, as for `group_by_key`.
        exclude: The keys of samples to leave out, or a text file of them. They may change on any resume.
        columns: The only fields to read of JSONL and Parquet files.
        encoding: The encoding of JSONL and text files. The other graphs also use it for text in tars.
        arrays: Give the lists of numbers in JSONL and Parquet files as NumPy arrays.
        dtype: This, `eos_id` and `piece_length` describe flat token files, as for `load_tokens`.
    """
    given = sp.describe(urls)
    reading: dict[str, Any] = {"cache_dir": cache_dir, "cache_size": cache_size, "whole_shards": whole_shards}
    if given.has_samples:
        chosen = reading | {
            "split": split,
            "dtype": dtype,
            "interleave": interleave,
            "key": None if key == "first_dot" else key,
        }
        if unused := [name for name, value in chosen.items() if value is not None]:
            raise sp.GraphError(
                f"The source has been read already, so pass {unused[0]} to the stage that reads it."
            )
        if given.is_split and lanes is not None:
            raise sp.GraphError("The source has been split already, so pass lanes to its sharding_filter.")
        pipe: sp.Pipe = urls if given.is_split else urls.sharding_filter(lanes=lanes)
    else:
        shards = sp.list_shards(urls, split=split)
        shards = shards.detshuffle() if train else shards
        pipe = shards.sharding_filter(lanes=lanes).load_by_extension(
            key=key,
            columns=columns,
            encoding=encoding,
            arrays=arrays,
            dtype=dtype,
            eos_id=eos_id,
            piece_length=piece_length,
            interleave=(max(32 // (lanes or 1), 4) if train else 1) if interleave is None else interleave,
            on_error=on_error,
            **reading,
        )
    buffer = max(20_000 // (lanes or 1), 2000) if shuffle_buffer == "auto" else shuffle_buffer
    pipe = pipe.detshuffle(buffer) if train and not given.has_shuffled_samples else pipe
    pipe = pipe if exclude is None else pipe.exclude(exclude)
    return pipe if join is None else pipe.join(_partners(join, split), prefix=prefix, missing=missing)


def _partners(join: Any, split: str | None) -> sp.Pipe:
    """The other shards may be those of this split alone, or a folder that has all the splits."""
    try:
        return sp.list_shards(join)
    except sp.ShardError:
        return sp.list_shards(join, split=split)
