"""The stage that packs token sequences into rows of one length."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.digests import item_identity
from shardpipes._model.item import Deferred, Item, Origin, State, Stream
from shardpipes._model.keyed_random import mix, permuted
from shardpipes._model.state import PartlyGiven
from shardpipes._model.stream_info import Kind
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._stages.runtime.node import Node, Operator
from shardpipes._stages.runtime.replay_check import ReplayCheck
from shardpipes._stages.runtime.windows import measured, windows
from shardpipes._stages.transform.fields import find_field

Tokens: TypeAlias = NDArray[np.int64]
_Chunk: TypeAlias = tuple[int, Origin, Tokens]
"""A document, or a part of one, that goes into a row: its identity, its origin and its tokens."""


@builtin
def pack(
    pipe: Pipe,
    length: int,
    *,
    method: Literal["best_fit", "concat"] = "best_fit",
    field: str = "input_ids",
    pad_id: int = 0,
    window: int = 256,
) -> Pipe:
    """Pack documents of any length into rows of exactly `length` tokens. No token is lost.

    A row is a dict of int64 tensors: `input_ids`; `position_ids`, from 0 in each document; and
    `document_ids`, which count a row's documents from 1 and are 0 for padding.

    Args:
        method: `"best_fit"` cuts only documents that are longer than a row, and fits the rest together.
            `"concat"` keeps their order and cuts wherever a row ends, so only the last row has padding.
        field: The field that holds the tokens, if the items are dicts. Otherwise each item is a list, an
            array or a tensor of tokens.
        window: For `"best_fit"`, how many rows' worth of tokens are fitted at a time.

    >>> [row["input_ids"].tolist() for row in sp.from_iterable([[1, 2, 3], [4, 5]]).pack(4, method="concat")]
    [[1, 2, 3, 4], [5, 0, 0, 0]]
    """
    checks.needs_samples("pack", pipe)
    if method not in ("best_fit", "concat"):
        raise GraphError(f'method must be "best_fit" or "concat", not {method!r}.', stage="pack")
    stage = _Pack(
        checks.whole_number("pack", "length", length, least=1),
        checks.whole_number("pack", "window", window, least=1) if method == "best_fit" else None,
        field,
        checks.whole_number("pack", "pad_id", pad_id, least=-(2**63)),
    )
    return add_stage(pipe, stage, kind=Kind.UNKNOWN, batched=False)


class _Row(Deferred):
    """The form of a packed row. Its data is the row's length, the padding token and its documents' tokens."""

    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, torch.Tensor]:
        length, pad_id, documents = data
        row, start = np.zeros((3, length), np.int64), 0
        for number, tokens in enumerate(documents, 1):
            part = row[:, start : start + len(tokens)]
            part[0], part[1], part[2] = tokens, np.arange(len(tokens)), number
            start += len(tokens)
        row[0, start:] = pad_id
        return dict(zip(("input_ids", "position_ids", "document_ids"), torch.from_numpy(row), strict=True))


@dataclass
class _Pack(Operator):
    """Packs tokens into rows of `size`. `window` is `None` for the method `"concat"`."""

    size: int
    window: int | None
    field: str
    pad_id: int
    name = "pack"
    behaviour = Behaviour(Effect.REGROUPS, Drops.BY_FUNCTION)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        if self.window is None:
            return self._concatenate(node, context, state)
        source = partial(self._documents, node, context)
        work, check = partial(self._best_fit, node.salt), ReplayCheck.of(node, context)
        capacity = self.window * self.size
        return windows(source, lambda tokens: len(tokens) or 1, capacity, work, state, check, len)

    def signature(self) -> dict[str, Any]:
        return {"length": self.size, "window": self.window, "field": self.field}

    def _documents(self, node: Node, context: Context, state: State) -> Iterator[tuple[Item, Tokens, State]]:
        """Give each input item with its tokens, and report it if no document has any."""
        advice = "Those documents have no tokens. Check the tokenizer and the field that it reads."
        guard = EmptyStreamGuard(context.run, node.label, endless=node.info.endless, advice=lambda: advice)
        found_any = False
        for item, tokens, after in measured(node, context, state, self._tokens_of):
            if len(tokens):
                found_any, guard.misses = True, 0
            else:
                guard.count_miss()
            yield item, tokens, after
        if state is None and not found_any:
            guard.report_empty_pass()

    def _tokens_of(self, value: Any) -> Tokens:
        """Return a document's tokens as a one-dimensional array."""
        value = value[find_field(value, (self.field,))] if isinstance(value, Mapping) else value
        tokens = np.asarray(value)
        tokens = tokens[0] if tokens.ndim == 2 and len(tokens) == 1 else tokens  # as return_tensors= gives
        if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size):
            raise SampleError(
                f"expected one sequence of whole numbers, not a {type(value).__name__} of {tokens.dtype} "
                f"with shape {tokens.shape}. Tokenize first."
            )
        return tokens

    def _make_row(self, chunks: list[_Chunk]) -> Item:
        uid, origin, _ = chunks[0]
        return uid, origin, _Row, (self.size, self.pad_id, [tokens for _, _, tokens in chunks])

    def _concatenate(self, node: Node, context: Context, state: State) -> Stream:
        """Lay the documents end to end, and cut them wherever a row is full."""
        before, start = node.load_state(state, PartlyGiven(None, 0))
        chunks, room = list[_Chunk](), self.size
        check = ReplayCheck.of(node, context)
        for item, tokens, after in self._documents(node, context, before):
            uid, origin, document = item[0], item[1], (item_identity(item), len(tokens))
            if start:
                check.verify(document)
            while start < len(tokens):
                part = tokens[start : start + room]
                chunks.append((mix(uid) + start, origin, part))
                start, room = start + len(part), room - len(part)
                if not room:
                    if start < len(tokens):
                        yield self._make_row(chunks), check.record(PartlyGiven(before, start), document)
                    else:
                        yield self._make_row(chunks), PartlyGiven(after, 0)
                    chunks, room = [], self.size
            before, start = after, 0
        if start:
            raise check.failure()  # the input no longer has the document that was cut
        if chunks:
            yield self._make_row(chunks), PartlyGiven(before, 0)

    def _best_fit(self, salt: int, documents: list[tuple[Item, Tokens]]) -> list[Item]:
        """Put each chunk, longest first, into the fullest row that has room for it.

        That leaves the rows sorted by the length of their documents, so they are shuffled afterwards.
        """
        chunks = [
            (mix(uid) + start, origin, tokens[start : start + self.size])
            for (uid, origin, _, _), tokens in documents
            for start in range(0, len(tokens), self.size)
        ]
        rows: list[list[_Chunk]] = []
        rooms: list[tuple[int, int]] = []  # each row's free space and its number, in ascending order
        for chunk in sorted(chunks, key=lambda chunk: -len(chunk[2])):
            needed = len(chunk[2])
            at = bisect_left(rooms, (needed, 0))
            if at == len(rooms):
                rooms.append((self.size, len(rows)))
                rows.append([])
            room, number = rooms.pop(at)
            rows[number].append(chunk)
            insort(rooms, (room - needed, number))
        (first_uid, _, _, _), _ = documents[0]
        return permuted([self._make_row(row) for row in rows], mix(salt + first_uid))
