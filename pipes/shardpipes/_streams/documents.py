"""Checking the documents that `pack` is given, and finding the length and the place of each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice, repeat
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes._errors import GraphError, SampleError
from shardpipes._model import batch_memory
from shardpipes._model.blocks import Blocks, Cursor, Items, StateAfter, alone, one_by_one
from shardpipes._model.columns import Values
from shardpipes._model.item import Excluded, Item, Origin, State, raise_located, view
from shardpipes._model.lists import ChunkRows
from shardpipes._model.packed_rows import IGNORED, OWN_FIELDS
from shardpipes._model.reference_table import Origins, References
from shardpipes._model.rows import places_of_tokens
from shardpipes._model.token_places import Checked, ChunkTokens, JoinedDocuments, Place, Tokens
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import downloaded
from shardpipes._runtime.node import Node
from shardpipes._transforms.fields import find_field

Piece: TypeAlias = tuple[int, Origin, int, int, Place]
"""A document or a part of one: its uid and origin, the part's start and length, and the document's place.

A length includes the padding to a multiple.
"""
DROPPED = np.zeros(0, np.int64)
"""This very array stands for the tokens of a document that is too long."""
_PIECES_IN_A_BLOCK = 64
"""With many more at a time, Python's garbage collector takes longer than the packing."""
_DTYPES = {int: np.int64, float: np.float32, bool: np.bool_}
"""The type of a field's padding value decides that of its tensor."""


@dataclass(frozen=True)
class Documents:
    """The options of `pack` that concern each document by itself."""

    row_length: int
    field: str
    fields: dict[str, Any] | None
    overlong: str
    multiple_of: int

    @property
    def paddings(self) -> dict[str, Any]:
        return {"labels": IGNORED} | (self.fields or {})

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        """Give the documents of a node's input as pieces. A placeholder has its key in place of a count."""
        for block in node.input.blocks(context, state):
            if (pieces := self._unread(block[0])) is not None:
                for start in range(0, len(block[0]), _PIECES_IN_A_BLOCK):
                    yield list(islice(pieces, _PIECES_IN_A_BLOCK)), partial(_further_on, block[1], start)  # type: ignore[arg-type]
                continue
            blocks: Blocks = iter([block])
            if node.info.remote and node.input.gives_references:
                blocks = downloaded(Cursor(blocks), 1)
            for item, after in one_by_one(blocks):
                yield alone(self._piece(node, item), after)  # type: ignore[arg-type]

    def joined(self, values: Values) -> JoinedDocuments | None:
        """Put documents into one array, on a worker. If any is unusual, the planner sees to them."""
        try:
            arrays = list(map(self._tokens, values))
        except Exception:
            return None
        dtypes, lengths = {array.dtype for array in arrays}, list(map(len, arrays))
        if any(array is DROPPED for array in arrays) or len({dtype.names for dtype in dtypes}) != 1:
            return None
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.int64)
        out = batch_memory.empty((sum(lengths) * dtype.itemsize,), torch.uint8).numpy().view(dtype)
        return JoinedDocuments(np.concatenate(arrays, out=out, casting="unsafe"), lengths)

    def _unread(self, items: Items) -> Iterator[Piece] | None:
        """Return the pieces of a block whose lengths are known without its tokens."""
        if type(items) is ChunkRows and (lengths := items.chunk.lengths) is not None:
            rows, chunk = slice(items.rows.start, items.rows.stop, items.rows.step), items.chunk
            firsts, counts = list(accumulate(lengths[:-1], initial=0))[rows], lengths[rows]
            places = zip(repeat(ChunkTokens(chunk.form, chunk.data)), firsts, counts, repeat(0))
        elif type(items) is References and self.field == "input_ids" and not self.fields:
            if (found := places_of_tokens(items)) is None:
                return None
            stores, firsts, counts, codes = found
            if self.overlong != "split" and max(counts) > self.row_length:
                if self.overlong != "truncate":
                    return None
                counts = [min(count, self.row_length) for count in counts]
            places = zip(stores, firsts, counts, codes, strict=True)
        else:
            return None
        lengths = counts if self.multiple_of == 1 else list(map(self._padded, counts))
        origins = items.origins.lazily() if type(items.origins) is Origins else items.origins
        return zip(items.uids, origins, repeat(0), lengths, places, strict=False)

    def _piece(self, node: Node, item: Item) -> Piece:
        if item[2] is Excluded:
            return item[0], item[1], 0, 0, (Excluded, 0, item[3], 0)
        try:
            tokens = self._tokens(view(item))
        except Exception as error:
            raise_located(error, node.label, item[1])
        return item[0], item[1], 0, self._padded(len(tokens)), (tokens, 0, len(tokens), 0)

    def _padded(self, count: int) -> int:
        return count + -count % self.multiple_of

    def _tokens(self, value: Any) -> Tokens:
        """Return the tokens of a document that are to be packed, along with its other fields."""
        if type(value) is Checked:
            return value.tokens
        is_sample = type(value) is not np.ndarray and isinstance(value, Mapping)
        tokens = _token_sequence(value[find_field(value, (self.field,))] if is_sample else value)
        has_labels = is_sample and "labels" in value and self.field != "labels"
        if fields := self.paddings if has_labels else self.fields:
            tokens = _with_fields(tokens, value, fields)
        if self.overlong == "split" or len(tokens) <= self.row_length:
            return tokens
        if self.overlong == "raise":
            raise SampleError(
                f"the document has {len(tokens):,} tokens, and a row holds {self.row_length:,}. Make the "
                'rows longer, or set overlong to "truncate", "drop" or "split".'
            )
        return tokens[: self.row_length] if self.overlong == "truncate" else DROPPED


def _further_on(state_after: StateAfter, start: int, at: int) -> State:
    return state_after(start + at)


def checked_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(fields, Mapping) or not all(type(value) in _DTYPES for value in fields.values()):
        problem = (
            f'fields must give a padding number for each name, as in {{"labels": -100}}, not {fields!r}.'
        )
        raise GraphError(problem, stage="pack")
    if taken := fields.keys() & OWN_FIELDS:
        raise GraphError(
            f"it makes the field {min(taken)!r} by itself, so leave it out of fields.", stage="pack"
        )
    return dict(fields)


def _flat(value: Any) -> NDArray[Any]:
    values = np.asarray(value)
    return values[0] if values.ndim == 2 and len(values) == 1 else values  # as return_tensors= gives


def _token_sequence(value: Any) -> Tokens:
    tokens = _flat(value)
    if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size):
        raise SampleError(
            f"expected one sequence of whole numbers, not a {type(value).__name__} of {tokens.dtype} "
            f"with shape {tokens.shape}. Tokenize first."
        )
    return tokens


def _with_fields(tokens: Tokens, sample: Any, fields: Mapping[str, Any]) -> Tokens:
    """Return a structured array of the tokens and their other fields, so that all are cut alike."""
    dtypes = {name: _DTYPES[type(padding)] for name, padding in fields.items()}
    document = np.empty(len(tokens), [("input_ids", np.int64), *dtypes.items()])
    document["input_ids"] = tokens
    for name, dtype in dtypes.items():
        values = _flat(sample[find_field(sample, (name,))])
        if values.shape != tokens.shape:
            raise SampleError(
                f"it has the shape {values.shape}, but there are {len(tokens):,} tokens. Give it a value "
                "for each token, or take it out of the sample ahead of this stage.",
                field=name,
            )
        if values.size and not np.can_cast(values.dtype, dtype, "same_kind"):
            raise SampleError(
                f"its values are {values.dtype}, so its padding value must be of that kind too. Give one "
                "in fields.",
                field=name,
            )
        document[name] = values
    return document
