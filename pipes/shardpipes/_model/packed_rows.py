"""Rows of tokens that hold several documents, and batches of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes._errors import SampleError
from shardpipes._model.item import Deferred, Origin, locate

OWN_FIELDS = "input_ids", "position_ids", "document_ids", "cu_seqlens", "max_seqlen"
"""The fields that `pack` and `collate` make by themselves."""


class RowParts(NamedTuple):
    length: int
    pad_id: int
    paddings: Mapping[str, Any]
    """The padding value of each further field that the documents may have."""
    has_lengths: bool
    """Whether the row gets `cu_seqlens`."""
    documents: list[NDArray[Any]]
    """The tokens of each document. With further fields, each is a structured array that has those too."""


class PackedRow(Deferred):
    """The form of a packed row, whose data is its `RowParts`."""

    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, torch.Tensor]:
        length, pad_id, paddings, has_lengths, documents = data
        names, *others = {document.dtype.names or () for document in documents}
        if others:
            problem = "some documents of a row have labels, and others have none. Give them to all."
            raise locate(SampleError(problem, field="labels"), "pack", origin)
        ids, start, boundaries = np.zeros((3, length), np.int64), 0, [0]
        for number, document in enumerate(documents, 1):
            part = ids[:, start : start + len(document)]
            part[0] = document["input_ids"] if names else document
            part[1], part[2] = np.arange(len(document)), number
            boundaries.append(start := start + len(document))
        ids[0, start:] = pad_id
        row = dict(zip(OWN_FIELDS, ids, strict=False))
        for name in names[1:]:
            row[name] = np.full(length, paddings[name], documents[0].dtype[name])
            row[name][:start] = np.concatenate([document[name] for document in documents])
            if name == "labels":  # a model would predict each of these from the document before it
                row[name][boundaries[:-1]] = paddings[name]
        if has_lengths:
            row["cu_seqlens"] = np.unique(np.array([*boundaries, length], np.int32))
        return {name: torch.from_numpy(values) for name, values in row.items()}


def has_cumulative_lengths(fields: Any) -> bool:
    return isinstance(fields, Mapping) and "cu_seqlens" in fields and "document_ids" in fields


def joined_lengths(cumulative_lengths: list[torch.Tensor]) -> dict[str, Any]:
    """Return the cumulative lengths of rows that are laid end to end, as attention kernels take a batch."""
    lengths = torch.cat([row.diff() for row in cumulative_lengths])
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return {"cu_seqlens": cu_seqlens, "max_seqlen": int(lengths.max())}
