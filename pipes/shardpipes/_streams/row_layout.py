"""Laying documents out in the rows of `pack`, by their lengths alone.

The blocks that come in hold the `Piece` of each document, and those that go out hold a list for each row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice, repeat, tee
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardpipes._model.blocks import Block, Blocks, Cursor, StateAfter, in_blocks, one_by_one
from shardpipes._model.digests import item_identity
from shardpipes._model.item import State
from shardpipes._model.keyed_random import MASK, digest, mix, permuted
from shardpipes._model.ledger import Flags, to_flags
from shardpipes._model.state import Count, PartlyGiven
from shardpipes._model.state_notes import note_name, take_notes, with_notes
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._streams.best_fit import best_fit
from shardpipes._streams.documents import Piece
from shardpipes._streams.regroup import Group, Inputs
from shardpipes._streams.windows import Window, windows

_MIXED, _STEPS = "mixed", "layouts"
_LONG_ROWS, _DILUTION, _MOST_TOKENS_TO_MIX = 4, 16, 1 << 24
"""A document of more than four rows is shuffled among 16 times its tokens."""
_Stretches: TypeAlias = Callable[[int, int], list[tuple[int, int]]] | None
"""From a document's uid and length, this gives the start and the end of each stretch that is to be packed.

`None` stands for the whole of every document.
"""
_Row: TypeAlias = tuple[Group, int, Callable[[], State]]
"""A row's pieces, the length of the document in which it ends, and a function for the state after it."""


class _Step(NamedTuple):
    """Options under which a window has been packed, with the rows that have been given since they changed."""

    size: Count
    window: int | None
    given: Count = 0


def singly(inputs: Inputs[Piece]) -> Blocks:
    """Give documents in blocks of one, so that a layout takes no more of them than it needs."""
    return in_blocks((piece, after) for _, piece, after in inputs)  # type: ignore[misc]


@dataclass(frozen=True)
class RowLayout:
    """Rows of `size` tokens. `window` is `None` for the method `"concat"`."""

    size: int
    window: int | None
    mixes: bool

    def rows(self, node: Node, context: Context, start: PartlyGiven, documents: Blocks) -> Blocks:
        """Give the rows that follow `start`."""
        if steps := _steps(node, context):
            return self._rows_after_a_change(node, context, start, Cursor(documents), steps)
        return self._rows(node, context, start, documents)

    def held(self, node: Node, context: Context, start: PartlyGiven, inputs: Inputs[Piece]) -> Inputs[Piece]:
        """Take from `inputs` exactly the documents that had been taken at this state."""
        layout = self._as_at(steps[0]) if (steps := _steps(node, context)) else self
        (ahead, again), counter = tee(inputs), count()
        counted = singly(one for one, _ in zip(ahead, counter, strict=False))
        if note_name(_MIXED, node.salt) in context.notes:
            next(layout._mixed_rows(node, context, counted, start))
        elif start.given and self.window is None:
            next(counted, None)
        elif start.given:
            layout._next_window(context, Cursor(counted))
        return islice(again, next(counter))

    def followed_by(self, later: RowLayout, node: Node, state: State) -> State:
        """Return one of this layout's states as one from which another layout goes on."""
        (notes, position), name = take_notes(state), note_name(_STEPS, node.salt)
        steps = [*notes.get(name, [_Step(self.size, self.window)]), _Step(later.size, later.window)]
        return position and with_notes(position, notes | {name: steps})

    def _rows(self, node: Node, context: Context, start: PartlyGiven, documents: Blocks) -> Blocks:
        if self.window is None:
            return self._mixed_rows(node, context, documents, start)
        stretches = _stretches(node, context)
        return windows(  # type: ignore[return-value]
            partial(self._next_window, context, Cursor(documents)),
            lambda window, _: self._best_fit(node.salt, stretches, window),
            start,
            ReplayCheck.of(node, context),
        )

    def _rows_after_a_change(
        self, node: Node, context: Context, start: PartlyGiven, source: Cursor, steps: list[_Step]
    ) -> Blocks:
        """Form the rows that were under way as they were, and give what is left of them in this layout."""
        names = {note_name(kind, node.salt) for kind in ("check", _MIXED)} & context.notes.keys()
        before = after = with_notes(start, {name: context.notes[name] for name in sorted(names)})
        taken, rows = list[Block](), list[Any]()
        noted = (taken.append(one) or one for one in iter(partial(source.take, 1), None))  # type: ignore[func-returns-value]
        earlier = one_by_one(self._as_at(steps[0])._rows(node, context, start, noted))
        while self._is_within_a_window(node, after):
            row, after = next(earlier)
            rows.append(row)
        for step in steps[1:] if rows else ():
            rows = self._as_at(step)._packed_again(node, context, taken, rows)[step.given :]
        for given, row in enumerate(rows, steps[-1].given + 1):
            note = {note_name(_STEPS, node.salt): [*steps[:-1], steps[-1]._replace(given=given)]}
            yield [row], (after if row is rows[-1] else with_notes(before, note),).__getitem__
        context, start = replace(context, notes={}).with_notes_of(after)
        cut_document = taken[-1:] if start.given else []
        del taken[:], rows[:]
        yield from self._rows(node, context, start, chain(cut_document, source.rest()))

    def _as_at(self, step: _Step) -> RowLayout:
        return replace(self, size=step.size, window=step.window)

    def _is_within_a_window(self, node: Node, state: State) -> bool:
        notes, position = take_notes(state)
        return bool(position.given) if self.window else note_name(_MIXED, node.salt) in notes

    def _packed_again(self, node: Node, context: Context, taken: list[Any], rows: list[Group]) -> list[Group]:
        """Pack the tokens that some rows have of the documents in these blocks."""
        documents = [document for [document], _ in taken]
        given = {uid: np.ones(length, bool) for uid, _, _, length, _ in documents}
        for uid, _, start, length, _ in chain.from_iterable(rows):
            given[uid][start : start + length] = False

        def stretches(uid: int, _: int) -> list[tuple[int, int]]:
            return _stretches_between(given[uid])

        if self.window is not None:
            return self._best_fit(node.salt, stretches, documents)
        unchecked = ReplayCheck(node.label, node.salt, replace(context, notes={}))
        packed = self._concatenate(iter(taken), stretches, PartlyGiven(None, 0), unchecked)
        return permuted([row for row, _, _ in chain.from_iterable(packed)], node.salt)

    def _next_window(self, context: Context, source: Cursor) -> Window:
        """Take documents until they fill a window of rows."""
        room, long = (self.window or 0) * self.size, self._longest_unmixed(context)
        used, window, block = 0, list[Any](), None
        while used < room and source.has_more():
            wanted = 0
            for _, _, _, length, _ in source.peek():  # type: ignore[misc]
                room = room if length <= long else max(room, _tokens_to_mix(length))
                used, wanted = used + (length or 1), wanted + 1
                if used >= room:
                    break
            window += (block := source.take(wanted))[0]  # type: ignore[index]
        return window, [piece[3] for piece in window], block and block[1](len(block[0]) - 1)

    def _longest_unmixed(self, context: Context) -> float:
        return _LONG_ROWS * self.size if self.mixes and not context.is_from_an_earlier_format else np.inf

    def _mixed_rows(self, node: Node, context: Context, documents: Blocks, start: PartlyGiven) -> Blocks:
        """Give the concatenated rows in shuffled windows, which have one row unless a document is long.

        Within a window, the state is that ahead of it, with a note of how many of its rows have been given.
        """
        check, notes = ReplayCheck.of(node, context), ReplayCheck(node.label, node.salt, context, _MIXED)
        given, long = (notes.saved or [0])[0], self._longest_unmixed(context)
        first = start if check.saved is None else check.record(start, check.saved)
        before: Callable[[], State] = repeat(first).__next__
        window, wanted = list[_Row](), 0

        def closed() -> list[_Row]:
            if len(window) == 1 and not given:
                return window
            found = digest([(uid, length) for pieces, _, _ in window for uid, _, _, length, _ in pieces])
            if given:
                notes.verify((None, found))
            ahead = before()
            states: list[Any] = [partial(notes.record, ahead, (at, found)) for at in range(1, len(window))]
            mixed = permuted([pieces for pieces, _, _ in window], mix(node.salt + found))
            return list(zip(mixed, repeat(0), [*states, window[-1][2]], strict=False))[given:]

        for rows in self._concatenate(documents, _stretches(node, context), start, check):
            ready = list[_Row]()
            for row in rows:
                window.append(row)
                wanted = wanted if row[1] <= long else max(wanted, _tokens_to_mix(row[1]))
                if len(window) * self.size >= wanted:
                    ready += closed()
                    window, wanted, given, before = [], 0, 0, row[2]
            if ready:
                yield _block_of(ready)
        if given and not window:
            raise notes.failure()
        if window:
            yield _block_of(closed())

    def _concatenate(
        self, documents: Blocks, stretches: _Stretches, saved: PartlyGiven, check: ReplayCheck
    ) -> Iterator[list[_Row]]:
        """Lay the documents end to end, and give the rows that each block of them completes."""
        before, start = saved
        pieces, room = list[Any](), self.size
        for block, state_after in documents:
            rows, ahead_of = list[_Row](), partial(_state_ahead_of, before, state_after)
            for at, document in enumerate(block):
                uid, origin, _, length, place = document  # type: ignore[misc]
                if start:
                    check.verify((item_identity(document), length))
                elif 0 < length < room and stretches is None:
                    pieces.append(document)
                    room -= length
                    continue
                for first, end in ((0, length),) if stretches is None else stretches(uid, length):
                    start = max(start, first)
                    while start < end:
                        pieces.append((uid, origin, start, size := min(room, end - start), place))
                        start, room = start + size, room - size
                        if not room:
                            after = partial(_state_in, check, ahead_of, at, document[:4], start)
                            rows.append((pieces, length, after))
                            pieces, room = [], self.size
                start = 0
            before = state_after(len(block) - 1)
            yield rows
        if start:
            raise check.failure()  # the input no longer has the document that was cut
        if pieces:
            yield [(pieces, 0, partial(PartlyGiven, before, 0))]

    def _best_fit(self, salt: int, stretches: _Stretches, documents: list[Piece]) -> list[Group]:
        size, pieces = self.size, list[Piece]()
        for document in documents:
            uid, origin, _, length, place = document
            if 0 < length <= size and stretches is None:
                pieces.append(document)
                continue
            for first, end in ((0, length),) if stretches is None else stretches(uid, length):
                pieces += [(uid, origin, at, min(size, end - at), place) for at in range(first, end, size)]
        return best_fit(pieces, [piece[3] for piece in pieces], size, mix(salt + documents[0][0]))


def _tokens_to_mix(length: int) -> int:
    """Return among how many tokens the rows of a long document are to be shuffled."""
    return min(_DILUTION * length, _MOST_TOKENS_TO_MIX)


def _block_of(rows: list[_Row]) -> Block:
    pieces, _, states = zip(*rows, strict=True)
    return list(pieces), lambda at: states[at]()


def _state_ahead_of(before: State, state_after: StateAfter, at: int) -> State:
    return state_after(at - 1) if at else before


def _state_in(check: ReplayCheck, ahead_of: StateAfter, at: int, document: Any, given: int) -> State:
    """Return the state when so many tokens of the document at a position of its block have been given."""
    if given == document[3]:
        return PartlyGiven(ahead_of(at + 1), 0)
    return check.record(PartlyGiven(ahead_of(at), given), (item_identity(document), document[3]))


def _steps(node: Node, context: Context) -> list[_Step]:
    return [
        node.load_state(one, _Step(0, None)) for one in context.notes.get(note_name(_STEPS, node.salt), ())
    ]


def _stretches(node: Node, context: Context) -> _Stretches:
    """A document is one stretch, unless some of its tokens were given before the run was changed."""
    pieces, scope = context.pieces(), context.scope(node.salt)

    def stretches(uid: int, length: int) -> list[tuple[int, int]]:
        bits = pieces.get(uid + scope & MASK)
        return [(0, length)] if bits is None else _stretches_between(to_flags(bits, length))

    return stretches if pieces else None


def _stretches_between(is_given: Flags) -> list[tuple[int, int]]:
    edges = np.diff(is_given, prepend=True, append=True).nonzero()[0].tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
