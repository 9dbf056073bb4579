"""For `join`: finding the sample that has the same key in a parallel tar."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from shardpipes._errors import SampleError, ShardError
from shardpipes._formats.opener import ShardOpener
from shardpipes._formats.routes import ReadOptions
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._io.urls import Shard
from shardpipes._model.item import Composite, Item, Origin, load, view
from shardpipes._model.references import StoredSample
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._sources.readers.shard_reader import as_indexed_for


class TarPartners:
    def __init__(
        self,
        node: Node,
        context: Context,
        tars: ShardFormat,
        options: ReadOptions,
        prefix: str,
        most_open: int,
    ) -> None:
        self._label, self._format, self._prefix, self._most_open = node.label, tars, prefix, most_open
        self._opener = ShardOpener(tars, 1, options._replace(whole_shards=True), context.run.tick)
        self._recent: dict[str, dict[str, Item]] = {}

    def joined(self, item: Item, partner: Shard) -> Item | None:
        table = self._recent.pop(partner.url, None)
        self._recent[partner.url] = table = self._samples_of(partner) if table is None else table
        if len(self._recent) > self._most_open:
            del self._recent[next(iter(self._recent))]
        return (*item[:2], _Joined, (item, table[key])) if (key := item[1][1]) in table else None

    def close(self) -> None:
        self._opener.close()

    def _samples_of(self, shard: Shard) -> dict[str, Item]:
        """Return references to a shard's samples, by their keys."""
        try:
            opening = self._opener.open(as_indexed_for(self._format, shard))
            table: dict[str, Item] = {}
            for key, store, fields in self._opener.samples(opening):
                prefixed = {self._prefix + field: place for field, place in fields.items()}
                table[key] = 0, (shard.url, key), StoredSample, (store, prefixed)
            if damage := opening.result().catalog.damage:
                raise damage
        except ShardError as error:
            raise ShardError(
                error.args[0], stage=self._label, url=shard.url, key=error.key
            ) from error.__cause__
        return table


class _Joined(Composite):
    """The form of a joined sample, whose data is the sample's own item and its partner's."""

    may_be_spooled = True

    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, Any]:
        sample: dict[str, Any] = load(data[0])
        return sample | _added(origin, sample, load(data[1]))

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Mapping[str, Any]:
        return MappingProxyType(ChainMap(view(data[0]), view(data[1])))


def _added(origin: Origin, sample: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """The partner's fields, once it is clear that none of them would replace one of the sample's own."""
    del extra["__key__"], extra["__url__"]
    if both := sample.keys() & extra.keys():
        problem = 'both sets of shards have this field. Tell them apart with prefix="extra.".'
        raise SampleError(problem, stage="join", url=origin[0], key=origin[1], field=min(both))
    return extra
