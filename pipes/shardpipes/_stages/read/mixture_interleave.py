"""Reading the sources of a mixture side by side, each at the pace that makes it last the epoch."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from shardpipes._model.digests import extend_digest
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.shard_slice import shard_identity, slice_to_read
from shardpipes._model.state import Count, load_state
from shardpipes._stages.order.repeat import CycleState
from shardpipes._stages.read.interleave import Start, interleave
from shardpipes._stages.runtime.replay_check import ReplayCheck


class MixtureState(NamedTuple):
    given: tuple[Count, ...]
    """How many samples each source has given."""
    sources: tuple[State, ...]
    """A `CycleState` for each source, with the lap that it is in."""

    def fits(self, inputs: int) -> bool:
        return len(self.given) == len(self.sources)


def interleave_mixture(
    shards: Stream, start: Start, width: int, phase: float, state: State, check: ReplayCheck
) -> Stream:
    """`phase`, between 0 and 1, differs by rank, so that a rare source does not reach all ranks at once."""
    laps: defaultdict[str, defaultdict[int, list[Item]]] = defaultdict(lambda: defaultdict(list))
    lengths: defaultdict[str, int] = defaultdict(int)
    identities = 0
    for item, _ in shards:
        identities = extend_digest(identities, shard_identity(item))
        shard_slice = slice_to_read(item, check.label)
        laps[shard_slice.source or ""][shard_slice.lap].append(item)
        lengths[shard_slice.source or ""] += shard_slice.length or 0
    check.verify(identities)
    totals, everything = list(lengths.values()), max(sum(lengths.values()), 1)
    saved = load_state(state, MixtureState((0,) * len(totals), (None,) * len(totals)), check.label)
    given, states = list(saved.given), list(saved.sources)
    sources = [
        _lap_by_lap(
            [own[lap] for lap in sorted(own)],
            start,
            max(1, -(-width * total // everything)),
            before,
            check.label,
        )
        for own, total, before in zip(laps.values(), totals, states, strict=True)
    ]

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


def _lap_by_lap(laps: list[list[Item]], start: Start, width: int, state: State, stage: str) -> Stream:
    """Two laps at once would put the copies of a sample side by side."""
    first, before = load_state(state, CycleState(0, None), stage)
    for lap in range(first, len(laps)):
        for item, after in interleave(partial(_listed, laps[lap]), start, width, width, before, stage):
            yield item, CycleState(lap, after)
        before = None


def _listed(items: list[Item], state: State) -> Stream:
    return ((items[index], index + 1) for index in range(state or 0, len(items)))
