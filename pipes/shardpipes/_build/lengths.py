"""Working out how many items a pipe gives, without reading them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._model.garbage_collector import collector_paused
from shardpipes._model.global_generators import globals_kept
from shardpipes._plan.planner import make_plan
from shardpipes._build.tree import build
from shardpipes._runtime.context import Context, Run

MOST_DOCUMENTS_TO_COUNT = 10_000_000


@collector_paused()
def lengths_of(
    pipe: Pipe, context: Context, ranks: Iterable[int], *, proven: bool = False, counts_rows: bool = False
) -> list[int] | None:
    """The length on each of these ranks. A `proven` one rests on no declaration or user's function."""
    root, run, lengths = build(make_plan(pipe).root), Run(memo={}, counts_rows=counts_rows), []
    root = root.with_proven_lengths() if proven else root
    with globals_kept():  # counting samples runs any functions of shard names
        for rank in ranks:
            if (length := root.length(replace(context, rank=rank, run=run))) is None:
                return None
            lengths.append(length)
    return lengths


def length_of(pipe: Pipe, context: Context, *, proven: bool = False, counts_rows: bool = False) -> int | None:
    lengths = lengths_of(pipe, context, [context.rank], proven=proven, counts_rows=counts_rows)
    return None if lengths is None else lengths[0]


def known_length(pipe: Pipe, length: int | None) -> int:
    """The answer to `len`. Where the length is not known, Python's convention is a `TypeError`."""
    if length is not None:
        return length
    if info_of(pipe).endless:
        raise TypeError("This pipe is endless. Give it a length with .with_epoch(n).")
    raise TypeError(
        f"The length of this pipe is not known. {why_no_length(pipe)} You can declare it with "
        ".with_length(n), or fix it with .with_epoch(n). After .batch(), n counts batches."
    )


def why_no_length(pipe: Pipe) -> str:
    if (shard_format := info_of(pipe).shard_format) and shard_format.holds_tokens:
        return (
            f"The rows of token files are counted for up to {MOST_DOCUMENTS_TO_COUNT:,} documents, if no "
            "function, exclude or skip comes ahead of pack, and not within a trainer."
        )
    if info_of(pipe).counted:
        return 'It depends on the data, as it does after filter, exclude, flatmap, pack or on_error="skip".'
    return "Index the shards, with `shardpipes index` or list_shards(index=True)."
