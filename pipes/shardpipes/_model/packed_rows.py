"""Rows of tokens that hold several documents, and batches of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes._model.item import Deferred, Origin

OWN_FIELDS = "input_ids", "position_ids", "document_ids", "cu_seqlens", "max_seqlen"
"""The fields that `pack` and `collate` make by themselves."""


class RowParts(NamedTuple):
    length: int
    pad_id: int
    fields: Mapping[str, Any] | None
    """The padding value of each further field, or `None` for a row that has no cumulative lengths either."""
    documents: list[NDArray[Any]]
    """The tokens of each document. With `fields`, each is a structured array that has those too."""


class PackedRow(Deferred):
    """The form of a packed row, whose data is its `RowParts`."""

    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, torch.Tensor]:
        length, pad_id, fields, documents = data
        ids, start, boundaries = np.zeros((3, length), np.int64), 0, [0]
        for number, document in enumerate(documents, 1):
            part = ids[:, start : start + len(document)]
            part[0] = document if fields is None else document["input_ids"]
            part[1], part[2] = np.arange(len(document)), number
            boundaries.append(start := start + len(document))
        ids[0, start:] = pad_id
        row = dict(zip(OWN_FIELDS, ids, strict=False))
        for name, padding in (fields or {}).items():
            row[name] = np.full(length, padding, documents[0].dtype[name])
            row[name][:start] = np.concatenate([document[name] for document in documents])
            if name == "labels":  # a model would predict each of these from the document before it
                row[name][boundaries[:-1]] = padding
        if fields is not None:
            row["cu_seqlens"] = np.unique(np.array([*boundaries, length], np.int32))
        return {name: torch.from_numpy(values) for name, values in row.items()}


def has_cumulative_lengths(fields: Any) -> bool:
    return isinstance(fields, Mapping) and "cu_seqlens" in fields and "document_ids" in fields


def joined_lengths(cumulative_lengths: list[torch.Tensor]) -> dict[str, Any]:
    """Return the cumulative lengths of rows that are laid end to end, as attention kernels take a batch."""
    lengths = torch.cat([row.diff() for row in cumulative_lengths])
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return {"cu_seqlens": cu_seqlens, "max_seqlen": int(lengths.max())}
