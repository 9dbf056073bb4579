"""Reading the sources of a mixture side by side, each at the pace that makes it last the epoch."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import NamedTuple

from shardpipes._model.blocks import Blocks, with_states
from shardpipes._model.digests import extend_digest
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.shard_slice import shard_identity, slice_to_read
from shardpipes._model.state import Count
from shardpipes._order.interleave import Start, interleaved
from shardpipes._order.repeat import CycleState
from shardpipes._runtime.context import Context
from shardpipes._runtime.merge import Merge, Standing, phase_of_rank
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck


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


def merge_of(sources: list[MixtureSource], context: Context) -> Merge:
    """Each sample comes from the source that has given the smallest share of its samples so far."""
    return Merge([source.length for source in sources], phase_of_rank(context.rank, context.world_size))


def interleave_mixture(node: Node, context: Context, state: State, start: Start, width: int) -> Blocks:
    sources, identities = mixture_sources(node, context, width)
    check = ReplayCheck.of(node, context)
    check.verify(identities)
    saved = node.load_state(state, MixtureState((0,) * len(sources), (None,) * len(sources)))
    counts_scope = context.scope() if node.drops else None  # a skipped shard is shorter than its count
    inputs = list(map(partial(_lap_by_lap, node, start, counts_scope), sources, saved.sources))
    blocks = merge_of(sources, context).blocks(inputs, Standing(*saved))
    return with_states(blocks, lambda at: check.record(MixtureState(at.given, at.states), identities))


def _lap_by_lap(
    node: Node, start: Start, counts_scope: int | None, source: MixtureSource, state: State
) -> Blocks:
    """Read one source. Its laps come one after another, or the copies of a sample would be side by side."""
    first, before = node.load_state(state, CycleState(0, None))
    for number, lap in enumerate(source.laps[first:], first):
        shards, width = partial(listed, lap.items), source.width
        blocks = interleaved(shards, start, width, width, before, node.label, counts_scope=counts_scope)
        yield from with_states(blocks, partial(CycleState, number))
        before = None


def listed(items: list[Item], state: State) -> Stream:
    return ((items[index], index + 1) for index in range(state or 0, len(items)))
