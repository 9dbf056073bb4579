"""Documents as tokens, whether they are stored as text or as tokens."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import shardpipes as sp
from shardgraphs._shared import columns_for, with_decoded
from shardgraphs._tokens import BatchCall, all_ended, batch_call, checked_call, ended, tokens_in, usable

USUAL_FIELDS = "txt;text"
_IDS, _LABELS = ((name, f"{name}.npy", f"{name}.json") for name in ("input_ids", "labels"))
_TEXTS_A_CALL = 128


def tokenized(
    urls: Any,
    *,
    tokenizer: Any = None,
    train: bool = True,
    eos_id: int | None = None,
    text_field: str = USUAL_FIELDS,
    json_key: str | None = None,
    labels: bool = False,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Each document's tokens, for `pack`: an array, or a dict that has them as `input_ids`.

    Args:
        tokenizer: A tokenizer of tokenizers, transformers, tiktoken or fastokens, or a model's name or
            folder. Its settings for truncation and padding are ignored. A function from a text to its tokens
            works too, but is slower. With none, token files and a field `input_ids` are taken as they are,
            and a text's tokens are its UTF-8 bytes.
        eos_id: A token to end each document with, unless it ends so already. Token files stay as they are,
            and flat ones are divided into documents at this token.
        json_key: Decode the text field as JSON, and take the text from this key.
        labels: Keep the field `labels` of documents that have it beside `input_ids`.
        **reading: Any other option goes to the `samples` graph.
    """
    tokenizer = usable(tokenizer)
    tokenize_many = batch_call(tokenizer)
    if tokenizer is not None and tokenize_many is None and not callable(tokenizer):
        raise sp.GraphError(f"tokenizer must be a tokenizer, its name, or a function: {tokenizer!r:.40}")
    finds_ids = tokenizer is None and (text_field, json_key) == (USUAL_FIELDS, None)
    paths = (f"{name.strip()}.{json_key}" for name in text_field.split(";"))
    path = text_field if json_key is None else ";".join(paths)
    stored = ";".join([*_IDS, *(_LABELS if labels else ()), text_field])
    columns = columns_for(stored if finds_ids else text_field)
    defaults: dict[str, Any] = {"columns": columns, "arrays": tokenizer is None}
    reading = defaults | reading
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, eos_id=eos_id, **reading)
    if sp.describe(pipe).has_token_files:
        return pipe
    if finds_ids:
        pipe = pipe.decode(only=stored, encoding=reading.get("encoding", "utf-8"), on_error=on_error)
        return pipe.map(partial(_ids_or_bytes, eos_id, labels), seed=False, on_error=on_error)
    pipe = with_decoded(pipe, {text_field: "txt" if json_key is None else "json"}, on_error, reading)
    if tokenizer is None:
        pipe = pipe.to_tuple(path, expect=[None], on_error=on_error)
        return pipe.map(partial(_as_stored, eos_id, path), seed=False, on_error=on_error)
    pipe = pipe.to_tuple(path, expect=["text"], on_error=on_error)
    if tokenize_many is None:
        return pipe.map(partial(_tokenize, tokenizer, eos_id), on_error=on_error)
    pipe = pipe.map(_text, seed=False)  # the draws of a later map depend on how many come ahead of it
    return pipe.map_batches(partial(_tokenize_many, tokenize_many, eos_id), _TEXTS_A_CALL, on_error=on_error)


def _ids_or_bytes(eos_id: int | None, keeps_labels: bool, sample: dict[str, Any]) -> Any:
    if (field := next(filter(sample.__contains__, (*_IDS, *USUAL_FIELDS.split(";"))), None)) is None:
        present = [name for name in sample if not name.startswith("__")]
        advice = ' For keys with dots, pass key="last_dot".' * any(name.endswith(".txt") for name in present)
        problem = f"the sample has no such field. Its fields are {present}.{advice}"
        raise sp.SampleError(problem, field=USUAL_FIELDS)
    if field not in _IDS:
        return _as_stored(eos_id, field, (sample[field],))
    whole = tokens_in(tokens := _whole_numbers(sample[field], field, "a list of tokens"), eos_id)
    if not keeps_labels:
        return whole
    field = next(filter(sample.__contains__, _LABELS), field)
    labels = _whole_numbers(sample[field], field, "a list of labels")
    return {"input_ids": whole, "labels": np.concatenate([labels, whole[len(tokens) :]])}


def _as_stored(eos_id: int | None, field: str, values: tuple[Any]) -> Any:
    if not isinstance(value := values[0], str):
        return tokens_in(_whole_numbers(value, field, "text or a list of tokens"), eos_id)
    whole_characters = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return ended(np.frombuffer(whole_characters.encode(), np.uint8), eos_id)


def _whole_numbers(value: Any, field: str, wanted: str) -> Any:
    with suppress(ValueError, TypeError):
        if (numbers := np.asarray(value)).ndim == 1 and (numbers.dtype.kind in "iu" or not numbers.size):
            return numbers.astype(np.int64, copy=False)
    raise sp.SampleError(f"it must be {wanted}, not {value!r:.40}.", field=field)


def _tokenize(tokenizer: Callable[[str], Any], eos_id: int | None, fields: tuple[str]) -> Any:
    return tokens_in(checked_call(tokenizer, fields[0]), eos_id)


def _text(fields: tuple[str]) -> str:
    return fields[0]


def _tokenize_many(tokenize: BatchCall, eos_id: int | None, texts: list[str]) -> list[Any]:
    return all_ended(tokenize(texts), eos_id)
