"""The stage that packs token sequences into rows of one length."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice, tee
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.registry import builtin
from shardpipes._model.digests import item_identity
from shardpipes._model.item import Item, Origin, State, locate
from shardpipes._model.keyed_random import MASK, digest, mix, permuted
from shardpipes._model.ledger import Flags, Given, Piece, to_bits, to_flags
from shardpipes._model.origins import made_of
from shardpipes._model.packed_rows import PackedRow, RowParts
from shardpipes._model.state import Count, PartlyGiven
from shardpipes._model.state_notes import note_name, take_notes, with_notes
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.change import Adapter, Change, differs
from shardpipes._runtime.context import Context
from shardpipes._runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._runtime.survey import NOT_GIVEN, Progress, Survey
from shardpipes._streams.best_fit import best_fit
from shardpipes._streams.documents import Tokens, checked_fields, token_sequence, with_fields
from shardpipes._streams.regroup import Group, Groups, Inputs, Regrouper
from shardpipes._streams.windows import windows
from shardpipes._transforms.fields import find_field

_OVERLONG = "split", "truncate", "drop", "raise"
_MIXED, _LAYOUTS = "mixed", "layouts"
_LONG_ROWS, _DILUTION, _MOST_TOKENS_TO_MIX = 4, 16, 1 << 24
"""A document of more than four rows is shuffled among 16 times its tokens."""
_DROPPED = np.zeros(0, np.int64)
"""This very array stands for the tokens of a document that is too long."""
_Chunk: TypeAlias = tuple[int, Origin, int, Tokens]
"""A part of a document that goes into a row: the document's uid and origin, its start, and its tokens."""
_Stretches: TypeAlias = Callable[[int, int], list[tuple[int, int]]]
"""From a document's uid and length, this gives the start and the end of each stretch that is to be packed."""


@builtin
def pack(
    pipe: Pipe,
    length: int,
    *,
    method: Literal["best_fit", "concat"] = "best_fit",
    field: str = "input_ids",
    pad_id: int = 0,
    window: int = 256,
    fields: Mapping[str, float] | None = None,
    overlong: Literal["split", "truncate", "drop", "raise"] = "split",
    mix: bool = False,
) -> Pipe:
    """Pack documents of any length into rows of exactly `length` tokens. By default no token is lost.

    A row is a dict of int64 tensors: `input_ids`; `position_ids`, from 0 in each document; and
    `document_ids`, which count a row's documents from 1 and are 0 for padding. If the documents have
    `labels`, so has the row. Its padding, and the first label of each document, are -100.

    Args:
        method: `"best_fit"` cuts only documents that are longer than a row, and fits the rest together.
            `"concat"` keeps their order and cuts wherever a row ends, so only the last row has padding.
        field: The field that holds the tokens, if the items are dicts. Otherwise each item is a list, an
            array or a tensor of tokens.
        window: For `"best_fit"`, how many rows' worth of tokens are fitted at a time.
        fields: Further fields that have a value for each token, each with its value for padding, as in
            `{"weight": 0.0}`. With this option, even an empty one, a row also has `cu_seqlens`, the offsets
            at which its documents begin and end.
        overlong: What to do with a document that is longer than a row. Dropped ones are logged, and counted
            among the skipped items of `stats()`.
        mix: Shuffle the rows of a long document among 16 times as many others, up to 16 million tokens, so
            that no document fills a batch.

    >>> [row["input_ids"].tolist() for row in sp.from_iterable([[1, 2, 3], [4, 5]]).pack(4, method="concat")]
    [[1, 2, 3, 4], [5, 0, 0, 0]]
    """
    checks.needs_samples("pack", pipe)
    if method not in ("best_fit", "concat"):
        raise GraphError(f'method must be "best_fit" or "concat", not {method!r}.', stage="pack")
    if overlong not in _OVERLONG:
        raise GraphError(f"overlong must be one of {', '.join(_OVERLONG)}, not {overlong!r}.", stage="pack")
    stage = _Pack(
        checks.whole_number("pack", "length", length, least=1),
        checks.whole_number("pack", "window", window, least=1) if method == "best_fit" else None,
        field,
        checks.whole_number("pack", "pad_id", pad_id, least=-(2**63)),
        None if fields is None else checked_fields(fields),
        overlong,
        checks.flag("pack", "mix", mix),
    )
    return add_stage(pipe, stage, kind=Kind.UNKNOWN, batched=False)


class _Layout(NamedTuple):
    """Options under which a window has been packed, with the rows that have been given since they changed."""

    size: Count
    window: int | None
    given: Count = 0


@dataclass
class _Pack(Regrouper[Tokens]):
    """Packs tokens into rows of `size`. `window` is `None` for the method `"concat"`."""

    size: int
    window: int | None
    field: str
    pad_id: int
    fields: dict[str, Any] | None
    overlong: str
    """States do not record it. A resume checks the lengths of the documents that were held."""
    mixes: bool
    """States do not record this either."""
    name = "pack"
    changeable: ClassVar = {"length": "size", "window": "window"}

    def __post_init__(self) -> None:
        self.row_length = self.size
        self._paddings = {"labels": -100} | (self.fields or {})

    def groups(self, node: Node, context: Context, state: State, inputs: Inputs[Tokens]) -> Groups:
        documents, start = (
            _guarded(node, context, state, inputs),
            node.load_state(state, PartlyGiven(None, 0)),
        )
        if (layouts := context.notes.get(note_name(_LAYOUTS, node.salt))) is None:
            return self._rows(node, context, start, documents)
        return self._rows_after_a_change(node, context, start, documents, layouts)

    def adapter(self, node: Node, earlier: Node, change: Change) -> Adapter:
        """With another length or window, the documents that it held need only be laid out again."""
        then = cast(_Pack, earlier.stage)
        has_same_documents = self.overlong == "split" and not differs(earlier.input, node.input)
        if not has_same_documents or (then.window is None) != (self.window is None):
            return change.restart(earlier, node)

        def adapted(progress: Progress, _: Survey) -> State:
            notes, position = take_notes(progress.state)
            layouts = notes.get(name := note_name(_LAYOUTS, node.salt), [_Layout(then.size, then.window)])
            return position and with_notes(
                position, notes | {name: [*layouts, _Layout(self.size, self.window)]}
            )

        return adapted

    def _rows(self, node: Node, context: Context, start: PartlyGiven, documents: Inputs[Tokens]) -> Groups:
        if self.window is None:
            return chain.from_iterable(self._mixed_rows(node, context, documents, start))
        work = partial(self._best_fit, node.salt, _stretches(node, context))
        check = ReplayCheck.of(node, context)
        return windows(partial(self._next_window, context, documents), work, start, check, len)

    def _rows_after_a_change(
        self, node: Node, context: Context, start: PartlyGiven, inputs: Inputs[Tokens], layouts: list[Any]
    ) -> Groups:
        """Form the rows that were under way as they were, and give what is left of them in today's layout."""
        first, *later = (node.load_state(one, _Layout(0, None)) for one in layouts)
        names = (note_name(kind, node.salt) for kind in ("check", _MIXED))
        before = after = with_notes(
            start, {name: context.notes[name] for name in names if name in context.notes}
        )
        documents, rows = list[tuple[Item, Tokens, State]](), list[Group]()
        noted = (documents.append(one) or one for one in inputs)  # type: ignore[func-returns-value]
        earlier = self._laid_out(first)._rows(node, context, start, noted)
        while self._is_within_a_window(node, after):
            row, after = next(earlier)
            rows.append(row)
        for layout in later if rows else ():
            rows = self._laid_out(layout)._packed_again(node, context, documents, rows)[layout.given :]
        for given, row in enumerate(rows, later[-1].given + 1):
            note = {note_name(_LAYOUTS, node.salt): [first, *later[:-1], later[-1]._replace(given=given)]}
            yield row, after if row is rows[-1] else with_notes(before, note)
        context, start = replace(context, notes={}).with_notes_of(after)
        cut_document = documents[-1:] if start.given else []
        del documents[:], rows[:]
        yield from self._rows(node, context, start, chain(cut_document, inputs))

    def _laid_out(self, layout: _Layout) -> _Pack:
        return replace(self, size=layout.size, window=layout.window)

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

    def input_state(self, node: Node, state: State) -> State:
        return node.load_state(state, PartlyGiven(None, 0)).input_state

    def held(self, node: Node, context: Context, state: State, inputs: Inputs[Tokens]) -> Inputs[Tokens]:
        start, stage = node.load_state(state, PartlyGiven(None, 0)), self
        if layouts := context.notes.get(note_name(_LAYOUTS, node.salt)):
            stage = self._laid_out(node.load_state(layouts[0], _Layout(0, None)))
        if ReplayCheck(node.label, node.salt, context, _MIXED).saved is not None:
            ahead, again = tee(inputs)
            counter = count()
            next(
                stage._mixed_rows(node, context, (one for one, _ in zip(ahead, counter, strict=False)), start)
            )
            return islice(again, next(counter))
        if not start.given:
            return iter(())
        return islice(inputs, 1) if self.window is None else stage._next_window(context, inputs)

    def label_of_unfinished(
        self, node: Node, context: Context, item: Item, measurement: Tokens, waiting: Group, survey: Survey
    ) -> int:
        is_given = np.ones(len(measurement), bool)
        for _, _, start, tokens in waiting:
            is_given[start : start + len(tokens)] = False
        piece = Piece(0, item[0] + context.scope(node.salt) & MASK, to_bits(is_given))
        return survey.label_for(Given(pieces=(piece,))) if piece.bits else NOT_GIVEN

    def signature(self) -> dict[str, Any]:
        return {"length": self.size, "window": self.window, "field": self.field}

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

    def measure(self, value: Any) -> Tokens:
        """Return the tokens of a document that are to be packed, along with its other fields."""
        tokens = token_sequence(
            value[find_field(value, (self.field,))] if isinstance(value, Mapping) else value
        )
        has_labels = isinstance(value, Mapping) and "labels" in value and self.field != "labels"
        if (fields := self._paddings if has_labels else self.fields) is not None:
            tokens = with_fields(tokens, value, fields)
        if len(tokens) <= self.size or self.overlong == "split":
            return tokens
        if self.overlong == "raise":
            raise SampleError(
                f"the document has {len(tokens):,} tokens, and a row holds {self.size:,}. Make the rows "
                'longer, or set overlong to "truncate", "drop" or "split".'
            )
        return tokens[: self.size] if self.overlong == "truncate" else _DROPPED

    def assemble(self, group: list[_Chunk]) -> Item:
        uid, _, start, _ = group[0]
        return (
            mix(uid) + start,
            made_of([chunk[1] for chunk in group]),
            PackedRow,
            RowParts(
                self.size, self.pad_id, self._paddings, self.fields is not None, [part for *_, part in group]
            ),
        )

    def _concatenate(
        self, documents: Inputs[Tokens], stretches: _Stretches, saved: PartlyGiven, check: ReplayCheck
    ) -> Groups:
        """Lay the documents end to end, and cut them wherever a row is full."""
        before, start = saved
        chunks, room = list[_Chunk](), self.size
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


def _guarded(node: Node, context: Context, state: State, documents: Inputs[Tokens]) -> Inputs[Tokens]:
    """Give the documents, and report it if none of them has any tokens."""
    advice = (
        "Those documents have no tokens, or are overlong. Check the tokenizer and the field that it reads."
    )
    guard = EmptyStreamGuard(context.run, node.label, endless=node.info.endless, advice=lambda: advice)
    found_any = False
    for document in documents:
        if document[1] is _DROPPED:
            reason = SampleError("the document is longer than a row.")
            context.run.report_skip(node.label, str(locate(reason, node.label, document[0][1])))
        if len(document[1]):
            found_any, guard.misses = True, 0
        else:
            guard.count_miss()
        yield document
    if context.is_whole_pass(state) and not found_any:
        guard.report_empty_pass()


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
