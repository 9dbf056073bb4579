"""Reading the sources of a mixture side by side, each at the pace that makes it last the epoch."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from functools import partial
from itertools import chain
from typing import NamedTuple

from shardpipes._model.digests import extend_digest
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.shard_slice import shard_identity, slice_to_read
from shardpipes._model.state import Count
from shardpipes._stages.order.repeat import CycleState
from shardpipes._stages.read.interleave import Start, interleaved_runs
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node
from shardpipes._stages.runtime.replay_check import ReplayCheck


class MixtureState(NamedTuple):
    given: tuple[Count, ...]
    """How many samples each source has given."""
    sources: tuple[State, ...]
    """A `CycleState` for each source, with the lap that it is in."""

    def fits(self, inputs: int) -> bool:
        return len(self.given) == len(self.sources)


class Lap(NamedTuple):
    """The shards of one repetition of a source, with their places among all of the rank's shards."""

    items: list[Item]
    places: list[int]


class MixtureSource(NamedTuple):
    laps: list[Lap]
    length: int
    width: int


def mixture_sources(node: Node, context: Context, width: int) -> tuple[list[MixtureSource], int]:
    """Sort the rank's shards by source, and return those with a digest of all the shards.

    The sources divide the `width` open shards among them by their sizes.
    """
    laps: defaultdict[str, defaultdict[int, Lap]] = defaultdict(lambda: defaultdict(lambda: Lap([], [])))
    lengths: defaultdict[str, int] = defaultdict(int)
    identities = 0
    for place, (item, _) in enumerate(node.input.run(context)):
        identities = extend_digest(identities, shard_identity(item))
        shard_slice = slice_to_read(item, node.label)
        lap = laps[shard_slice.source or ""][shard_slice.lap]
        lap.items.append(item)
        lap.places.append(place)
        lengths[shard_slice.source or ""] += shard_slice.length or 0
    everything = max(sum(lengths.values()), 1)
    sources = [
        MixtureSource([own[lap] for lap in sorted(own)], length, max(1, -(-width * length // everything)))
        for own, length in zip(laps.values(), lengths.values(), strict=True)
    ]
    return sources, identities


def phase_of(context: Context) -> float:
    """The phase differs by rank, so that a rare source does not reach all ranks at the same step."""
    return (context.rank + 0.5) / context.world_size


def interleave_mixture(node: Node, context: Context, state: State, start: Start, width: int) -> Stream:
    """Take each sample from the source that has given the smallest share of its samples so far."""
    parts, identities = mixture_sources(node, context, width)
    check = ReplayCheck.of(node, context)
    check.verify(identities)
    totals, phase = [part.length for part in parts], phase_of(context)
    saved = node.load_state(state, MixtureState((0,) * len(totals), (None,) * len(totals)))
    given, states = list(saved.given), list(saved.sources)
    counts_scope = context.scope() if node.drops else None  # a skipped shard is shorter than its count
    sources = list(map(partial(_lap_by_lap, node, start, counts_scope), parts, states))

    def due(index: int) -> tuple[float, int]:
        return (given[index] + phase) / totals[index] if totals[index] else math.inf, index

    queue = sorted(map(due, range(len(sources))))
    while queue:
        index = queue[0][1]
        if (pair := next(sources[index], None)) is None:
            heapq.heappop(queue)
            continue
        given[index], states[index] = given[index] + 1, pair[1]
        heapq.heapreplace(queue, due(index))
        yield pair[0], check.record(MixtureState(tuple(given), tuple(states)), identities)


def _lap_by_lap(
    node: Node, start: Start, counts_scope: int | None, source: MixtureSource, state: State
) -> Stream:
    """Read one source. Its laps come one after another, or the copies of a sample would be side by side."""
    first, before = node.load_state(state, CycleState(0, None))
    for number, lap in enumerate(source.laps[first:], first):
        shards, width = partial(listed, lap.items), source.width
        runs = interleaved_runs(shards, start, width, width, before, node.label, counts_scope=counts_scope)
        for item, after in chain.from_iterable(runs):
            yield item, CycleState(number, after)
        before = None


def listed(items: list[Item], state: State) -> Stream:
    return ((items[index], index + 1) for index in range(state or 0, len(items)))
