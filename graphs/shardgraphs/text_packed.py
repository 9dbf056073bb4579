"""Documents, tokenized and packed into rows for a language model."""

from __future__ import annotations

from typing import Any, Literal

import shardpipes as sp
from shardgraphs._shared import Weights, mixed
from shardgraphs._tokens import usable
from shardgraphs.tokenized import USUAL_FIELDS

_LEAST_PIECE_LENGTH = 32_768


def text_packed(
    urls: Any,
    *,
    tokenizer: Any = None,
    length: int = 2048,
    batch_size: int = 8,
    train: bool = True,
    method: Literal["best_fit", "concat"] = "best_fit",
    eos_id: int | None = None,
    pad_id: int = 0,
    text_field: str = USUAL_FIELDS,
    json_key: str | None = None,
    drop_last: bool = False,
    labels: bool = False,
    shift_labels: bool = False,
    multiple_of: int = 1,
    weights: Weights = None,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of packed rows: a dict of int64 `input_ids`, `position_ids` and `document_ids`, N×length.

    Args:
        tokenizer: This, `eos_id` and `json_key` are as for the `tokenized` graph. Token files and a field
            `input_ids` need no tokenizer.
        method: How documents are fitted into rows, as for the `pack` stage.
        labels: Add `labels` for a causal language model, each row's number of `loss_tokens`, and `cu_seqlens`
            and `max_seqlen` for attention.
        shift_labels: Add `shift_labels` too, for context parallelism.
        multiple_of: Pad each document to a multiple of this length.
        weights: The share of the tokens for each source. `urls` is then a list of sources, or both are dicts
            with the sources' names. For training, each source is repeated for ever. A batch has each row's
            place among the weights in `source_ids`.
        **reading: Any other option goes to the `samples` graph, such as the `dtype` of flat token files.
    """
    text = {"tokenizer": usable(tokenizer), "eos_id": eos_id, "text_field": text_field, "json_key": json_key}
    text["labels"] = labels or shift_labels
    if isinstance(length, int) and length > _LEAST_PIECE_LENGTH:
        reading = {"piece_length": length} | reading
    have_token_files: list[bool] = []

    def rows_of(source: Any) -> sp.Pipe:
        documents = sp.graph("tokenized", source, train=train, on_error=on_error, **text, **reading)
        have_token_files.append(sp.describe(documents).has_token_files)
        if len(set(have_token_files)) > 1 and tokenizer is None and text_field == USUAL_FIELDS:
            raise sp.GraphError(
                "Some sources are token files and others are not. Pass the tokenizer for their text, or "
                'text_field="input_ids" if they have tokens too.'
            )
        return documents.pack(
            length,
            method=method,
            pad_id=pad_id,
            mix=train,
            labels=labels,
            shift_labels=shift_labels,
            multiple_of=multiple_of,
            source_id=None if weights is None else len(have_token_files) - 1,
        )

    return mixed(rows_of, urls, weights, train=train).batch(batch_size, drop_last).collate()
