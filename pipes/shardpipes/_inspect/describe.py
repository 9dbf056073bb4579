"""`describe`, by which a named graph learns what it has been given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardpipes._graph.pipe import Pipe, info_of, pipes_in, stage_of
from shardpipes._graph.stage import Effect
from shardpipes._model.stream_info import Kind
from shardpipes._plan.nodes import nodes_of
from shardpipes._plan.validate import is_divided


class Description(NamedTuple):
    """What `describe` has found."""

    has_samples: bool
    """Whether it is a pipe of samples, and not the names of shards."""
    is_split: bool
    """Whether each rank already gets other items, or is meant to get all of them."""
    has_shuffled_samples: bool
    has_token_files: bool = False
    """Whether its samples are the documents of token files."""


def describe(source: Any) -> Description:
    """Say whether a graph's source `has_samples`, `is_split` among the ranks, and `has_shuffled_samples`.

    If a pipe starts from a list or a map-style dataset, its first item is read to find out.

    >>> sp.describe(sp.from_iterable([{"txt": b"a"}]).sharding_filter())
    Description(has_samples=True, is_split=True, has_shuffled_samples=False, has_token_files=False)
    """
    if not isinstance(source, Pipe):
        return Description(has_samples=False, is_split=False, has_shuffled_samples=False)
    info, parts = info_of(source), list(pipes_in(source))
    has_samples = info.shard_format is not None
    if info.kind is Kind.UNKNOWN and not has_samples:
        starts = [part for part in parts if stage_of(part).behaviour.effect is Effect.LISTS]
        may_be_dicts = any(info_of(part).kind is not Kind.SHARDS for part in starts)
        has_samples = may_be_dicts and isinstance(next(iter(source), None), Mapping)
    shuffles = [info_of(part) for part in parts if stage_of(part).reorders]
    is_shuffled = any(one.shard_format is info.shard_format is None or one.shard_format for one in shuffles)
    has_tokens = info.shard_format is not None and info.shard_format.holds_tokens
    return Description(has_samples, is_divided(nodes_of(source)), has_samples and is_shuffled, has_tokens)
