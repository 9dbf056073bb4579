"""Finishing an epoch on another number of ranks.

What an old rank had left is a stream that any rank can work out again from the position at which it stopped.
The old ranks are laid end to end, as shards are, and each new rank takes an equal stretch of their streams.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from shardpipes._model.item import State, Stream
from shardpipes._model.shares import Share, spread_share
from shardpipes._model.state import Count, ItemsSeen, RankPosition
from shardpipes._plan.split import ResizeStage
from shardpipes._stages.runtime.compaction import compacted
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.deal import deal_by_number
from shardpipes._stages.runtime.node import Node, Operator
from shardpipes._stages.runtime.replay_check import ReplayCheck


class ResizeState(NamedTuple):
    turn: Count
    """Which of the old ranks' streams gives the next item."""
    streams: tuple[State, ...]
    """An `ItemsSeen` for each old rank of whose stream this rank has a share."""


class Resize(ResizeStage, Operator):
    root: Node
    """The last node of the graph, in whose items the positions of the old ranks are counted."""

    def run(self, node: Node, context: Context, state: State) -> Stream:
        if not context.resizes:
            return node.input.run(context, state)
        return compacted(node, self._deal(node, context, state))

    def length(self, node: Node, context: Context) -> int | None:
        if not context.resizes:
            return node.input.length(context)
        length = 0
        for old, stop, share in _shares(node, context):
            if (whole := self.length(node, old)) is None:
                return None
            length += share.length(max(whole - stop.steps * self.items_per_step, 0))
        return length

    def _deal(self, node: Node, context: Context, state: State) -> Stream:
        """Read the old streams one after another, to hold one buffer at a time. Endless ones take turns."""
        shares = list(_shares(node, context))
        turn, saved = node.load_state(state, ResizeState(0, (None,) * len(shares)))
        states = list(saved)
        streams = [self._rest_of_old_rank(node, *share, states[at]) for at, share in enumerate(shares)]
        waiting = deque([*range(turn, len(shares)), *range(turn if node.info.endless else 0)])
        while waiting:
            if (pair := next(streams[waiting[0]], None)) is None:
                states[waiting.popleft()] = None
                continue
            states[waiting[0]] = pair[1]
            waiting.rotate(-node.info.endless)
            yield pair[0], ResizeState(waiting[0], tuple(states))

    def _rest_of_old_rank(
        self, node: Node, old: Context, stop: RankPosition, share: Share, state: State
    ) -> Stream:
        """This rank's share of the items that one old rank had not given when it stopped."""
        with_notes, state = old.with_notes_of(state)
        seen, before = node.load_state(state, ItemsSeen(0, stop.stream))
        if state is None and (behind := stop.steps - stop.taken):
            for _, after in islice(self.root.run(replace(old, unwanted=behind), before), behind):
                before, behind = after, behind - 1
            if behind:
                return  # the old rank had already run out, and was padding
        check = ReplayCheck(self.name, 0, with_notes)
        yield from deal_by_number(
            partial(node.run, old),
            share.has,
            ItemsSeen(seen, before),
            check,
            share.units,
            depends_on_functions=node.depends_on_functions,
        )


def _shares(node: Node, context: Context) -> Iterator[tuple[Context, RankPosition, Share]]:
    """For each old rank that this one inherits from: its context, where it stopped, and this one's share."""
    stops, rank, new_size = context.resizes[-1], context.rank, context.world_size
    old = replace(context, world_size=len(stops), resizes=context.resizes[:-1], notes={})
    if not node.info.differs_by_rank:  # every rank reads everything
        yield (replace(old, rank=rank % len(stops)), stops[rank % len(stops)], Share(0, 1, 1))
        return
    for other in range(rank * len(stops) // new_size, -(-(rank + 1) * len(stops) // new_size)):
        yield (
            replace(old, rank=other),
            stops[other],
            spread_share(other * new_size, new_size, rank, len(stops)),
        )
