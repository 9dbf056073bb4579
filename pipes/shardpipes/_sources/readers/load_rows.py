"""The stages that give the rows of text and Parquet files as samples."""

from __future__ import annotations

import codecs
import os
from collections.abc import Sequence
from typing import Any

from shardpipes._errors import GraphError, shown
from shardpipes._formats.registry import FormatByName, format_of
from shardpipes._formats.rows.arrow_values import arrow
from shardpipes._formats.rows.json_lines import JsonLinesFormat
from shardpipes._formats.rows.parquet import ParquetFormat
from shardpipes._formats.rows.partitions import partitions_of
from shardpipes._formats.rows.text import LinesFormat
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._formats.tar.tar_format import TarFormat
from shardpipes._formats.tokens.token_format import PIECE_LENGTH
from shardpipes._graph import checks
from shardpipes._graph.item_stage import RowCheck
from shardpipes._graph.pipe import Pipe, add_stage, shards_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.skip_policy import OnError, skip_policy
from shardpipes._model.columns import Columns, Values
from shardpipes._model.rows import BrokenRow
from shardpipes._sources.readers.group_by_key import Key, key_rule
from shardpipes._sources.readers.read_shards import read_shards


@builtin
def load_jsonl(
    pipe: Pipe,
    columns: str | Sequence[str] | None = None,
    *,
    encoding: str = "utf-8",
    arrays: bool = False,
    interleave: int | None = None,
    on_error: OnError = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    whole_shards: bool | None = None,
) -> Pipe:
    """Give the JSON object on each line as a sample, with its fields and `__key__` and `__url__`.

    The files may be compressed, and one that is named `.json` may be a single array of objects. A key is the
    file's name and the row's number, as in `"train-00/17"`. The other options are those of `load_tar`.

    Args:
        columns: The only fields to parse, which is quicker. A row that lacks one is broken. `"text;content"`
            allows either name.
        arrays: Whether to give a field that is a list of numbers as a NumPy array.
        on_error: `"skip"` leaves out a line that cannot be parsed, and the rest of a file that is cut short.
    """
    name = JsonLinesFormat.stage_name
    rows = JsonLinesFormat(
        columns=_columns(name, columns),
        encoding=_encoding(name, encoding),
        arrays=checks.flag(name, "arrays", arrays),
    )
    return _read_rows(pipe, rows, interleave, on_error, cache_dir, cache_size, whole_shards)


@builtin
def load_lines(
    pipe: Pipe,
    *,
    encoding: str = "utf-8",
    interleave: int | None = None,
    on_error: OnError = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    whole_shards: bool | None = None,
) -> Pipe:
    """Give each line that is not blank as a sample with the field `text`. Otherwise it is as `load_jsonl`."""
    rows = LinesFormat(encoding=_encoding(LinesFormat.stage_name, encoding))
    return _read_rows(pipe, rows, interleave, on_error, cache_dir, cache_size, whole_shards)


@builtin
def load_parquet(
    pipe: Pipe,
    columns: str | Sequence[str] | None = None,
    *,
    arrays: bool = False,
    interleave: int | None = None,
    on_error: OnError = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    whole_shards: bool | None = None,
) -> Pipe:
    """Give each row of Parquet files as a sample, as `load_jsonl` does. It needs the `parquet` extra.

    A struct of `bytes` and `path`, as the Hugging Face Hub stores images and sounds, becomes the file's
    bytes, which `decode` and the other decoding stages take as they take a field of a tar.

    Args:
        columns: The only columns to download and decode.
    """
    name = ParquetFormat.stage_name
    arrow()
    rows = ParquetFormat(columns=_columns(name, columns), arrays=checks.flag(name, "arrays", arrays))
    return _read_rows(pipe, rows, interleave, on_error, cache_dir, cache_size, whole_shards)


@builtin
def load_by_extension(
    pipe: Pipe,
    *,
    key: Key = "first_dot",
    columns: str | Sequence[str] | None = None,
    encoding: str = "utf-8",
    arrays: bool = False,
    dtype: Any = None,
    eos_id: int | None = None,
    piece_length: int = PIECE_LENGTH,
    interleave: int | None = None,
    on_error: OnError = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    whole_shards: bool | None = None,
) -> Pipe:
    """Read each shard in the format that its extension suggests, so that a mixture may have several.

    Where all shards are tars, this is `load_tar().group_by_key(key)`. Each option goes to the formats that
    have it. Token files cannot be in one list with others.
    """
    name, skips = FormatByName.stage_name, on_error != "raise"
    reading: dict[str, Any] = {"cache_dir": cache_dir, "cache_size": cache_size, "whole_shards": whole_shards}
    reading |= {"interleave": interleave, "on_error": on_error}
    examples = {format_of(shard.url).holds_tokens: shown(shard.url) for shard in shards_of(pipe)}
    if len(examples) > 1:
        raise GraphError(
            f"token files such as {examples[True]!r} cannot be read together with others, such as "
            f"{examples[False]!r}. Make each kind a source of its own, and give them weights.",
            stage=name,
        )
    if True in examples:
        return pipe.load_tokens(dtype, eos_id, piece_length=piece_length, **reading)
    if dtype is not None:
        raise GraphError("dtype is for token files, which end in .bin or .npy. Name those.", stage=name)
    encoding, arrays = _encoding(name, encoding), checks.flag(name, "arrays", arrays)
    chosen = _columns(name, columns)
    formats = (
        TarFormat(rule=key_rule(name, key), skips_bad_samples=skips),
        ParquetFormat(columns=chosen, arrays=arrays, skips_bad_samples=skips),
        JsonLinesFormat(columns=chosen, encoding=encoding, arrays=arrays, skips_bad_samples=skips),
        LinesFormat(encoding=encoding, skips_bad_samples=skips),
    )
    if not all(isinstance(format_of(shard.url), TarFormat) for shard in shards_of(pipe)):
        by_name = FormatByName(formats=formats)
        return _read_rows(pipe, by_name, interleave, on_error, cache_dir, cache_size, whole_shards)
    return pipe.load_tar(**reading).group_by_key(key)


def _read_rows(
    pipe: Pipe, rows: ShardFormat, interleave: int | None, on_error: OnError, *options: Any
) -> Pipe:
    for shard in () if rows.obstacle_to_index() else shards_of(pipe):
        if shard.samples is not None and not rows.for_shard(shard.url).counts_like(format_of(shard.url)):
            raise GraphError(
                f"{shown(shard.url)!r} was counted for {format_of(shard.url).stage_name}, as its name "
                "suggests. "
                "Use that stage, or choose other files with a glob. If the name is wrong, "
                "pass index=False to list_shards.",
                stage=rows.stage_name,
            )
    if partitions := tuple(
        dict.fromkeys(name for shard in shards_of(pipe) for name in partitions_of(shard.url))
    ):
        rows = rows.with_partitions(partitions)
    samples = read_shards(pipe, rows, interleave, on_error, *options)
    if (skip := skip_policy(rows.stage_name, on_error)) is None:
        return samples
    check = RowCheck("broken rows", _raise_if_broken, skip=skip, on_all=_unless_any_is_broken)
    return add_stage(samples, check, rows.stage_name)


def _raise_if_broken(sample: Any) -> Any:
    if type(sample) is BrokenRow:
        raise sample.error
    return sample


def _unless_any_is_broken(samples: Values) -> Values | None:
    return samples if isinstance(samples, Columns) or BrokenRow not in map(type, samples) else None


def _encoding(stage: str, encoding: str) -> str:
    try:
        "\n".encode(encoding)
    except (LookupError, TypeError):
        raise GraphError(f"{encoding!r} is not a known encoding.", stage=stage) from None
    return codecs.lookup(encoding).name


def _columns(stage: str, columns: str | Sequence[str] | None) -> tuple[tuple[str, ...], ...] | None:
    names = [columns] if isinstance(columns, str) else columns
    if names is None:
        return None
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
        raise GraphError(f"columns must be a list of names, not {columns!r}.", stage=stage)
    return tuple(tuple(name.split(";")) for name in names)
