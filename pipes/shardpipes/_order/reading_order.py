"""Working out, without reading, which shard each of a reader's next samples comes from.

The reader learns that a shard has ended when it has. A survey knows the lengths, and so can go from the end
of one shard straight to the next. That also works for a shard that has been deleted.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from shardpipes._errors import ShardError
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.ledger import Given, to_bits
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._model.state import load_state
from shardpipes._order.interleave import InterleaveState, OpenShards
from shardpipes._order.mixture_interleave import MixtureState, listed, merge_of, mixture_sources
from shardpipes._order.repeat import CycleState
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import replay_failure
from shardpipes._runtime.survey import GIVEN, NOT_GIVEN, Labels, Survey, dealt_in_turn, padded


class Measured(NamedTuple):
    """A shard with its number of samples. If it has an `error`, that is how many can be read ahead of it."""

    shard_slice: ShardSlice
    samples: int
    error: ShardError | None = None
    is_partial: bool = False
    """Whether the count has stopped early, because the shard has as many samples as were asked for."""

    @property
    def length(self) -> int:
        """How many of those samples the slice has."""
        return self.samples if self.shard_slice.is_whole else int(self.shard_slice.flags(self.samples).sum())


Measure: TypeAlias = Callable[[Item, int], Measured]
"""It counts a shard's samples. It may stop once the item's slice has so many."""


class _Visit(NamedTuple):
    """One shard's stay in a slot of the reader."""

    number: int
    """The shard's place among those that follow the state."""
    shard: Measured
    slot: int
    position: int
    """How many samples the shard had given earlier."""
    start: int
    stop: int
    """The rounds in which it gives a sample. In a round each slot gives one, if it has any."""


@dataclass
class Interleaving:
    """The next samples that `interleaved` gives from a state, up to a limit."""

    shards: Callable[[State], Stream]
    measure: Measure
    width: int
    state: State
    limit: int
    stage: str
    _visits: list[_Visit] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        start = InterleaveState(OpenShards(None, (), 0, (), 0), 0)
        self._anchor, self._given = load_state(self.state, start, self.stage)
        total = self._given + self.limit
        self._horizon = total // (len(self._anchor.numbers) or self.width) + 1
        self._lay_out()
        # If slots have run empty, the others take more rounds.
        while going_on := sum(visit.shard.is_partial for visit in self._visits):
            if (missing := total - int(np.minimum(self._rounds, self._horizon).sum())) <= 0:
                break
            self._horizon += missing // going_on + 1
            self._lay_out()
        self._check_errors()

    def _lay_out(self) -> None:
        """Put the shards into the slots. Each is counted up to the round that `_horizon` has, at least."""
        inputs = enumerate(item for item, _ in self.shards(self._anchor.source_state))
        opened = self._open_shards(inputs)
        self._rounds, self._visits = [0] * len(opened), []
        ends = [self._visit(slot, *shard) for slot, shard in enumerate(opened)]
        heapq.heapify(ends)
        # The shard that ends first is replaced first. Until the shards run out, no slot is empty.
        while ends and ends[0][0] * len(ends) + ends[0][1] < self._given + self.limit:
            if ends[0][0] > self._horizon or (following := next(inputs, None)) is None:
                break
            heapq.heapreplace(ends, self._visit(ends[0][1], *following, 0))

    @property
    def source_state(self) -> State:
        return self._anchor.source_state

    @property
    def count(self) -> int:
        return min(sum(self._rounds) - self._given, self.limit)

    def state_at_limit(self) -> InterleaveState:
        """Return a state of the reader after `count` samples. It has none of the digests that check it."""
        total, lengths = self._given + self.count, np.array(self._rounds)
        rounds = bisect_left(range(total + 1), total, key=lambda rounds: np.minimum(lengths, rounds).sum())
        given = np.minimum(lengths, rounds - 1)
        in_last_round = (lengths >= rounds).nonzero()[0][: total - given.sum()]
        given[in_last_round] += 1
        visits = {visit.slot: visit for visit in self._visits}.values()
        positions = tuple(visit.position + int(given[visit.slot]) - visit.start for visit in visits)
        numbers = tuple(visit.number for visit in visits)
        pulled = max(self._anchor.pulled, max(numbers) + 1)
        turn = int(in_last_round[-1]) + 1
        return InterleaveState(
            OpenShards(self.source_state, numbers, pulled, positions, turn % len(numbers)), 0
        )

    def labels_of_shards(self, labels: Labels, survey: Survey) -> Labels:
        """Turn labels of the samples into labels of the shards that follow `source_state`."""
        columns = dealt_in_turn(np.concatenate([np.full(self._given, GIVEN, np.int32), labels]), self._rounds)
        by_slot = np.ascontiguousarray(columns.T)
        shards = np.full(
            max([self._anchor.pulled, *(visit.number + 1 for visit in self._visits)]), GIVEN, np.int32
        )
        for visit in self._visits:
            shards[visit.number] = _label_of(visit, by_slot[visit.slot, visit.start : visit.stop], survey)
        return shards

    def _open_shards(self, inputs: Iterator[tuple[int, Item]]) -> list[tuple[int, Item, int]]:
        """Return the number, item and position of each open shard, from the one whose turn it is."""
        if self.state is None:
            return [(number, item, 0) for number, item in islice(inputs, self.width)]
        _, numbers, pulled, positions, turn, *_ = self._anchor
        if len(items := dict(islice(inputs, pulled))) < pulled:
            raise replay_failure(self.stage)
        opened = [(number, items[number], at) for number, at in zip(numbers, positions, strict=True)]
        return opened[turn:] + opened[:turn]

    def _visit(self, slot: int, number: int, item: Item, position: int) -> tuple[int, int]:
        """Put a shard into a slot. Return the round in which it has no sample left, and the slot."""
        start = self._rounds[slot]
        shard = self.measure(item, position + self._horizon + 1 - start)
        length = shard.length
        if length < position:
            raise shard.error or replay_failure(self.stage)
        self._rounds[slot] += length - position
        self._visits.append(_Visit(number, shard, slot, position, start, self._rounds[slot]))
        return self._rounds[slot], slot

    def _check_errors(self) -> None:
        """Raise if the samples in question reach the place from which a shard cannot be read."""
        for _, shard, slot, _, _, stop in self._visits:
            if shard.error is not None:
                ahead = sum(min(rounds, stop + (other < slot)) for other, rounds in enumerate(self._rounds))
                if ahead < self._given + self.limit:
                    raise shard.error


def _label_of(visit: _Visit, labels: Labels, survey: Survey) -> int:
    """Return the label of a shard, from the labels of the samples that it gives in a visit."""
    (shard_slice, count, error, is_partial), is_given = visit.shard, labels == GIVEN
    given_count, touched_count = np.count_nonzero(is_given), np.count_nonzero(labels)
    if error is None and given_count == visit.stop - visit.start:
        return GIVEN
    if not visit.position and not touched_count:
        return NOT_GIVEN
    numbers: Sequence[int] = range(count)
    samples = np.concatenate([np.ones(visit.position, bool), is_given]) if visit.position else is_given
    if not shard_slice.is_whole:
        numbers, among_all = shard_slice.flags(count).nonzero()[0].tolist(), np.zeros(count, bool)
        among_all[numbers[: len(samples)]] = samples
        samples = among_all
    given = Given(to_bits(samples), count=None if error or is_partial else count)
    if touched_count > given_count:
        pieces = (
            piece._replace(sample=numbers[visit.position + at])
            for at in (labels > GIVEN).nonzero()[0].tolist()
            for piece in survey.parts([labels[at]]).pieces
        )
        given = msgspec.structs.replace(given, pieces=tuple(pieces))
    return survey.label_for(given)


class Mixing:
    """The next samples that `interleave_mixture` gives from a state, up to a limit."""

    source_state = None

    def __init__(
        self,
        node: Node,
        context: Context,
        measure: Measure,
        width: int,
        state: State,
        limit: int,
    ) -> None:
        self._sources, _ = mixture_sources(node, context, width)
        count = len(self._sources)
        given, states = node.load_state(state, MixtureState((0,) * count, (None,) * count))
        everything = max(sum(source.length for source in self._sources), 1)
        self._first_laps: list[int] = []
        self._laps: list[list[Interleaving]] = []
        counts = []
        for source, so_far, source_state in zip(self._sources, given, states, strict=True):
            # Sources keep pace with each other, unless skipped shards have made some shorter than planned.
            in_step = (sum(given) + limit + count) * source.length // everything + 2 - so_far
            wanted = left = limit if node.drops else min(max(in_step, 0), limit)
            first, before = node.load_state(source_state, CycleState(0, None))
            laps = []
            for lap in source.laps[first:]:
                laps.append(
                    Interleaving(partial(listed, lap.items), measure, source.width, before, left, node.label)
                )
                if not (left := left - laps[-1].count):
                    break
                before = None
            self._first_laps.append(first)
            self._laps.append(laps)
            counts.append(wanted - left)
        self._owners = merge_of(self._sources, context).order(given, counts)[:limit]

    @property
    def count(self) -> int:
        return len(self._owners)

    def labels_of_shards(self, labels: Labels, survey: Survey) -> Labels:
        """Turn labels of the samples into labels of all of the rank's shards."""
        shards = np.zeros(sum(len(lap.places) for source in self._sources for lap in source.laps), np.int32)
        labels = padded(labels, self.count)
        for number, (source, first, laps) in enumerate(
            zip(self._sources, self._first_laps, self._laps, strict=True)
        ):
            rest = labels[self._owners == number]
            for lap in source.laps[:first]:
                shards[lap.places] = GIVEN
            for lap, reading in zip(source.laps[first:], laps, strict=False):
                own, rest = np.split(rest, [reading.count])
                finished = np.full(reading.source_state or 0, GIVEN, np.int32)
                in_lap = np.concatenate([finished, reading.labels_of_shards(own, survey)])
                shards[lap.places] = padded(in_lap, len(lap.places))
        return shards
