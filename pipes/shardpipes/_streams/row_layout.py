"""Laying documents out in the rows of `pack`, a window at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice, tee
from typing import NamedTuple, TypeAlias

import numpy as np

from shardpipes._model.digests import item_identity
from shardpipes._model.item import Item, Origin, State
from shardpipes._model.keyed_random import MASK, digest, mix, permuted
from shardpipes._model.ledger import Flags, to_flags
from shardpipes._model.state import Count, PartlyGiven
from shardpipes._model.state_notes import note_name, take_notes, with_notes
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._streams.best_fit import best_fit
from shardpipes._streams.documents import Tokens
from shardpipes._streams.regroup import Group, Groups, Inputs
from shardpipes._streams.windows import windows

_MIXED, _STEPS = "mixed", "layouts"
_LONG_ROWS, _DILUTION, _MOST_TOKENS_TO_MIX = 4, 16, 1 << 24
"""A document of more than four rows is shuffled among 16 times its tokens."""
Chunk: TypeAlias = tuple[int, Origin, int, Tokens]
"""A part of a document that goes into a row: the document's uid and origin, its start, and its tokens."""
_Stretches: TypeAlias = Callable[[int, int], list[tuple[int, int]]]
"""From a document's uid and length, this gives the start and the end of each stretch that is to be packed."""


class _Step(NamedTuple):
    """Options under which a window has been packed, with the rows that have been given since they changed."""

    size: Count
    window: int | None
    given: Count = 0


@dataclass(frozen=True)
class RowLayout:
    """Rows of `size` tokens. `window` is `None` for the method `"concat"`."""

    size: int
    window: int | None
    mixes: bool

    def rows(self, node: Node, context: Context, start: PartlyGiven, documents: Inputs[Tokens]) -> Groups:
        """Give the chunks of each row that follows `start`."""
        if steps := _steps(node, context):
            return self._rows_after_a_change(node, context, start, documents, steps)
        return self._rows(node, context, start, documents)

    def held(
        self, node: Node, context: Context, start: PartlyGiven, inputs: Inputs[Tokens]
    ) -> Inputs[Tokens]:
        """Take from `inputs` exactly the documents that had been taken at this state."""
        layout = self._as_at(steps[0]) if (steps := _steps(node, context)) else self
        if note_name(_MIXED, node.salt) in context.notes:
            (ahead, again), counter = tee(inputs), count()
            counted = (one for one, _ in zip(ahead, counter, strict=False))
            next(layout._mixed_rows(node, context, counted, start))
            return islice(again, next(counter))
        if not start.given:
            return iter(())
        return islice(inputs, 1) if self.window is None else layout._next_window(context, inputs)

    def followed_by(self, later: RowLayout, node: Node, state: State) -> State:
        """Return one of this layout's states as one from which another layout goes on."""
        (notes, position), name = take_notes(state), note_name(_STEPS, node.salt)
        steps = [*notes.get(name, [_Step(self.size, self.window)]), _Step(later.size, later.window)]
        return position and with_notes(position, notes | {name: steps})

    def _rows(self, node: Node, context: Context, start: PartlyGiven, documents: Inputs[Tokens]) -> Groups:
        if self.window is None:
            return chain.from_iterable(self._mixed_rows(node, context, documents, start))
        work = partial(self._best_fit, node.salt, _stretches(node, context))
        check = ReplayCheck.of(node, context)
        return windows(partial(self._next_window, context, documents), work, start, check, len)

    def _rows_after_a_change(
        self, node: Node, context: Context, start: PartlyGiven, inputs: Inputs[Tokens], steps: list[_Step]
    ) -> Groups:
        """Form the rows that were under way as they were, and give what is left of them in this layout."""
        names = {note_name(kind, node.salt) for kind in ("check", _MIXED)} & context.notes.keys()
        before = after = with_notes(start, {name: context.notes[name] for name in sorted(names)})
        documents, rows = list[tuple[Item, Tokens, State]](), list[Group]()
        noted = (documents.append(one) or one for one in inputs)  # type: ignore[func-returns-value]
        earlier = self._as_at(steps[0])._rows(node, context, start, noted)
        while self._is_within_a_window(node, after):
            row, after = next(earlier)
            rows.append(row)
        for step in steps[1:] if rows else ():
            rows = self._as_at(step)._packed_again(node, context, documents, rows)[step.given :]
        for given, row in enumerate(rows, steps[-1].given + 1):
            note = {note_name(_STEPS, node.salt): [*steps[:-1], steps[-1]._replace(given=given)]}
            yield row, after if row is rows[-1] else with_notes(before, note)
        context, start = replace(context, notes={}).with_notes_of(after)
        cut_document = documents[-1:] if start.given else []
        del documents[:], rows[:]
        yield from self._rows(node, context, start, chain(cut_document, inputs))

    def _as_at(self, step: _Step) -> RowLayout:
        return replace(self, size=step.size, window=step.window)

    def _is_within_a_window(self, node: Node, state: State) -> bool:
        notes, position = take_notes(state)
        return bool(position.given) if self.window else note_name(_MIXED, node.salt) in notes

    def _packed_again(
        self, node: Node, context: Context, documents: list[tuple[Item, Tokens, State]], rows: list[Group]
    ) -> list[Group]:
        """Pack the tokens that some rows have of these documents."""
        given = {item[0]: np.ones(len(tokens), bool) for item, tokens, _ in documents}
        for uid, _, start, tokens in chain.from_iterable(rows):
            given[uid][start : start + len(tokens)] = False

        def stretches(uid: int, _: int) -> list[tuple[int, int]]:
            return _stretches_between(given[uid])

        if self.window is not None:
            return self._best_fit(node.salt, stretches, [one[:2] for one in documents])
        unchecked = ReplayCheck(node.label, node.salt, replace(context, notes={}))
        packed = self._concatenate(iter(documents), stretches, PartlyGiven(None, 0), unchecked)
        return permuted([row for row, _ in packed], node.salt)

    def _next_window(self, context: Context, documents: Inputs[Tokens]) -> Inputs[Tokens]:
        """Take documents until they fill a window of rows."""
        room, used = (self.window or 0) * self.size, 0
        for document in documents:
            yield document
            room = max(room, self._tokens_to_mix(context, len(document[1])))
            if (used := used + (len(document[1]) or 1)) >= room:
                return

    def _tokens_to_mix(self, context: Context, length: int) -> int:
        """Return among how many tokens the rows of a document of this length are to be shuffled."""
        is_long = self.mixes and length > _LONG_ROWS * self.size and not context.is_from_an_earlier_format
        return min(_DILUTION * length, _MOST_TOKENS_TO_MIX) if is_long else 0

    def _mixed_rows(
        self, node: Node, context: Context, documents: Inputs[Tokens], start: PartlyGiven
    ) -> Iterator[Groups]:
        """Give the concatenated rows in shuffled windows, which have one row unless a document is long.

        Within a window, the state is that ahead of it, with a note of how many of its rows have been given.
        """
        check, notes = ReplayCheck.of(node, context), ReplayCheck(node.label, node.salt, context, _MIXED)
        given, lengths = (notes.saved or [0])[0], deque([0], maxlen=1)
        noted = (lengths.append(len(one[1])) or one for one in documents)  # type: ignore[func-returns-value]
        rows = self._concatenate(noted, _stretches(node, context), start, check)
        before: State = start if check.saved is None else check.record(start, check.saved)
        while True:
            window, wanted = [], 0
            for chunks, after in rows:  # noqa: B007
                window.append(chunks)
                wanted = max(wanted, self._tokens_to_mix(context, lengths[0]))
                if len(window) * self.size >= wanted:
                    break
            if len(window) > 1 or given:
                found = digest([(uid, len(part)) for chunks in window for uid, _, _, part in chunks])
                if given:
                    notes.verify((None, found))
                states = [notes.record(before, (number, found)) for number in range(1, len(window))]
                mixed = permuted(window, mix(node.salt + found))
                yield islice(zip(mixed, [*states, after], strict=True), given, None)
            elif window:
                yield iter([(window[0], after)])
            else:
                return
            before, given = after, 0

    def _concatenate(
        self, documents: Inputs[Tokens], stretches: _Stretches, saved: PartlyGiven, check: ReplayCheck
    ) -> Groups:
        """Lay the documents end to end, and cut them wherever a row is full."""
        before, start = saved
        chunks, room = list[Chunk](), self.size
        for item, tokens, after in documents:
            uid, origin, document = item[0], item[1], (item_identity(item), len(tokens))
            if start:
                check.verify(document)
            for first, end in stretches(uid, len(tokens)):
                start = max(start, first)
                while start < end:
                    part = tokens[start : min(start + room, end)]
                    chunks.append((uid, origin, start, part))
                    start, room = start + len(part), room - len(part)
                    if not room:
                        is_cut = start < len(tokens)
                        yield (
                            chunks,
                            check.record(PartlyGiven(before, start), document)
                            if is_cut
                            else PartlyGiven(after, 0),
                        )
                        chunks, room = [], self.size
            before, start = after, 0
        if start:
            raise check.failure()  # the input no longer has the document that was cut
        if chunks:
            yield chunks, PartlyGiven(before, 0)

    def _best_fit(
        self, salt: int, stretches: _Stretches, documents: list[tuple[Item, Tokens]]
    ) -> list[Group]:
        chunks = [
            (uid, origin, start, tokens[start : min(start + self.size, end)])
            for (uid, origin, _, _), tokens in documents
            for first, end in stretches(uid, len(tokens))
            for start in range(first, end, self.size)
        ]
        (first_uid, _, _, _), _ = documents[0]
        return best_fit([(chunk, len(chunk[3])) for chunk in chunks], self.size, mix(salt + first_uid))


def _steps(node: Node, context: Context) -> list[_Step]:
    return [
        node.load_state(one, _Step(0, None)) for one in context.notes.get(note_name(_STEPS, node.salt), ())
    ]


def _stretches(node: Node, context: Context) -> _Stretches:
    """A document is one stretch, unless some of its tokens were given before the run was changed."""
    pieces, scope = context.pieces(), context.scope(node.salt)

    def stretches(uid: int, length: int) -> list[tuple[int, int]]:
        if not pieces or (bits := pieces.get(uid + scope & MASK)) is None:
            return [(0, length)]
        return _stretches_between(to_flags(bits, length))

    return stretches


def _stretches_between(is_given: Flags) -> list[tuple[int, int]]:
    edges = np.diff(is_given, prepend=True, append=True).nonzero()[0].tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
