"""Documents, tokenized and packed into rows for a language model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

import shardpipes as sp
from shardgraphs._shared import Weights, columns_for, mixed, with_decoded
from shardgraphs._tokens import batch_call, checked_call, ended, tokens_in, usable

_TEXTS_A_CALL = 64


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
    text_field: str = "txt;text",
    json_key: str | None = None,
    drop_last: bool = False,
    labels: bool = False,
    weights: Weights = None,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of packed rows: a dict of int64 `input_ids`, `position_ids` and `document_ids`, N×length.

    Args:
        tokenizer: A tokenizer of tokenizers, transformers, tiktoken or fastokens, or a model's name or
            folder. Its settings for truncation and padding are ignored. A function from a text to its tokens
            works too, but is slower. By default the tokens are the text's UTF-8 bytes.
        method: How documents are fitted into rows, as for the `pack` stage.
        eos_id: A token to end each document with, unless the tokenizer has ended it so.
        json_key: Decode the text field as JSON, and take the text from this key.
        labels: Add `labels` for a causal language model, and `cu_seqlens` and `max_seqlen` for attention.
        weights: The share of the tokens for each source. `urls` is then a list of sources, or both are dicts
            with the sources' names. For training, each source is repeated for ever.
        **reading: Any other option goes to the `samples` graph.
    """
    tokenizer = usable(tokenizer)
    tokenize_many = batch_call(tokenizer)
    if tokenizer is not None and tokenize_many is None and not callable(tokenizer):
        raise sp.GraphError(f"tokenizer must be a tokenizer, its name, or a function: {tokenizer!r:.40}")
    reading = {"columns": columns_for(text_field)} | reading
    paths = (f"{name.strip()}.{json_key}" for name in text_field.split(";"))
    path = text_field if json_key is None else ";".join(paths)

    def rows_of(source: Any) -> sp.Pipe:
        pipe = sp.graph("samples", source, train=train, on_error=on_error, **reading)
        codec = "txt" if json_key is None else "json"
        pipe = with_decoded(pipe, {text_field: codec}, on_error, reading)
        pipe = pipe.to_tuple(path, expect=["text"], on_error=on_error)
        if tokenize_many is None:
            pipe = pipe.map(partial(_tokenize, tokenizer, eos_id), on_error=on_error)
        else:
            pipe = pipe.map(_text, seed=False)
            pipe = pipe.map_batches(
                partial(_tokenize_many, tokenize_many, eos_id), _TEXTS_A_CALL, on_error=on_error
            )
        if labels:
            pipe = pipe.map(_with_labels, seed=False)
        fields = {"labels": -100} if labels else None
        return pipe.pack(length, method=method, pad_id=pad_id, fields=fields, mix=train)

    return mixed(rows_of, urls, weights, train=train).batch(batch_size, drop_last).collate()


def _with_labels(tokens: Any) -> dict[str, Any]:
    return {"input_ids": tokens, "labels": tokens}


def _tokenize(tokenizer: Callable[[str], Any] | None, eos_id: int | None, fields: tuple[str]) -> Any:
    if tokenizer is None:
        return ended(np.frombuffer(fields[0].encode(), np.uint8), eos_id)
    return tokens_in(checked_call(tokenizer, fields[0]), eos_id)


def _text(fields: tuple[str]) -> str:
    return fields[0]


def _tokenize_many(tokenize: Callable[[list[str]], Any], eos_id: int | None, texts: list[str]) -> list[Any]:
    return [tokens_in(result, eos_id) for result in tokenize(texts)]
