"""Resizing any number of times, in a graph for which no ledger can be made.

If each resize divided the streams of the ranks before it, the work would multiply. So the streams of one part
of the epoch become the *base*, and the ranks of every later part divide those same streams anew. A rank reads
its streams side by side, so all who share a stream stand close together in it. Their successors start where
the hindmost of them stood, and pass over the few items that the others had given beyond that place.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from shardpipes._changes.old_ranks import EVERYTHING, OldRank, shares_of
from shardpipes._model.blocks import one_by_one
from shardpipes._model.item import NO_VALUE, State, Stream
from shardpipes._model.shares import Share
from shardpipes._model.state import Count, ItemsSeen
from shardpipes._model.state_notes import take_notes
from shardpipes._runtime.context import Context
from shardpipes._runtime.deal import deal_by_number, those_where
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._runtime.survey import ALL, Progress, Survey

_LONG_TURN = 1024
"""How many items of a stream come in a row, if each turn must load a state into an object of the user's."""


class Cursor(NamedTuple):
    """Where a rank stands in one base stream."""

    stream: Count
    share: Share
    position: State = None
    """An `ItemsSeen`, perhaps with notes. It is `None` once the stream has ended."""
    given_earlier: tuple[tuple[Share, Count], ...] = ()
    """Shares that earlier ranks had given, each up to an item number, which is `ALL` for a whole share."""

    @property
    def seen(self) -> int:
        return ALL if self.position is None else int(take_notes(self.position)[1][0])

    @property
    def horizon(self) -> int:
        """The item number from which no earlier rank had given anything."""
        return max([self.seen, *(end for _, end in self.given_earlier)])

    def is_due(self, number: int) -> bool:
        return self.share.has(number) and not any(
            number < end and share.has(number) for share, end in self.given_earlier
        )


class BaseStreamsState(NamedTuple):
    """It needs no record but that of the base, so the records in between can be dropped."""

    cursors: tuple[Cursor, ...]


class BaseStreams:
    """Gives a rank its shares of the base streams.

    `node` is the resize, `root` is the last node of the graph, and `base` is the place of the base's record.
    """

    def __init__(self, node: Node, root: Node, base: int) -> None:
        self._node, self._root, self._base = node, root, base
        self._turn = _LONG_TURN if node.upstream.has_object else 1
        self._cursors_of_old_ranks: dict[tuple[int, int], dict[int, Cursor]] = {}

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
        context, by_stream = ranks[0].context, defaultdict[int, list[Cursor]](list)
        for own in ranks:
            for cursor in self._cursors_after(own.context, own.state, len(own.labels)):
                by_stream[cursor.stream].append(cursor)
        for stream, cursors in by_stream.items():
            rest, base = _successor(stream, EVERYTHING, cursors), self._base_rank(context, stream).context
            if rest.position is None:
                yield Progress(base, is_complete=True)
                continue
            seen, state = rest.position
            count = self._node.count_after(base, state, min(rest.horizon - seen, ALL), survey)
            labels = [not rest.is_due(number) for number in range(seen, seen + count)]
            yield Progress(base).at(state, labels)

    def _cursors(self, context: Context, state: State) -> list[Cursor]:
        if state is not None:
            return list(self._node.load_state(take_notes(state)[1], BaseStreamsState(())).cursors)
        shares = self._shares(context.rank, context.world_size, len(context.resizes[self._base].stops))
        if len(context.resizes) == self._base + 1:
            return [Cursor(at, share, self._start(self._base_rank(context, at))) for at, share in shares]
        return list(self._inherited(context, shares))

    def _cursors_after(self, context: Context, state: State, count: int) -> list[Cursor]:
        """Return a rank's cursors as they are so many items after a state."""
        for _, after in islice(self.run(context, state), count):
            state = after
        return self._cursors(context, state)

    def _inherited(self, context: Context, shares: list[tuple[int, Share]]) -> Iterator[Cursor]:
        """Give the rank's first cursors, from those of the old ranks that had shares of the same streams."""
        old_size, streams = len(context.resizes[-1].stops), len(context.resizes[self._base].stops)
        if not self._node.info.differs_by_rank:
            yield from self._last_cursors(context, context.rank % old_size).values()
            return
        for stream, share in shares:
            old_ranks = [rank for rank, _ in self._shares(stream, streams, old_size)]
            yield _successor(stream, share, [self._last_cursors(context, rank)[stream] for rank in old_ranks])

    def _last_cursors(self, context: Context, rank: int) -> dict[int, Cursor]:
        """Return the cursors with which a rank stopped at the context's latest resize, by their streams."""
        if (key := (len(context.resizes), rank)) not in self._cursors_of_old_ranks:
            cursors = self._stopped(OldRank.of(context, -1, rank))
            self._cursors_of_old_ranks[key] = {cursor.stream: cursor for cursor in cursors}
        return self._cursors_of_old_ranks[key]

    def _stopped(self, old: OldRank) -> list[Cursor]:
        if (rest := old.start_of_rest(self._root)) is None:
            return [cursor._replace(position=None) for cursor in self._cursors(old.context, old.stop.stream)]
        cursors = self._cursors(old.context, rest.input_state)
        for cursor in cursors if self._node.depends_on_functions else ():
            if cursor.position is not None and cursor.share != EVERYTHING:
                next(self._rest(old.context, cursor), None)  # this verifies that the items keep their numbers
        return cursors

    def _start(self, base: OldRank) -> ItemsSeen | None:
        return base.start_of_rest(self._root)

    def _rest(self, context: Context, cursor: Cursor) -> Stream:
        """Give the items of a base stream that are due from a cursor on, each with the position after it."""
        base = replace(self._base_rank(context, cursor.stream).context, is_one_of_several=True)
        with_notes, position = base.with_notes_of(cursor.position)
        blocks = deal_by_number(
            partial(self._node.blocks, base),
            partial(those_where, cursor.is_due),
            self._node.load_state(position, ItemsSeen(0, None)),
            ReplayCheck(self._node.stage.name, 0, with_notes),
            cursor.share.units + len(cursor.given_earlier),
            depends_on_functions=self._node.depends_on_functions,
        )
        yield from one_by_one(blocks)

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
        length = 0
        for cursor in self._cursors(context, None):
            whole = self._length_of(self._base_rank(context, cursor.stream))
            horizon = min(cursor.horizon, whole)
            length += sum(map(cursor.is_due, range(cursor.seen, horizon)))
            length += cursor.share.length(whole) - cursor.share.length(horizon)
        return length

    def _length_of(self, base: OldRank) -> int:
        given = base.stop.steps * base.items_per_step(self._batch_sizes)
        return max((self._node.length(base.context) or 0) - given, 0)

    def _start(self, base: OldRank) -> ItemsSeen | None:
        return ItemsSeen(0, None)

    def _stopped(self, old: OldRank) -> list[Cursor]:
        steps, taken, state = old.stop
        return self._cursors_after(
            old.context, state, (steps - taken) * old.items_per_step(self._batch_sizes)
        )

    def _rest(self, context: Context, cursor: Cursor) -> Stream:
        numbers = range(cursor.seen, self._length_of(self._base_rank(context, cursor.stream)))
        return ((NO_VALUE, ItemsSeen(number + 1, None)) for number in filter(cursor.is_due, numbers))


def _successor(stream: int, share: Share, cursors: Iterable[Cursor]) -> Cursor:
    """Return the cursor for a share of what these cursors, which are all in one stream, have left."""
    hindmost, *_ = cursors = sorted(cursors, key=lambda cursor: cursor.seen)
    if hindmost.position is None:
        return Cursor(stream, share)
    ends: dict[Share, int] = {}
    for cursor in cursors:
        for given, end in (*cursor.given_earlier, (cursor.share, cursor.seen)):
            if end > ends.get(given, hindmost.seen):
                ends[given] = end
    return Cursor(stream, share, ItemsSeen(*take_notes(hindmost.position)[1]), tuple(ends.items()))
