"""The base of the sources that give their items by index, such as a list."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardpipes._io.urls import Shard
from shardpipes._model.blocks import Blocks, Numbered
from shardpipes._model.item import Item, Origin, State
from shardpipes._model.ledger import Given, SourceRecord, to_bits, to_flags
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.survey import GIVEN, Progress, Survey, not_split, padded
from shardpipes._sources.shard_source import source_record


class IndexedSource(Operator):
    """Its state is the next index. It leaves out the indexes that a ledger lists as given."""

    gives_blocks = True

    def size(self) -> int:
        raise NotImplementedError

    @cached_property
    def least_items(self) -> int:
        return int((self.signature() or {}).get("length") or 0)

    def item_maker(self, node: Node, context: Context) -> Callable[[int, Origin], Item]:
        """Return the function that makes the item with an index and an origin."""
        raise NotImplementedError

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        """All is one block, whose items are made only when they are wanted."""
        start, record, make = (
            node.load_state(state, 0),
            source_record(context),
            self.item_maker(node, context),
        )
        indexes = self._remaining(context, start) if record.indexes else range(start, self.size())

        def item(index: int) -> Item:
            given = record.given.get(index)
            # An item of which samples have been given is the name of a shard.
            is_shard = given is not None and given.names_samples
            return make(index, ("", None, ShardSlice(Shard(""), given=given)) if is_shard else (None, index))

        if len(indexes):
            yield Numbered(indexes, item), lambda at: int(indexes[at]) + 1

    def length(self, node: Node, context: Context) -> int | None:
        return self.size() - int.from_bytes(source_record(context).indexes).bit_count()

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        return min(len(self._remaining(context, node.load_state(state, 0))), limit)

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        if len(ranks) > 1:
            raise not_split(node.label)
        [own] = ranks
        record = source_record(own.context)
        start = self.size() if own.is_complete else node.load_state(own.state, 0)
        remaining, flags = self._remaining(own.context, start), to_flags(record.indexes, self.size())
        labels = padded(own.labels, len(remaining))
        flags[:start] = flags[remaining[labels == GIVEN]] = True
        given = {index: parts for index, parts in record.given.items() if not flags[index]}
        for index, label in zip(remaining[labels > GIVEN].tolist(), labels[labels > GIVEN], strict=True):
            given[index] = (given.get(index) or Given()) | survey.parts([label])
        survey.ledger.sources[own.context.scope()] = SourceRecord(given, to_bits(flags))

    def _remaining(self, context: Context, start: int) -> NDArray[np.intp]:
        return (~to_flags(source_record(context).indexes, self.size())[start:]).nonzero()[0] + start
