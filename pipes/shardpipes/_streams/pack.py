"""The stage that packs token sequences into rows of one length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast

import numpy as np

from shardpipes._build.lengths import MOST_DOCUMENTS_TO_COUNT
from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.registry import builtin
from shardpipes._model import ledger
from shardpipes._model.blocks import Blocks, in_blocks, one_by_one
from shardpipes._model.item import Excluded, Item, State, locate
from shardpipes._model.keyed_random import MASK, mix
from shardpipes._model.origins import made_of
from shardpipes._model.packed_rows import PackedRow, RowShape
from shardpipes._model.state import PartlyGiven
from shardpipes._model.stream_info import Kind
from shardpipes._model.token_places import part_at
from shardpipes._runtime.change import Adapter, Change, differs
from shardpipes._runtime.context import Context
from shardpipes._runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._runtime.node import Node
from shardpipes._runtime.survey import NOT_GIVEN, Survey
from shardpipes._streams.documents import DROPPED, Documents, Piece, checked_fields
from shardpipes._streams.regroup import Group, Groups, Inputs, Regrouper
from shardpipes._streams.row_layout import RowLayout, singly

_OVERLONG = "split", "truncate", "drop", "raise"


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
    labels: bool = False,
    shift_labels: bool = False,
    multiple_of: int = 1,
    source_id: int | None = None,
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
        labels: Documents that have no `labels` get their tokens as labels. A row also gets `cu_seqlens`, and
            in `loss_tokens` the number of its tokens that have a loss.
        shift_labels: The same, and a row also gets `shift_labels`, which has each token's label in the place
            of the token before it. Such a row can be divided for context parallelism.
        multiple_of: Pad each document to a multiple of this length, which must divide `length`. The padding
            counts as a part of the document in `position_ids` and `cu_seqlens`.
        source_id: A number that each row gets as `source_ids`.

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
        checks.flag("pack", "labels", labels) or shift_labels,
        checks.flag("pack", "shift_labels", shift_labels),
        checks.whole_number("pack", "multiple_of", multiple_of, least=1),
        None if source_id is None else checks.whole_number("pack", "source_id", source_id),
    )
    if length % multiple_of:
        raise GraphError(f"multiple_of must divide the length {length}, and is {multiple_of}.", stage="pack")
    return add_stage(pipe, stage, kind=Kind.UNKNOWN, batched=False)


@dataclass
class _Pack(Regrouper[Piece]):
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
    labels: bool
    shifts_labels: bool
    multiple_of: int
    source_id: int | None
    name = "pack"
    changeable: ClassVar = {"length": "size", "window": "window"}
    gives_blocks = True

    def __post_init__(self) -> None:
        self.row_length, self._layout = self.size, RowLayout(self.size, self.window, self.mixes)
        self._documents = Documents(self.size, self.field, self.fields, self.overlong, self.multiple_of)
        self.joins_inputs = self._documents.joined
        self._shape = RowShape(
            self.size,
            self.pad_id,
            self._documents.paddings,
            self.fields is not None or self.labels,
            self.labels,
            self.shifts_labels,
            self.multiple_of,
            self.source_id is not None,
        )

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        if node.notes_exclusions or node.gets_placeholders:
            return in_blocks(self.run(node, context, state))
        documents = self._documents.blocks(node, context, self.input_state(node, state))
        rows = self._rows(node, context, state, documents)
        return ((list(map(self.assemble, groups)), state_after) for groups, state_after in rows)

    def length(self, node: Node, context: Context) -> int | None:
        source = node.input
        has_lengths = source.gives_references and source.info.shard_format and not source.upstream.has_program
        if not (context.run.counts_rows and has_lengths) or self.overlong in ("drop", "raise"):
            return None
        if (count := source.length(context)) is None or count * context.world_size > MOST_DOCUMENTS_TO_COUNT:
            return None
        documents = self._documents.blocks(node, context, None)
        return sum(len(rows) for rows, _ in self._layout.rows(node, context, PartlyGiven(None, 0), documents))

    def groups(self, node: Node, context: Context, state: State, inputs: Inputs[Piece]) -> Groups:
        return one_by_one(self._rows(node, context, state, singly(inputs)))  # type: ignore[return-value]

    def _rows(self, node: Node, context: Context, state: State, documents: Blocks) -> Iterator[Any]:
        start = node.load_state(state, PartlyGiven(None, 0))
        return self._layout.rows(node, context, start, _guarded(node, context, state, documents))

    def measured(self, node: Node, context: Context, state: State) -> Inputs[Any]:
        for piece, after in one_by_one(self._documents.blocks(node, context, state)):
            uid, origin, _, _, (store, _, key, _) = cast(Piece, piece)
            yield (uid, origin, Excluded if store is Excluded else None, key), piece, after

    def adapter(self, node: Node, earlier: Node, change: Change) -> Adapter:
        """With another length or window, the documents that it held need only be laid out again."""
        then = cast(_Pack, earlier.stage)
        has_same_documents = self.overlong == "split" and not differs(earlier.input, node.input)
        if not has_same_documents or (then.window is None) != (self.window is None):
            return change.restart(earlier, node)
        return lambda progress, _: then._layout.followed_by(self._layout, node, progress.state)

    def input_state(self, node: Node, state: State) -> State:
        return node.load_state(state, PartlyGiven(None, 0)).input_state

    def held(self, node: Node, context: Context, state: State, inputs: Inputs[Piece]) -> Inputs[Piece]:
        return self._layout.held(node, context, node.load_state(state, PartlyGiven(None, 0)), inputs)

    def label_of_unfinished(
        self, node: Node, context: Context, item: Item, measurement: Piece, waiting: Group, survey: Survey
    ) -> int:
        is_given = np.ones(measurement[3], bool)
        for _, _, start, length, _ in waiting:
            is_given[start : start + length] = False
        given = ledger.Piece(0, item[0] + context.scope(node.salt) & MASK, ledger.to_bits(is_given))
        return survey.label_for(ledger.Given(pieces=(given,))) if given.bits else NOT_GIVEN

    def signature(self) -> dict[str, Any]:
        options = {"length": self.size, "window": self.window, "field": self.field}
        return options | ({"multiple_of": self.multiple_of} if self.multiple_of > 1 else {})

    def assemble(self, group: list[Piece]) -> Item:
        places = [
            place if length >= place[2] and not start else part_at(place, start, length)
            for _, _, start, length, place in group
        ]
        origin = made_of([piece[1] for piece in group])
        return mix(group[0][0]) + group[0][2], origin, PackedRow, (self._shape, self.source_id, places)


def _guarded(node: Node, context: Context, state: State, documents: Iterator[Any]) -> Blocks:
    """Give the documents, and report it if none of them has any tokens."""
    advice = (
        "Those documents have no tokens, or are overlong. Check the tokenizer and the field that it reads."
    )
    guard = EmptyStreamGuard(context.run, node.label, endless=node.info.endless, advice=lambda: advice)
    found_any = False
    for block in documents:
        _, origin, _, _, place = block[0][0]
        if place[0] is DROPPED:  # such a document has a block to itself
            reason = SampleError("the document is longer than a row.")
            context.run.report_skip(node.label, str(locate(reason, node.label, origin)))
        if any(piece[3] for piece in block[0]):
            found_any, guard.misses = True, 0
        else:
            for _ in block[0]:
                guard.count_miss()
        yield block
    if context.is_whole_pass(state) and not found_any:
        guard.report_empty_pass()
