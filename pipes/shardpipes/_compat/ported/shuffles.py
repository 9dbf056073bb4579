"""Stages that shuffle. As in torchdata, a loader can turn them off and on again."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from numpy.random import Generator

from shardpipes._compat.ported.batches import unbatch
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage, recipe_of
from shardpipes._graph.rewrite import given_inputs, rewritten
from shardpipes._model.traversal import inputs_first
from shardpipes._order.batch import batch
from shardpipes._order.shuffle import detshuffle
from shardpipes._transforms import functions

_SHUFFLES = ("shuffle", "in_batch_shuffle", "bucketbatch")


def shuffle(
    datapipe: Pipe, buffer_size: int = 10000, *, unbatch_level: int = 0, _enabled: bool = True
) -> Pipe:
    """Shuffle through a buffer of `buffer_size` items, after `unbatch(unbatch_level)`."""
    items = unbatch(datapipe, unbatch_level) if unbatch_level else datapipe
    # A shuffle that is off is still a pipe of its own, by whose recipe it can be turned on.
    return detshuffle(items, buffer_size) if _enabled else copy.copy(items)


def in_batch_shuffle(datapipe: Pipe, *, _enabled: bool = True) -> Pipe:
    """Shuffle the items within each batch."""
    stage = ItemStage("in_batch_shuffle", _permuted, takes_rng=True)
    return add_stage(datapipe, stage) if _enabled else copy.copy(datapipe)


def _permuted(items: list[Any], rng: Generator) -> list[Any]:
    return [items[place] for place in rng.permutation(len(items))]


def bucketbatch(
    datapipe: Pipe,
    batch_size: int,
    drop_last: bool = False,
    batch_num: int = 100,
    bucket_num: int = 1,
    sort_key: Callable[[list[Any]], list[Any]] | None = None,
    use_in_batch_shuffle: bool = True,
    *,
    _enabled: bool = True,
) -> Pipe:
    """Make batches from buckets of `batch_num` batches, each of which `sort_key(bucket)` returns in order.

    Items are shuffled among `bucket_num` buckets before that, and batches after it.
    """
    for name, value in {"batch_size": batch_size, "batch_num": batch_num, "bucket_num": bucket_num}.items():
        checks.whole_number("bucketbatch", name, value, least=1)
    bucket_size = batch_size * batch_num

    def shuffled(pipe: Pipe, block_size: int, buffer_size: int) -> Pipe:
        if not _enabled:
            return pipe
        if use_in_batch_shuffle:
            return unbatch(in_batch_shuffle(batch(pipe, block_size)))
        return detshuffle(pipe, buffer_size)

    if bucket_num > 1 or sort_key is None:
        datapipe = shuffled(datapipe, bucket_size * bucket_num, bucket_size * bucket_num)
    if sort_key is None:
        return batch(datapipe, batch_size, drop_last)
    in_order = functions.flatmap(batch(datapipe, bucket_size), sort_key)
    return shuffled(batch(in_order, batch_size, drop_last), bucket_num, bucket_size)


def has_shuffle(pipe: Pipe) -> bool:
    """Return whether the graph has any of these stages, be it on or off."""
    return any(map(_is_shuffle, inputs_first(pipe, given_inputs)))


def switched(pipe: Pipe, enabled: bool) -> Pipe:
    """Return the graph with all of these stages turned on or off."""

    def replacement(part: Pipe) -> Pipe | None:
        if (recipe := recipe_of(part)) is None or not _is_shuffle(part):
            return None
        options = recipe.kwargs | {"_enabled": enabled}
        return recipe.call(switched(recipe.source, enabled), *recipe.args, **options)

    return rewritten(pipe, replacement) if has_shuffle(pipe) else pipe


def _is_shuffle(pipe: Pipe) -> bool:
    return (recipe := recipe_of(pipe)) is not None and recipe.name in _SHUFFLES
