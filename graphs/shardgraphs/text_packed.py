"""Documents, tokenized and packed into rows for a language model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

import shardpipes as sp
from shardgraphs._shared import columns_for, with_decoded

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
    weights: Sequence[float] | Mapping[str, float] | None = None,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of packed rows: a dict of int64 `input_ids`, `position_ids` and `document_ids`, N×length.

    Args:
        tokenizer: A function from a text to its tokens, or to a result with `input_ids` or `ids`. A
            `tokenizers.Tokenizer`, or a fast tokenizer of transformers, is given many texts at a time, which
            is quicker. By default the tokens are the text's UTF-8 bytes.
        method: How documents are fitted into rows, as for the `pack` stage.
        eos_id: A token to end each document with.
        json_key: Decode the text field as JSON, and take the text from this key.
        labels: Add `labels` for a causal language model, and `cu_seqlens` and `max_seqlen` for attention.
        weights: The share of the tokens for each source. `urls` is then a list of sources, or both are dicts
            with the sources' names. For training, each source is repeated for ever.
        **reading: Any other option goes to the `samples` graph.
    """
    tokenize_many = _batch_call(tokenizer)
    if tokenizer is not None and tokenize_many is None and not callable(tokenizer):
        raise sp.GraphError(f"tokenizer must be a function, such as a tokenizer's encode: {tokenizer!r:.40}")
    reading = {"columns": columns_for(text_field)} | reading

    def rows_of(source: Any) -> sp.Pipe:
        pipe = sp.graph("samples", source, train=train, on_error=on_error, **reading)
        codec = "txt" if json_key is None else "json"
        pipe = with_decoded(pipe, {text_field: codec}, on_error, reading)
        pipe = pipe.to_tuple(text_field, on_error=on_error)
        if tokenize_many is None:
            pipe = pipe.map(partial(_tokenize, tokenizer, json_key, eos_id), on_error=on_error)
        else:
            pipe = pipe.map(partial(_text, json_key), on_error=on_error, seed=False)
            pipe = pipe.map_batches(
                partial(_tokenize_many, tokenize_many, eos_id), _TEXTS_A_CALL, on_error=on_error
            )
        if labels:
            pipe = pipe.map(_with_labels, seed=False)
        return pipe.pack(length, method=method, pad_id=pad_id, fields={"labels": -100} if labels else None)

    if weights is None and not isinstance(urls, Mapping):
        return rows_of(urls).batch(batch_size, drop_last).collate()
    first, *others = (
        rows_of(source).cycle() if train else rows_of(source) for source in _sources(urls, weights)
    )
    return first.mux(*others, weights=weights).batch(batch_size, drop_last).collate()


def _sources(urls: Any, weights: Sequence[float] | Mapping[str, float] | None) -> list[Any]:
    """Return the sources in the order of their weights."""
    if isinstance(urls, Mapping) and isinstance(weights, Mapping) and urls and urls.keys() == weights.keys():
        return [urls[name] for name in weights]
    if isinstance(urls, list | tuple) and urls and not isinstance(weights, Mapping):
        return list(urls)
    raise sp.GraphError(
        "Give a list of sources with a list of weights, or two dicts that have the same names."
    )


def _with_labels(tokens: Any) -> dict[str, Any]:
    return {"input_ids": tokens, "labels": tokens}


def _batch_call(tokenizer: Any) -> Callable[[list[str]], Any] | None:
    """The tokenizer's function for a list of texts, if it has one that gives each text its usual tokens."""
    if hasattr(tokenizer, "encode_batch_fast"):  # this call does not work out the offsets of the tokens
        if tokenizer.padding is not None:
            raise sp.GraphError("the tokenizer pads, and packed rows need none. Call its no_padding() first.")
        return partial(_encodings, tokenizer)
    return (
        partial(_input_ids, tokenizer)
        if getattr(tokenizer, "is_fast", False) and callable(tokenizer)
        else None
    )


def _encodings(tokenizer: Any, texts: list[str]) -> Any:
    return tokenizer.encode_batch_fast(texts)


def _input_ids(tokenizer: Any, texts: list[str]) -> Any:
    return tokenizer(texts)["input_ids"]


def _tokenize(
    tokenizer: Callable[[str], Any] | None, json_key: str | None, eos_id: int | None, fields: tuple[Any]
) -> Any:
    text = _text(json_key, fields)
    return _tokens(np.frombuffer(text.encode(), np.uint8) if tokenizer is None else tokenizer(text), eos_id)


def _tokenize_many(tokenize: Callable[[list[str]], Any], eos_id: int | None, texts: list[str]) -> list[Any]:
    return [_tokens(found, eos_id) for found in tokenize(texts)]


def _text(json_key: str | None, fields: tuple[Any]) -> str:
    text = fields[0] if json_key is None else fields[0][json_key]
    if not isinstance(text, str):
        raise TypeError(
            f"{'the field' if json_key is None else repr(json_key)} holds {text!r:.40}, which is not text"
        )
    return text


def _tokens(found: Any, eos_id: int | None) -> Any:
    tokens = np.asarray(found["input_ids"] if isinstance(found, Mapping) else getattr(found, "ids", found))
    if tokens.size and tokens.dtype.kind not in "iu":
        raise TypeError(f"the tokenizer must give whole numbers, not {found!r:.60}")
    return tokens if eos_id is None else np.append(tokens.astype(np.int64), eos_id)
