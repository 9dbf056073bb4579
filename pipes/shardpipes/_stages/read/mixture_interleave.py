"""Reading the sources of a mixture side by side, each at the pace that makes it last the epoch."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._model.blocks import (
    Blocks,
    Cursor,
    StateAfter,
    restated,
)
from shardpipes._model.digests import extend_digest
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.shard_slice import shard_identity, slice_to_read
from shardpipes._model.state import Count
from shardpipes._stages.order.repeat import CycleState, in_lap
from shardpipes._stages.read.interleave import Start, interleaved, woven
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node
from shardpipes._stages.runtime.replay_check import ReplayCheck

Counts: TypeAlias = NDArray[np.intp]
_LAST = 1e30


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


def merged(given: Counts, counts: Counts, totals: Counts, phase: float) -> Counts:
    """Return the source of each of the next samples, where each source has `counts` more to give.

    Each sample comes from the source that has given the smallest share of its total so far.
    """
    owners = np.arange(len(counts)).repeat(counts)
    numbers = np.arange(len(owners)) + (given - counts.cumsum() + counts)[owners]
    return owners[_due(numbers, totals[owners], phase).argsort(kind="stable")]


def _due(given: Counts, totals: Counts, phase: float) -> NDArray[np.float64]:
    """A source that was expected to have no sample comes after all others."""
    return np.where(totals > 0, (given + phase) / totals.clip(1), _LAST)


def interleave_mixture(node: Node, context: Context, state: State, start: Start, width: int) -> Blocks:
    parts, identities = mixture_sources(node, context, width)
    check = ReplayCheck.of(node, context)
    check.verify(identities)
    totals, phase = np.array([part.length for part in parts], np.intp), phase_of(context)
    saved = node.load_state(state, MixtureState((0,) * len(totals), (None,) * len(totals)))
    counts_scope = context.scope() if node.drops else None  # a skipped shard is shorter than its count
    sources = list(map(Cursor, map(partial(_lap_by_lap, node, start, counts_scope), parts, saved.sources)))
    given, at_hand = np.array(saved.given, np.intp), np.zeros(len(parts), np.intp)
    due = _due(given, totals, phase)
    while len(due) and due[first := int(due.argmin())] < math.inf:
        if not sources[first].has_more():
            due[first] = math.inf
            continue
        at_hand[first] = sources[first].at_hand
        owners = [first] if at_hand[first] == 1 else _at_hand(given, at_hand, totals, phase, due < math.inf)
        blocks: dict[int, Any] = {one: sources[one].take(count) for one, count in Counter(owners).items()}
        places = [np.equal(owners, one).nonzero()[0] for one in blocks] if len(blocks) > 1 else []
        states = _States(saved, owners, {one: block[1] for one, block in blocks.items()})
        for one, (items, _) in blocks.items():
            given[one], at_hand[one] = given[one] + len(items), sources[one].at_hand
            due[one] = (given[one] + phase) / totals[one] if totals[one] else _LAST
        items = woven([items for items, _ in blocks.values()], places, len(owners))
        yield restated((items, states), lambda _, after: check.record(after, identities))
        saved = states(len(owners) - 1)
        del blocks, items  # their bytes may leave the spool


def _at_hand(
    given: Counts, at_hand: Counts, totals: Counts, phase: float, has_more: NDArray[np.bool_]
) -> list[int]:
    """Return the sources of the next samples, up to the first sample that is not at hand."""
    limits = np.where(has_more, _due(given + at_hand, totals, phase), math.inf)
    within_reach = (min(limits.min(), 2.0) * totals - given + 2).astype(np.intp).clip(1)
    counts = np.minimum(at_hand, within_reach)
    owners = merged(given, counts + has_more, totals, phase)
    lasts = owners.argsort(kind="stable")[(counts + has_more).cumsum()[has_more] - 1]
    return owners[: lasts.min()].tolist()  # type: ignore[no-any-return]


class _States:
    """The states within a block. Each is worked out from the one that was asked for before it."""

    def __init__(self, before: MixtureState, owners: list[int], of_sources: dict[int, StateAfter]) -> None:
        self._before, self._owners, self._of_sources = before, owners, of_sources
        self._passed, self._state = 0, before

    def __call__(self, position: int) -> MixtureState:
        if position + 1 < self._passed:
            self._passed, self._state = 0, self._before
        given, states = map(list, self._state)
        for one in (owners := self._owners[self._passed : position + 1]):
            given[one] += 1
        for one in set(owners):
            states[one] = self._of_sources[one](given[one] - self._before.given[one] - 1)
        self._passed, self._state = position + 1, MixtureState(tuple(given), tuple(states))
        return self._state


def _lap_by_lap(
    node: Node, start: Start, counts_scope: int | None, source: MixtureSource, state: State
) -> Blocks:
    """Read one source. Its laps come one after another, or the copies of a sample would be side by side."""
    first, before = node.load_state(state, CycleState(0, None))
    for number, lap in enumerate(source.laps[first:], first):
        shards, width = partial(listed, lap.items), source.width
        blocks = interleaved(shards, start, width, width, before, node.label, counts_scope=counts_scope)
        yield from in_lap(blocks, number)
        before = None


def listed(items: list[Item], state: State) -> Stream:
    return ((items[index], index + 1) for index in range(state or 0, len(items)))
