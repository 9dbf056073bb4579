"""`open_dataset`, which reads single samples by their numbers or keys."""

from __future__ import annotations

import operator
import os
import threading
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from shardpipes._errors import GraphError, ShardError, plural, shown
from shardpipes._exec.read import read
from shardpipes._formats.catalog import Catalog, unpack_record
from shardpipes._formats.each_shard import catalogs_of
from shardpipes._formats.index import read_offsets
from shardpipes._formats.registry import format_of
from shardpipes._formats.routes import LocalShard, ReadOptions, Router
from shardpipes._formats.rows.row_format import RowFormat, key_prefix
from shardpipes._formats.shard_format import errors_name_shard
from shardpipes._graph.pipe import Pipe
from shardpipes._io import listing
from shardpipes._io.stores import stale_index
from shardpipes._io.thread_pool import ThreadPool
from shardpipes._io.urls import Shard, protocol
from shardpipes._model.keyed_random import digest
from shardpipes._model.references import StoredSample
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._model.shares import Share
from shardpipes._runtime.context import Context
from shardpipes._sources.list_shards import OneSlice
from shardpipes._sources.shard_lists import find_shards, info_of_shards

_NAME = "open_dataset"


def open_dataset(
    urls: listing.Urls,
    *,
    split: str | None = None,
    index: bool | str | os.PathLike[str] = True,
    storage_options: Mapping[str, Any] | None = None,
) -> ShardDataset:
    """Return a map-style dataset of encoded samples, which has a `len` and takes `[number]` and `["key"]`.

    The arguments are those of `list_shards`. Shards that have no index are scanned once to make one. A sample
    of a plain tar takes one read, but one of a compressed shard needs all that comes ahead of it.
    """
    if index in (False, None):
        raise GraphError("it needs an index. Pass True, or a folder to keep one in.", stage=_NAME)
    shards = find_shards(_NAME, urls, index, storage_options, split=split)
    for shard in (shard for shard in shards if shard.damage is not None):
        raise ShardError(str(shard.damage), stage=_NAME, url=shard.url)
    return ShardDataset(shards)


class ShardDataset(Dataset[dict[str, Any]]):
    def __init__(self, shards: list[Shard]) -> None:
        self._shards = shards
        self._starts = list(accumulate((shard.samples or 0 for shard in shards), initial=0))
        self._local: dict[int, tuple[LocalShard, list[int]] | None] = {}
        """By its place, each shard that is a plain local tar, with the number at which each page starts."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardDataset, (self._shards,)

    def __repr__(self) -> str:
        return f"<dataset of {plural(len(self), 'sample')} in {plural(len(self._shards), 'shard')}>"

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: SupportsIndex | str) -> dict[str, Any]:
        if isinstance(index, str):
            return self._by_key(index)
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"There is no sample {number} among {len(self):,}.")
        place = bisect_right(self._starts, number := number % len(self)) - 1
        return self._sample(place, number - self._starts[place])

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self._with_key(key))

    def _sample(self, place: int, number: int) -> dict[str, Any]:
        shard = self._shards[place]
        if place not in self._local:
            self._local[place] = _opened_if_plain(shard)
        if (local := self._local[place]) is not None:
            opened, starts = local
            page = bisect_right(starts, number) - 1
            [(keys, layouts, numbers, records)] = Catalog(pages=[opened.catalog.pages[page]]).columns()
            row = number - starts[page]
            fields = unpack_record(layouts[numbers[row]], records[row])
            return StoredSample.load((shard.url, keys[row]), (opened.store, fields))
        wanted = ShardSlice(shard, Share(number, number + 1, shard.samples or 1))
        pipe = Pipe(OneSlice(wanted), (), info_of_shards([shard])).load_by_extension()
        return dict(next(read(pipe, Context()))[0])

    def _with_key(self, key: str) -> dict[int, dict[str, Any]]:
        """Return the samples that have this key, by their numbers."""
        hashes, numbers = self._keys_of_tars
        wanted = np.uint64(digest(key))
        candidates = numbers[hashes.searchsorted(wanted) : hashes.searchsorted(wanted, "right")].tolist()
        prefix, _, row = key.rpartition("/")
        for place in self._files_of_rows.get(f"{prefix}/", ()) if row.isdecimal() else ():
            candidates += [self._starts[place] + int(row)] * (int(row) < (self._shards[place].samples or 0))
        return {number: sample for number in candidates if (sample := self[number])["__key__"] == key}

    def _by_key(self, key: str) -> dict[str, Any]:
        if len(found := self._with_key(key)) == 1:
            return found.popitem()[1]
        places = ", ".join(f"{number} in {shown(sample['__url__'])!r}" for number, sample in found.items())
        raise KeyError(f"Several samples have the key {key!r}. Ask by number: {places}." if found else key)

    @cached_property
    def _keys_of_tars(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """The sorted hashes of all keys, and the number of each one's sample. That is 16 bytes a sample."""
        hashes, numbers = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)]
        for shard, start in zip(self._shards, self._starts, strict=False):
            if not isinstance(format_of(shard.url), RowFormat):
                hashes.append(np.fromiter(map(digest, _keys_of(shard)), np.uint64))
                numbers.append(np.arange(len(hashes[-1])) + start)
        order = (all_hashes := np.concatenate(hashes)).argsort(kind="stable")
        return all_hashes[order], np.concatenate(numbers)[order]

    @cached_property
    def _files_of_rows(self) -> dict[str, list[int]]:
        """A row's key has its number, so only the start of each file's keys is needed."""
        places: dict[str, list[int]] = {}
        for place, shard in enumerate(self._shards):
            if isinstance(format_of(shard.url), RowFormat):
                places.setdefault(shard.key_prefix or key_prefix(shard.url), []).append(place)
        return places


def _opened_if_plain(shard: Shard) -> tuple[LocalShard, list[int]] | None:
    if protocol(shard.url) or isinstance(shard_format := format_of(shard.url), RowFormat):
        return None
    with errors_name_shard(shard):
        opened = Router(shard_format, ReadOptions(), ThreadPool(1), threading.Event()).open(shard)
        if not isinstance(opened, LocalShard):
            return None
        if opened.catalog.count != shard.samples:
            raise opened.catalog.damage or stale_index()
    return opened, list(accumulate((len(keys) for keys, *_ in opened.catalog.columns()), initial=0))


def _keys_of(shard: Shard) -> Iterator[str]:
    indexed = read_offsets(shard)
    catalog = indexed[1] if indexed else next(catalogs_of([shard]))[1]
    return (key for keys, *_ in catalog.columns() for key in keys)
