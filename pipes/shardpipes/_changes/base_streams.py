"""Dividing the lanes of an epoch into another number, any number of times and in any graph.

If each resize divided the streams of the ranks before it, the work would multiply. So the lanes with which
the epoch began are the *base*, and the ranks of every later part divide those same streams anew. A rank reads
its streams side by side, so all who share a stream stand close together in it.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from shardpipes._changes.lane_cursors import LaneCursor, by_lane, progress_in_lane, successor
from shardpipes._changes.old_ranks import OldRank, shares_of
from shardpipes._model.blocks import one_by_one
from shardpipes._model.item import NO_VALUE, State, Stream
from shardpipes._model.shares import Share
from shardpipes._model.state import ItemsSeen
from shardpipes._model.state_notes import take_notes
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._runtime.survey import Progress, Survey

_LONG_TURN = 1024
"""How many items of a stream come in a row, if each turn must load a state into an object of the user's."""


class BaseStreamsState(NamedTuple):
    """It needs no record but that of the base, so the records in between can be dropped."""

    cursors: tuple[LaneCursor, ...]


class BaseStreams:
    """Gives a rank its shares of the base streams.

    `node` is the resize, `root` is the last node of the graph, and `base` is the place of the base's record.
    """

    def __init__(self, node: Node, root: Node, base: int) -> None:
        self._node, self._root, self._base = node, root, base
        self._turn = _LONG_TURN if node.upstream.has_object else 1
        self._cursors_of_old_ranks: dict[tuple[int, int], dict[int, LaneCursor]] = {}

    def run(self, context: Context, state: State) -> Stream:
        """Always take the next item from the stream in which the rank has got least far."""
        cursors = self._cursors(context, state)
        streams = [self._rest(context, cursor) for cursor in cursors]
        unfinished = [at for at, cursor in enumerate(cursors) if cursor.position is not None]
        queue = sorted((cursors[at].seen // self._turn, at) for at in unfinished)
        while queue:
            at = heapq.heappop(queue)[1]
            item, position = next(streams[at], (NO_VALUE, None))
            cursors[at] = cursors[at]._replace(position=position)
            if position is not None:
                heapq.heappush(queue, (cursors[at].seen // self._turn, at))
                yield item, BaseStreamsState(tuple(cursors))

    def progress(self, ranks: list[Progress], survey: Survey) -> Iterator[Progress]:
        """Give what the ranks together have given of each base stream."""
        cursors = [
            one for own in ranks for one in self._cursors_after(own.context, own.state, len(own.labels))
        ]
        for stream, own in by_lane(cursors).items():
            yield progress_in_lane(self._node, self._base_rank(ranks[0].context, stream).context, own, survey)

    def _cursors(self, context: Context, state: State) -> list[LaneCursor]:
        if state is not None:
            return list(self._node.load_state(take_notes(state)[1], BaseStreamsState(())).cursors)
        shares = self._shares(context.rank, context.world_size, len(context.resizes[self._base].stops))
        if len(context.resizes) == self._base + 1:
            return [LaneCursor(at, share, self._start(self._base_rank(context, at))) for at, share in shares]
        return list(self._inherited(context, shares))

    def _cursors_after(self, context: Context, state: State, count: int) -> list[LaneCursor]:
        """Return a rank's cursors as they are so many items after a state."""
        for _, after in islice(self.run(context, state), count):
            state = after
        return self._cursors(context, state)

    def _inherited(self, context: Context, shares: list[tuple[int, Share]]) -> Iterator[LaneCursor]:
        """Give the rank's first cursors, from those of the old ranks that had shares of the same streams."""
        old_size, streams = len(context.resizes[-1].stops), len(context.resizes[self._base].stops)
        if not self._node.info.differs_by_rank:
            yield from self._last_cursors(context, context.rank % old_size).values()
            return
        for stream, share in shares:
            old_ranks = [rank for rank, _ in self._shares(stream, streams, old_size)]
            yield successor(stream, share, [self._last_cursors(context, rank)[stream] for rank in old_ranks])

    def _last_cursors(self, context: Context, rank: int) -> dict[int, LaneCursor]:
        """Return the cursors with which a rank stopped at the context's latest resize, by their streams."""
        if (key := (len(context.resizes), rank)) not in self._cursors_of_old_ranks:
            cursors = self._stopped(OldRank.of(context, -1, rank))
            self._cursors_of_old_ranks[key] = {cursor.lane: cursor for cursor in cursors}
        return self._cursors_of_old_ranks[key]

    def _stopped(self, old: OldRank) -> list[LaneCursor]:
        if (rest := old.start_of_rest(self._root)) is None:
            return [cursor._replace(position=None) for cursor in self._cursors(old.context, old.stop.stream)]
        cursors = self._cursors(old.context, rest.input_state)
        for cursor in cursors:
            cursor.verify(self._node, self._base_rank(old.context, cursor.lane).context)
        return cursors

    def _start(self, base: OldRank) -> ItemsSeen | None:
        return base.start_of_rest(self._root)

    def _rest(self, context: Context, cursor: LaneCursor) -> Stream:
        """Give the items of a base stream that are due from a cursor on, each with the position after it."""
        yield from one_by_one(cursor.blocks(self._node, self._base_rank(context, cursor.lane).context))

    def _base_rank(self, context: Context, stream: int) -> OldRank:
        return OldRank.of(context, self._base, stream)

    def _shares(self, rank: int, world_size: int, streams: int) -> list[tuple[int, Share]]:
        return list(shares_of(rank, world_size, streams, is_split=self._node.info.differs_by_rank))


class CountedBaseStreams(BaseStreams):
    """Works out a rank's length without reading, by dealing the numbers of the items alone."""

    def __init__(self, node: Node, root: Node, base: int, batch_sizes: Sequence[int]) -> None:
        super().__init__(node, root, base)
        self._batch_sizes = batch_sizes

    def length(self, context: Context) -> int | None:
        if self._node.length(self._base_rank(context, 0).context) is None:
            return None
        cursors = self._cursors(context, None)
        return sum(
            cursor.items_left(self._length_of(self._base_rank(context, cursor.lane))) for cursor in cursors
        )

    def _length_of(self, base: OldRank) -> int:
        given = base.stop.steps * base.items_per_step(self._batch_sizes)
        return max((self._node.length(base.context) or 0) - given, 0)

    def _start(self, base: OldRank) -> ItemsSeen | None:
        return ItemsSeen(0, None)

    def _stopped(self, old: OldRank) -> list[LaneCursor]:
        steps, taken, state = old.stop
        return self._cursors_after(
            old.context, state, (steps - taken) * old.items_per_step(self._batch_sizes)
        )

    def _rest(self, context: Context, cursor: LaneCursor) -> Stream:
        numbers = range(cursor.seen, self._length_of(self._base_rank(context, cursor.lane)))
        return ((NO_VALUE, ItemsSeen(number + 1, None)) for number in filter(cursor.is_due, numbers))
