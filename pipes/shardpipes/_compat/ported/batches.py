"""Stages that make batches and groups, and take them apart."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data.datapipes.iter import Grouper

from shardpipes._compat.ported.functions import OnColumns
from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._model.item import snapshot
from shardpipes._model.stream_info import Kind
from shardpipes._order import batch as batching
from shardpipes._streams.compose import compose
from shardpipes._transforms import collate as collating
from shardpipes._transforms import functions


def batch(datapipe: Pipe, batch_size: int, drop_last: bool = False, wrapper_class: Any = list) -> Pipe:
    """Group items into lists of `batch_size`, or into what `wrapper_class` makes of each list."""
    batches = batching.batch(datapipe, batch_size, drop_last)
    return batches if wrapper_class is list else functions.map(batches, wrapper_class, seed=False)


def collate(datapipe: Pipe, conversion: Any = default_collate, collate_fn: Any = None) -> Pipe:
    """Merge the items of each batch with `collate_fn`, or else with torch's `default_collate`."""
    return collating.collate(datapipe, conversion if collate_fn is None else collate_fn)


def unbatch(datapipe: Pipe, unbatch_level: int = 1) -> Pipe:
    """Take lists apart, `unbatch_level` levels deep. The level -1 takes apart all nested lists."""
    levels = checks.whole_number("unbatch", "unbatch_level", unbatch_level, least=-1)
    stage = ItemStage("unbatch", partial(_unnested, levels), Returns.ITEMS)
    return add_stage(datapipe, stage, kind=Kind.UNKNOWN, batched=False)


def _unnested(levels: int, item: Any) -> list[Any]:
    if levels == 0 or (levels < 0 and not isinstance(item, list)):
        return [snapshot(item)]  # a list may hold one object twice, and a later function may edit each
    if not isinstance(item, list):
        raise SampleError(f"expected a list, not {type(item).__name__}. Is unbatch_level too high?")
    return [inner for part in item for inner in _unnested(levels - 1, part)]


def groupby(
    datapipe: Pipe,
    group_key_fn: Callable[[Any], Any],
    *,
    keep_key: bool = False,
    buffer_size: int = 10000,
    group_size: int | None = None,
    guaranteed_group_size: int | None = None,
    drop_remaining: bool = False,
) -> Pipe:
    """Give lists of the items that have the same key, as torch's `Grouper` does."""
    grouper: Any = partial(
        Grouper,
        group_key_fn=OnColumns("groupby", group_key_fn),
        keep_key=keep_key,
        buffer_size=buffer_size,
        group_size=group_size,
        guaranteed_group_size=guaranteed_group_size,
        drop_remaining=drop_remaining,
    )
    try:
        grouper(())
    except AssertionError:
        problem = "the sizes must satisfy 0 < guaranteed_group_size <= group_size <= buffer_size."
        raise GraphError(problem, stage="groupby") from None
    return compose(datapipe, grouper)


def max_token_bucketize(
    datapipe: Pipe,
    max_token_count: int,
    len_fn: Callable[[Any], int] = len,
    min_len: int = 0,
    max_len: int | None = None,
    buffer_size: int = 1000,
    include_padding: bool = False,
) -> Pipe:
    """Give lists of up to `max_token_count` tokens. Items outside `min_len` to `max_len` are dropped."""
    name, longest = "max_token_bucketize", max_token_count if max_len is None else max_len
    if not 0 <= min_len <= longest <= max_token_count:
        raise GraphError("the lengths must satisfy 0 <= min_len <= max_len <= max_token_count.", stage=name)
    size = checks.whole_number(name, "buffer_size", buffer_size, least=1)
    shortest_first = partial(_shortest_first, checks.function(name, len_fn), min_len, longest, size)
    return compose(datapipe, partial(_token_batches, shortest_first, max_token_count, include_padding))


@dataclass(order=True)
class _Measured:
    length: int
    item: Any = field(compare=False)


def _shortest_first(
    length_of: Callable[[Any], int], shortest: int, longest: int, buffer_size: int, items: Iterable[Any]
) -> Iterator[_Measured]:
    heap: list[_Measured] = []
    for item in items:
        if shortest <= (length := length_of(item)) <= longest:
            heapq.heappush(heap, _Measured(length, item))
            if len(heap) == buffer_size:
                yield heapq.heappop(heap)
    while heap:
        yield heapq.heappop(heap)


def _token_batches(
    measured: Callable[[Any], Iterator[_Measured]], budget: int, counts_padding: bool, items: Iterable[Any]
) -> Iterator[list[Any]]:
    members: list[Any] = []
    total = longest = 0
    for one in measured(items):
        total, longest = total + one.length, max(longest, one.length)
        if ((len(members) + 1) * longest if counts_padding else total) > budget:
            yield members
            members, total, longest = [], one.length, one.length
        members.append(one.item)
    if members:
        yield members
