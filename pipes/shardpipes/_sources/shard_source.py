"""What `list_shards` and `mix` have in common: giving shards, less those that a ledger lists as given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._io.urls import Shard
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.keyed_random import digest
from shardpipes._model.ledger import Given, Numbering, SourceRecord
from shardpipes._model.shard_slice import ShardSlice, carried_slice
from shardpipes._model.shard_table import Dataset, ShardTable, match
from shardpipes._runtime.change import CannotAdapt, Change
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.survey import GIVEN, CannotSurvey, Progress, Survey, not_split

PLAIN_LIST = -1
"""The number of the dataset of `list_shards`. Those of a mixture are numbered from 0."""


class Successor(NamedTuple):
    """What has become of one dataset in a changed graph."""

    table: ShardTable
    dataset: int | None
    """The place of the dataset in the new graph, unless it has been removed."""
    places: list[int | None]
    """For each shard, this has its place in that dataset, unless it has been removed."""
    rewritten: frozenset[int]
    """The places of the shards whose files now have other contents."""


class Succession(NamedTuple):
    successors: list[Successor]
    datasets: Sequence[Dataset]
    """The datasets of the new graph."""


class ShardSource(Operator):
    """A source of shards. Its state is the number of items that it has given."""

    behaviour = Behaviour(Effect.LISTS)
    first_dataset: int
    """The number of its first dataset, until the run is changed."""
    succession: Succession | None = None
    """If this is the source of a saved state, and today's graph lists other shards, this says how."""

    def slices(
        self, node: Node, context: Context, numberings: list[Numbering]
    ) -> Iterator[tuple[int, ShardSlice]]:
        """Give what a whole epoch reads, each part with its uid."""
        raise NotImplementedError

    def run(self, node: Node, context: Context, state: State) -> Stream:
        yield from islice(zip(self._items(node, context), count(1)), node.load_state(state, 0), None)

    def length(self, node: Node, context: Context) -> int:
        return sum(1 for _ in self._items(node, context))

    def _items(self, node: Node, context: Context) -> Iterator[Item]:
        record = source_record(context)
        for uid, part in self.slices(node, context, self._numberings(record)):
            if uid in record.given:
                if (given := record.given[uid]) is None:
                    continue
                part = part._replace(given=given)
            if part.pick is None or part.whole_length:
                # The item's value is the shard's URL, and its origin carries the slice to read.
                yield uid, (part.shard.url, None, part), None, part.shard.url

    def _numberings(self, record: SourceRecord) -> list[Numbering]:
        numbered = enumerate(self.datasets, self.first_dataset)
        return record.numberings or [Numbering(n, list(range(len(one.shards)))) for n, one in numbered]

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        if len(ranks) > 1:
            raise not_split(node.label)
        [own] = ranks
        record, items = source_record(own.context), list(self._items(node, own.context))
        given = dict(record.given)
        labels = own.labels_from(len(items) if own.is_complete else node.load_state(own.state, 0))
        for item, label in zip(items, labels.tolist(), strict=False):
            if label and (part := carried_slice(item)) is not None:
                if label == GIVEN and part.pick is None:
                    given[item[0]] = None
                else:  # a later change may pick more of the shard
                    new = (
                        Given(pick=part.pick, count=part.shard.samples)
                        if label == GIVEN
                        else survey.parts([label])
                    )
                    given[item[0]] = new if part.given is None else part.given | new
        record = record._replace(given=given)
        if self.succession is not None:
            self._check_rewritten(node, own.context, record, self.succession)
            record = _renumbered(record, self._numberings(record), self.succession)
        survey.ledger.sources[own.context.scope()] = record

    def note_change(self, node: Node, change: Change) -> None:
        """Number today's shards in the ledger, for lanes that each keep what they have of them."""
        context, removed = change.context, list[Shard]()
        for dataset, successor in zip(self.datasets, self.succession.successors if self.succession else ()):  # noqa: B905
            removed += [
                one for one, place in zip(dataset.shards, successor.places, strict=True) if place is None
            ]
            if successor.rewritten:
                raise CannotAdapt
        self.survey(node, [Progress(context)], Survey(ledger=change.ledger))
        records = source_record(context), change.ledger.sources[context.scope()]
        before, after = (sum(len(numbering.shards) for _, numbering in one.removed) for one in records)
        if after < before + len(removed):  # a shard is back, and only its lanes know what it has left
            raise CannotAdapt
        if not change.is_endless:
            change.removed_shares.append(_size_of(removed) / max(_size_of(self.shards), 1))

    def _check_rewritten(
        self, node: Node, context: Context, record: SourceRecord, succession: Succession
    ) -> None:
        """Raise if samples were given from a shard whose file has been written again."""
        rewritten = {
            dataset.shards[place].url: successor.table.names[place]
            for dataset, successor in zip(self.datasets, succession.successors, strict=True)
            for place in successor.rewritten
        }
        for uid, part in self.slices(node, context, self._numberings(record)) if rewritten else ():
            if uid in record.given and (name := rewritten.get(part.shard.url)):
                raise CannotSurvey(
                    f"the shard {name!r} has been written again after some of its samples were given, so "
                    "nothing says which of today's those are. Leave it out for the rest of this epoch.",
                    stage=node.label,
                )


def _size_of(shards: Sequence[Shard]) -> int:
    return sum(shard.size or 1 for shard in shards)


def source_record(context: Context) -> SourceRecord:
    """Return what the context's ledger says of the source that runs in it."""
    found = context.ledger and context.ledger.sources.get(context.scope())
    return found or SourceRecord({})


def first_uid(dataset: int, lap: int) -> int:
    """Return the uid of a dataset's shard number 0 in one of its repetitions."""
    return 0 if (dataset, lap) == (PLAIN_LIST, 0) else digest(dataset, lap)


def _renumbered(record: SourceRecord, old: list[Numbering], succession: Succession) -> SourceRecord:
    """Number the new graph's shards, so that those which the epoch has known keep their numbers."""
    in_use = [*old, *(numbering for _, numbering in record.removed)]
    new_datasets = count(max(numbering.dataset for numbering in in_use) + 1)
    datasets: list[int | None] = [None] * len(succession.datasets)
    shards: list[dict[int, int]] = [{} for _ in succession.datasets]
    removed = []

    def take_over(
        table: ShardTable, numbering: Numbering, index: int | None, places: list[int | None]
    ) -> None:
        """Give the numbers of old shards to those that they are today, and remember the others."""
        gone = []
        for at, (place, number) in enumerate(zip(places, numbering.shards, strict=True)):
            if index is None or place is None or shards[index].setdefault(place, number) != number:
                gone.append(at)
        if index is not None:
            datasets[index] = numbering.dataset
        if gone:
            removed.append(
                (table.only(gone), numbering._replace(shards=[numbering.shards[at] for at in gone]))
            )

    for successor, numbering in zip(succession.successors, old, strict=True):
        take_over(successor.table, numbering, successor.dataset, successor.places)
    for table, numbering in record.removed:
        heirs = [index for index, number in enumerate(datasets) if number == numbering.dataset]
        heirs = heirs or [index for index, number in enumerate(datasets) if number is None]
        matches = {index: match(table, succession.datasets[index]) for index in heirs}
        index = next((index for index in heirs if matches[index].found), None)
        take_over(
            table, numbering, index, [None] * len(table.names) if index is None else matches[index].places
        )
    numberings = []
    for dataset, number, known in zip(succession.datasets, datasets, shards, strict=True):
        taken = [shard for numbering in in_use if numbering.dataset == number for shard in numbering.shards]
        new_shards = count(max(taken, default=-1) + 1)
        numbers = [known[at] if at in known else next(new_shards) for at in range(len(dataset.shards))]
        numberings.append(Numbering(next(new_datasets) if number is None else number, numbers))
    return record._replace(numberings=numberings, removed=tuple(removed))
