"""The stage that packs token sequences into rows of one length."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast

import numpy as np

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.registry import builtin
from shardpipes._model.item import Item, State, locate
from shardpipes._model.keyed_random import MASK, mix
from shardpipes._model.ledger import Given, Piece, to_bits
from shardpipes._model.origins import made_of
from shardpipes._model.packed_rows import PackedRow, RowParts
from shardpipes._model.state import PartlyGiven
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.change import Adapter, Change, differs
from shardpipes._runtime.context import Context
from shardpipes._runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._runtime.node import Node
from shardpipes._runtime.survey import NOT_GIVEN, Survey
from shardpipes._streams.documents import Tokens, checked_fields, token_sequence, with_fields
from shardpipes._streams.regroup import Group, Groups, Inputs, Regrouper
from shardpipes._streams.row_layout import Chunk, RowLayout
from shardpipes._transforms.fields import find_field

_OVERLONG = "split", "truncate", "drop", "raise"
_DROPPED = np.zeros(0, np.int64)
"""This very array stands for the tokens of a document that is too long."""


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
        self.row_length, self._layout = self.size, RowLayout(self.size, self.window, self.mixes)
        self._paddings = {"labels": -100} | (self.fields or {})

    def groups(self, node: Node, context: Context, state: State, inputs: Inputs[Tokens]) -> Groups:
        documents = _guarded(node, context, state, inputs)
        return self._layout.rows(node, context, node.load_state(state, PartlyGiven(None, 0)), documents)

    def adapter(self, node: Node, earlier: Node, change: Change) -> Adapter:
        """With another length or window, the documents that it held need only be laid out again."""
        then = cast(_Pack, earlier.stage)
        has_same_documents = self.overlong == "split" and not differs(earlier.input, node.input)
        if not has_same_documents or (then.window is None) != (self.window is None):
            return change.restart(earlier, node)
        return lambda progress, _: then._layout.followed_by(self._layout, node, progress.state)

    def input_state(self, node: Node, state: State) -> State:
        return node.load_state(state, PartlyGiven(None, 0)).input_state

    def held(self, node: Node, context: Context, state: State, inputs: Inputs[Tokens]) -> Inputs[Tokens]:
        return self._layout.held(node, context, node.load_state(state, PartlyGiven(None, 0)), inputs)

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

    def assemble(self, group: list[Chunk]) -> Item:
        uid, _, start, _ = group[0]
        return (
            mix(uid) + start,
            made_of([chunk[1] for chunk in group]),
            PackedRow,
            RowParts(
                self.size, self.pad_id, self._paddings, self.fields is not None, [part for *_, part in group]
            ),
        )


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
