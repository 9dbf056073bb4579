"""Opening each shard of a pass, and making items of its samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, compress, islice, repeat
from typing import Any, NamedTuple

from shardpipes._errors import GraphError, ShardError, shown, summary
from shardpipes._formats.catalog import Catalog, FieldNames
from shardpipes._formats.opener import ShardOpener
from shardpipes._formats.registry import format_of
from shardpipes._formats.routes import LocalShard, OpenedShard
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._io import urls
from shardpipes._io.compaction import Compactor
from shardpipes._io.stores import LocalFile, Store
from shardpipes._io.urls import Shard
from shardpipes._model.item import Item
from shardpipes._model.keyed_random import mix
from shardpipes._model.packed_references import pack_heading, pack_references
from shardpipes._model.references import PackedSample, StoredSample
from shardpipes._model.shard_slice import ShardSlice, slice_to_read
from shardpipes._model.stream_info import Kind
from shardpipes._plan.choose import PACKED_REFERENCES
from shardpipes._stages.read.interleave import OpenShard
from shardpipes._stages.runtime.context import Context, Run, log
from shardpipes._stages.runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._stages.runtime.error_budget import ErrorBudget
from shardpipes._stages.runtime.node import Node


class Budgets(NamedTuple):
    """Damaged shards and bad samples are counted apart."""

    shards: ErrorBudget
    samples: ErrorBudget


def warn_of_replaced_shards(opener: ShardOpener, run: Run, stage: str) -> None:
    for shard in opener.take_replaced():
        run.report_warning(
            stage,
            f"the shard {shown(shard.url)!r} has been written again since it was listed, and is read as it "
            "is now. If its samples have changed, this epoch may lose or repeat some, and a saved state may "
            "no longer fit. Build the graph again after changing its shards.",
        )


@dataclass
class ShardReader:
    node: Node
    opener: ShardOpener
    shard_format: ShardFormat
    context: Context
    budgets: Budgets | None
    found_any: bool = False

    def __post_init__(self) -> None:
        self.guard = EmptyStreamGuard(
            self.context.run, self.node.label, endless=self.node.info.endless, advice=str
        )
        self.compactor = Compactor(self.shard_format.stored_size)

    def _fits_index(self, shard: Shard) -> bool:
        """Whether the shard is read here as it is when it is indexed."""
        return (
            type(self.shard_format) is type(format_of(shard.url))
            and not self.shard_format.obstacle_to_index()
        )

    def start(self, item: Item) -> OpenShard:
        shard_slice = slice_to_read(item, self.node.label)
        shard = (
            shard_slice.shard
            if self._fits_index(shard_slice.shard)
            else shard_slice.shard._replace(offsets=None)
        )
        opening = self.opener.open(shard)
        items = chain.from_iterable(self._runs(mix(item[0]), shard_slice, opening))
        return OpenShard(items, cache(partial(self._contents, shard.url, opening)))

    def _contents(self, url: str, opening: Future[OpenedShard]) -> int | None:
        """A tar's size is padded, so a sample may have come or gone although the size is the same."""
        if urls.protocol(url) or self.opener.fails_to_open(opening):
            return None  # a failure is raised when the shard's turn comes
        opened = opening.result()
        return opened.catalog.digest() if isinstance(opened, LocalShard) else None

    def _runs(
        self, first: int, shard_slice: ShardSlice, opening: Future[OpenedShard]
    ) -> Iterator[Iterable[Item]]:
        """A local file's samples come a page at a time, which takes no Python code for each."""
        url, choices, count, given = shard_slice.shard.url, shard_slice.choices(), 0, False
        source = () if shard_slice.source is None else (shard_slice.source,)
        with self._blaming(url):
            opened = self.opener.wait(opening)
            warn_of_replaced_shards(self.opener, self.context.run, self.node.label)
            if isinstance(opened, LocalShard) and self.node.info.kind is Kind.SAMPLES:
                for length, items in self._pages(opened.catalog, opened.store, first, url, source):
                    count += length
                    if choices is None or any(chosen := list(islice(choices, length))):
                        given, self.guard.misses = True, 0
                        yield items if choices is None else compress(items, chosen)
            else:
                for count, (key, store, fields) in enumerate(self.opener.samples(opening), 1):
                    if choices is None or next(choices):
                        given, self.guard.misses = True, 0
                        store = store if choices is None else self.compactor(store, fields.values())
                        yield ((first + count - 1, (url, key, *source), StoredSample, (store, fields)),)
        self._judge(shard_slice, opened.catalog, count, given)

    def _pages(
        self, catalog: Catalog, store: Store, first: int, url: str, source: tuple[str, ...]
    ) -> Iterator[tuple[int, Iterator[Item]]]:
        """Each page's number of samples, and their items or tickets."""
        file = store if self.node.uses(PACKED_REFERENCES) and isinstance(store, LocalFile) else None
        kind_of: Callable[[FieldNames], Any] = cache(
            partial(pack_heading, first, url, source, file) if file else partial(PackedSample, store)
        )
        stop = 0
        for keys, layouts, numbers, records in catalog.columns():
            start, stop = stop, stop + len(keys)
            kinds = map([*map(kind_of, layouts)].__getitem__, numbers)
            if file:
                yield (
                    len(keys),
                    pack_references(zip(kinds, range(start, stop), keys, records, strict=True)),
                )
            else:
                origins = zip(repeat(url), keys, *map(repeat, source))
                yield len(keys), zip(range(first + start, first + stop), origins, kinds, records, strict=True)

    @contextmanager
    def _blaming(self, url: str) -> Iterator[None]:
        try:
            yield
        except ShardError as error:
            raise ShardError(
                error.args[0], stage=self.node.label, url=url, key=error.key
            ) from error.__cause__
        except GraphError:
            raise
        except Exception as error:
            raise ShardError(summary(error), stage=self.node.label, url=url) from error

    def _judge(self, shard_slice: ShardSlice, notes: Catalog, count: int, given: bool) -> None:
        error = partial(ShardError, stage=self.node.label, url=shard_slice.shard.url)
        if stray_files := notes.stray_files:
            log.warning(
                "%r: %d files belong to no sample, such as %r",
                shown(shard_slice.shard.url),
                len(stray_files),
                stray_files[0],
            )
        damage = notes.damage and error(notes.damage.args[0], key=notes.damage.key)
        if self.budgets is not None:
            self.budgets.samples.record_successes(count)
            for fault in notes.dropped:
                self.budgets.samples.record(error(fault.args[0], key=fault.key))
            self.budgets.shards.record(damage)
        elif damage:
            raise damage
        if (
            self._fits_index(shard_slice.shard)
            and not damage
            and not notes.dropped
            and shard_slice.shard.samples not in (None, count)
        ):
            raise error(
                f"it has {count} samples, but its index or _stats.json says {shard_slice.shard.samples}. Run "
                "`shardpipes index` on it, or pass index=False to list_shards."
            )
        self.found_any |= given
        if not given and self.guard.is_hopeless_after_miss(1):
            seen = f" Its files, such as {stray_files[0]!r}, have no extension." if stray_files else ""
            raise error(f"neither this shard nor any other holds a sample.{seen}")
