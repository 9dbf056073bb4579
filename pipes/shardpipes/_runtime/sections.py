"""The stage that gives the sections of large files in their place, to be shuffled and split as shards are."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, count, groupby, islice

import numpy as np

from shardpipes._model.item import Item, State, Stream
from shardpipes._model.ledger import Given, to_bits
from shardpipes._model.shard_slice import Section, ShardSlice, carried_slice
from shardpipes._plan.sections import SectionsStage
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.survey import GIVEN, NOT_GIVEN, Progress, Survey, not_split, padded


class CutIntoSections(SectionsStage, Operator):
    """Its state is the number of items that it has given. A section has its file's uid."""

    def run(self, node: Node, context: Context, state: State) -> Stream:
        if context.keeps_files_whole or context.only_shard is not None:
            return node.input.run(context, state)
        items = (item for _, item in self._items(node, context))
        return islice(zip(items, count(1)), node.load_state(state, 0), None)

    def length(self, node: Node, context: Context) -> int:
        return sum(1 for _ in self.run(node, context, None))

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        [own, *others] = ranks
        if own.is_complete or own.context.keeps_files_whole:
            return node.input.survey(ranks, survey)
        if others:
            raise not_split(self.name)
        items = list(self._items(node, own.context))
        labels = padded(own.labels_from(node.load_state(own.state, 0)), len(items)).tolist()
        of_files = [GIVEN] * (node.input.length(own.context) or 0)
        for number, parts in groupby(zip(items, labels, strict=True), lambda pair: pair[0][0]):
            of_files[number] = _label_of_file(
                [(carried_slice(item), label) for (_, item), label in parts], survey
            )
        node.input.survey([own.at(None, of_files)], survey)

    def _items(self, node: Node, context: Context) -> Iterator[tuple[int, Item]]:
        """Give each item with the number of the input's item that it is a part of."""
        shards = node.input.stage.shards
        sizes = {shards[place].url: own for place, own in self.sizes.items()}
        for number, (item, _) in enumerate(node.input.run(context)):
            whole = carried_slice(item)
            if whole is None or (url := whole.shard.url) not in sizes:
                yield number, item
                continue
            for part in _sections_of(whole, sizes[url], self.offsets.get(url, whole.shard.offsets)):
                yield number, (item[0], (url, None, part), *item[2:])


def _sections_of(whole: ShardSlice, sizes: list[int], offsets: str | None) -> Iterator[ShardSlice]:
    """Give the sections that have samples left, each as a shard that has only its own samples."""
    total = sum(sizes)
    flags = None if whole.given is None else whole.given.flags(total)
    for stop, size in zip(accumulate(sizes), sizes, strict=True):
        own = None if flags is None else flags[stop - size : stop]
        if own is None or not own.all():
            given = Given(to_bits(own), count=size) if own is not None and own.any() else None
            shard = whole.shard._replace(samples=size, offsets=offsets)
            yield ShardSlice(shard, given=given, section=Section(stop - size, total))


def _label_of_file(parts: list[tuple[ShardSlice | None, int]], survey: Survey) -> int:
    (first, first_label), labels = parts[0], {label for _, label in parts}
    if first is None or first.section is None or labels in ({GIVEN}, {NOT_GIVEN}):
        return first_label
    flags, pieces = np.zeros(first.section.total, bool), []
    for part, label in parts:
        assert part is not None
        assert part.section is not None
        start, size, given = part.section.start, part.shard.samples or 0, survey.parts([label])
        flags[start : start + size] = label == GIVEN or given.flags(size)
        pieces += [piece._replace(sample=start + piece.sample) for piece in given.pieces]
    return survey.label_for(Given(to_bits(flags), count=len(flags), pieces=tuple(pieces)))
