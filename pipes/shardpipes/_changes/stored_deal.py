"""Finishing an epoch that has been resized under state format 1 or 2. No new resize is made in this way.

The old ranks are laid end to end, as shards are, and each new rank takes an equal stretch of their streams.
It reads those one after another, and each later resize divides the streams of the one before it.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from shardpipes._changes.old_ranks import OldRank, shares_of
from shardpipes._model.blocks import one_by_one
from shardpipes._model.item import State, Stream
from shardpipes._model.shares import Share
from shardpipes._model.state import Count, ItemsSeen
from shardpipes._model.state_notes import take_notes
from shardpipes._runtime.context import Context
from shardpipes._runtime.deal import Hand, deal_by_number, gathered, own_count_after, those_where
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._runtime.survey import Progress, Survey, dealt_in_turn


class ResizeState(NamedTuple):
    turn: Count
    """Which of the old ranks' streams gives the next item."""
    streams: tuple[State, ...]
    """An `ItemsSeen` for each old rank of whose stream this rank has a share."""


class StoredDeal(NamedTuple):
    """`root` is the last node of the graph, and `batch_sizes` are those of the stages after the resize."""

    root: Node
    batch_sizes: tuple[int, ...]

    def length(self, node: Node, context: Context) -> int | None:
        length = 0
        for old, share in _shares(node, context):
            if (whole := node.length(old.context)) is None:
                return None
            length += share.length(max(whole - old.stop.steps * old.items_per_step(self.batch_sizes), 0))
        return length

    def run(self, node: Node, context: Context, state: State) -> Stream:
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

    def _rest_of_old_rank(self, node: Node, old: OldRank, share: Share, state: State) -> Stream:
        """This rank's share of the items that one old rank had not given when it stopped."""
        with_notes, state = old.context.with_notes_of(state)
        if (start := self._start(node, old, state)) is not None:
            blocks = deal_by_number(
                partial(node.blocks, old.context),
                partial(those_where, share.has),
                start,
                ReplayCheck(node.stage.name, 0, with_notes),
                share.units,
                depends_on_functions=node.depends_on_functions,
            )
            yield from one_by_one(blocks)

    def _start(self, node: Node, old: OldRank, state: State) -> ItemsSeen | None:
        """Where this rank stands in an old rank's stream, or `None` if that rank had run out."""
        return old.start_of_rest(self.root) if state is None else node.load_state(state, ItemsSeen(0, None))

    def progress(self, node: Node, ranks: list[Progress], survey: Survey) -> list[Progress]:
        """Return what the ranks together have given of each old rank's stream."""
        by_old_rank: defaultdict[Context, list[Hand]] = defaultdict(list)
        for own in ranks:
            for hand in self._hands(node, own, survey):
                by_old_rank[hand.progress.context].append(hand)
        return [gathered(node, old, hands, survey) for old, hands in by_old_rank.items()]

    def _hands(self, node: Node, own: Progress, survey: Survey) -> Iterator[Hand]:
        """Give what one rank has given of each old stream that it has a share of."""
        shares = list(_shares(node, own.context))
        turn, states = node.load_state(own.state, ResizeState(0, (None,) * len(shares)))
        labels = own.labels
        in_turns = dealt_in_turn(labels, [len(labels)] * len(shares))
        for at, (old, share) in enumerate(shares):
            has_ended = own.is_complete or (at < turn and not node.info.endless)
            start = None if has_ended else self._start(node, old, take_notes(states[at])[1])
            if start is None:
                yield Hand(share, 0, Progress(old.context, is_complete=True))
                continue
            hand = Hand(share, start.seen, Progress(old.context, start.input_state))
            if node.info.endless:
                its_labels = in_turns[:, (at - turn) % len(shares)]
            else:
                its_labels, labels = np.split(labels, [own_count_after(node, hand, len(labels), survey)])
            yield hand._replace(progress=hand.progress.at(start.input_state, its_labels))


def _shares(node: Node, context: Context) -> Iterator[tuple[OldRank, Share]]:
    """Give each old rank that this rank inherits from, with its share of what that rank had left."""
    old_size, is_split = len(context.resizes[-1].stops), node.info.differs_by_rank
    for rank, share in shares_of(context.rank, context.world_size, old_size, is_split=is_split):
        yield OldRank.of(context, -1, rank), share
