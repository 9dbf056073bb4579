"""Finishing an epoch on another number of ranks.

What an old rank had left is a stream that any rank can work out again from its mark. The old ranks are laid
on a line, as shards are, and each new rank takes an equal stretch of their streams.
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
    """A `ItemsSeen` for each old rank of whose stream this rank has a share."""


class Resize(ResizeStage, Operator):
    root: Node
    """The last node of the graph, in whose items the positions of the old ranks are counted."""

    def run(self, node: Node, context: Context, state: State) -> Stream:
        if not context.resizes:
            return node.input.run(context, state)
        return compacted(node, self._dealt(node, context, state))

    def length(self, node: Node, context: Context) -> int | None:
        if not context.resizes:
            return node.input.length(context)
        length = 0
        for old, rank_position, part in _shares(node, context):
            if (whole := self.length(node, old)) is None:
                return None
            length += part.length(max(whole - rank_position.steps * self.items_per_step, 0))
        return length

    def _dealt(self, node: Node, context: Context, state: State) -> Stream:
        """One old stream after another, so that one buffer is held at a time. Endless ones take turns."""
        shares = list(_shares(node, context))
        turn, saved = node.load_state(state, ResizeState(0, (None,) * len(shares)))
        states = list(saved)
        streams = [self._rest(node, *share, before) for share, before in zip(shares, states, strict=True)]
        waiting = deque([*range(turn, len(shares)), *range(turn if node.info.endless else 0)])
        while waiting:
            if (pair := next(streams[waiting[0]], None)) is None:
                states[waiting.popleft()] = None
                continue
            states[waiting[0]] = pair[1]
            waiting.rotate(-node.info.endless)
            yield pair[0], ResizeState(waiting[0], tuple(states))

    def _rest(
        self, node: Node, old: Context, rank_position: RankPosition, part: Share, state: State
    ) -> Stream:
        with_notes, state = old.with_notes_of(state)
        seen, before = node.load_state(state, ItemsSeen(0, rank_position.stream))
        if state is None and (behind := rank_position.steps - rank_position.taken):
            for _, after in islice(self.root.run(old, before), behind):
                before, behind = after, behind - 1
            if behind:
                return  # it was padding
        source, check = partial(node.run, old), ReplayCheck(self.name, 0, with_notes)
        yield from deal_by_number(
            source,
            part.has,
            ItemsSeen(seen, before),
            check,
            part.units,
            depends_on_functions=node.depends_on_functions,
        )


def _shares(node: Node, context: Context) -> Iterator[tuple[Context, RankPosition, Share]]:
    rank_positions, rank, new = context.resizes[-1], context.rank, context.world_size
    old = replace(context, world_size=len(rank_positions), resizes=context.resizes[:-1], notes={})
    if not node.info.differs_by_rank:  # every rank reads everything
        yield (
            replace(old, rank=rank % len(rank_positions)),
            rank_positions[rank % len(rank_positions)],
            Share(0, 1, 1),
        )
        return
    for other in range(rank * len(rank_positions) // new, -(-(rank + 1) * len(rank_positions) // new)):
        yield (
            replace(old, rank=other),
            rank_positions[other],
            spread_share(other * new, new, rank, len(rank_positions)),
        )
