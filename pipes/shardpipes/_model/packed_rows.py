"""Rows of tokens that hold several documents, and batches of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes._errors import PipeError, SampleError, ShardError
from shardpipes._formats.tokens.dtypes import WIDTHS
from shardpipes._io.remote_samples import PartOfSample, RemoteSample
from shardpipes._model import batch_memory
from shardpipes._model.columns import Columns
from shardpipes._model.item import Deferred, Download, Form, Item, Move, Origin, locate
from shardpipes._model.origins import MadeOf
from shardpipes._model.token_places import Place, Tokens, moved, tokens_at

OWN_FIELDS = "input_ids", "position_ids", "document_ids", "cu_seqlens", "max_seqlen"
"""The fields that `pack` and `collate` make by themselves."""
IGNORED = -100
"""The label of a token on which there is no loss."""
_INT64 = np.dtype(np.int64)


class RowShape(NamedTuple):
    """What all the rows of one batch must have in common to be built together."""

    length: int
    pad_id: int
    paddings: Mapping[str, Any]
    """The padding value of each further field that the documents may have."""
    has_lengths: bool
    """Whether a row gets `cu_seqlens`."""
    labels: bool
    shifts_labels: bool
    multiple_of: int
    has_source: bool


RowParts: TypeAlias = tuple[RowShape, int | None, list[Place]]
"""A row's shape, the number of its source, and the place of each document or part of one."""


class PackedRow(Deferred):
    """The form of a packed row, whose data is its `RowParts`."""

    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, torch.Tensor]:
        try:
            documents = tokens_at(data[2])
        except ShardError:
            documents = list(map(_read_naming_its_file, data[2], _origins_of_parts(origin, data)))
        try:
            return {name: column[0] for name, column in _built([data], documents).items()}
        except SampleError as error:
            raise locate(error, "pack", origin) from None

    @staticmethod
    def load_columns(items: Sequence[Item]) -> Columns | None:
        """Build rows straight into the tensors of their batch, if they are all alike."""
        shape = items[0][3][0]
        if all(form is PackedRow and data[0] == shape for _, _, form, data in items):
            with suppress(PipeError):  # loading them one by one shows which is at fault
                rows = [item[3] for item in items]
                return Columns(_built(rows, tokens_at([place for row in rows for place in row[2]])))
        return None

    @staticmethod
    def downloads(origin: Origin, data: Any) -> list[tuple[Download, Origin]]:
        return [
            (PartOfSample(store, count * WIDTHS[code]), own)
            for (store, _, count, code), own in zip(data[2], _origins_of_parts(origin, data), strict=True)
            if type(store) is RemoteSample
        ]

    @classmethod
    def detached(cls, data: Any, move: Move) -> tuple[Form, Any]:
        return cls, (*data[:2], [moved(place, move) for place in data[2]])


def tokens_in(row: RowParts) -> int:
    """Count the tokens of a row, without its padding."""
    return sum([place[2] for place in row[2]])


def _origins_of_parts(origin: Origin, row: RowParts) -> list[Origin]:
    return origin[-1] if type(origin[-1]) is MadeOf else [origin] * len(row[2])


def _read_naming_its_file(place: Place, origin: Origin) -> Tokens:
    try:
        return tokens_at([place])[0]
    except ShardError as error:
        raise locate(error, "load_tokens", origin) from None


class _Runs:
    """The rows of a batch, laid end to end, as runs that are each one document or the padding of a row."""

    def __init__(self, rows: list[RowParts], shape: RowShape) -> None:
        self.lengths: list[int] = []
        self.numbers: list[int] = []
        """For each run, the number of its document in the row, or 0."""
        self.gaps: list[tuple[int, int]] = []
        """For each stretch of padding, how many documents are ahead of it, and its length."""
        self.first_runs, documents = [0], 0
        for _, _, places in rows:
            lengths = [place[2] for place in places]
            if shape.multiple_of > 1:
                extra = [-length % shape.multiple_of for length in lengths]
                self.gaps += enumerate(extra, documents + 1)
                lengths = list(map(sum, zip(lengths, extra, strict=True)))
            self.lengths += lengths
            self.numbers += range(1, len(lengths) + 1)
            documents += len(lengths)
            if rest := shape.length - sum(lengths):
                self.gaps.append((documents, rest))
                self.lengths.append(rest)
                self.numbers.append(0)
            self.first_runs.append(len(self.lengths))

    def padded(self, parts: list[Tokens], padding: Any, out: NDArray[Any]) -> None:
        if self.gaps:
            parts, filler = list(parts), np.full(max([gap[1] for gap in self.gaps]), padding, out.dtype)
            for place, length in reversed(self.gaps):
                parts.insert(place, filler[:length])
        np.concatenate(parts, out=out, casting="unsafe")


def _built(rows: list[RowParts], documents: list[Tokens]) -> dict[str, Any]:
    """Return a column for each field of the rows."""
    shape, runs = rows[0][0], _Runs(rows, rows[0][0])
    names, *others = {document.dtype.names or () for document in documents}
    if others:
        raise SampleError(
            "some documents of a row have labels, and others have none. Give them to all.", field="labels"
        )
    size = len(rows) * shape.length
    lengths, numbers = np.array([runs.lengths, runs.numbers])
    starts = (ends := lengths.cumsum()) - lengths
    flat = {name: batch_memory.empty_array((size,), _INT64) for name in OWN_FIELDS[:3]}
    ids, positions, document_ids = flat.values()
    tokens = [one["input_ids"] for one in documents] if names else documents
    runs.padded(tokens, shape.pad_id, ids)
    np.subtract(_ramp(size), starts.repeat(lengths), out=positions)
    document_ids[:] = numbers.repeat(lengths)
    for start, end in zip(starts[numbers == 0].tolist(), ends[numbers == 0].tolist(), strict=True):
        positions[start:end] = 0
    if shape.multiple_of > 1:
        counts = np.zeros_like(lengths)
        counts[numbers > 0] = list(map(len, documents))
        document_ids[positions >= counts.repeat(lengths)] = 0
    for name in names[1:]:
        flat[name] = batch_memory.empty_array((size,), documents[0].dtype[name])
        runs.padded([one[name] for one in documents], shape.paddings[name], flat[name])
    if shape.labels and "labels" not in flat:
        flat["labels"] = batch_memory.empty_array((size,), _INT64)
        runs.padded(tokens, shape.paddings["labels"], flat["labels"])
    if "labels" in flat:  # a model would predict each of these from the document before it
        flat["labels"][starts] = shape.paddings["labels"]
    if shape.shifts_labels:
        flat["shift_labels"] = shifted = batch_memory.empty_array((size,), flat["labels"].dtype)
        shifted[:-1], shifted[-1] = flat["labels"][1:], shape.paddings["labels"]
    columns: dict[str, Any] = {name: values.reshape(len(rows), -1) for name, values in flat.items()}
    if shape.labels:
        has_loss = columns["labels"] != shape.paddings["labels"]
        columns["loss_tokens"] = np.array(list(map(np.count_nonzero, has_loss)), _INT64)
    if shape.has_source:
        columns["source_ids"] = np.array([row[1] for row in rows], _INT64)
    columns = {name: torch.from_numpy(values) for name, values in columns.items()}
    if shape.has_lengths:
        edges = np.append(starts, size).astype(np.int32)
        columns["cu_seqlens"] = [
            torch.from_numpy(edges[first : last + 1] - edges[first])
            for first, last in pairwise(runs.first_runs)
        ]
    return columns


@lru_cache(maxsize=4)
def _ramp(size: int) -> NDArray[np.int64]:
    return np.arange(size, dtype=np.int64)


def has_cumulative_lengths(fields: Any) -> bool:
    return isinstance(fields, Mapping) and "cu_seqlens" in fields and "document_ids" in fields


def joined_lengths(cumulative_lengths: Sequence[torch.Tensor]) -> dict[str, Any]:
    """Return the cumulative lengths of rows that are laid end to end, as attention kernels take a batch."""
    lengths = [stop - start for row in cumulative_lengths for start, stop in pairwise(row.tolist())]
    cu_seqlens = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))
    return {"cu_seqlens": cu_seqlens, "max_seqlen": max(lengths)}
