"""Calling any tokenizer so that a document keeps all its tokens, and gains none but one end token."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

import shardpipes as sp


def without_limits(tokenizer: Any) -> Any:
    """Return a tokenizer, or a method of one, that neither truncates nor pads. The user's stays as it is.

    A `tokenizer.json` stores both settings. transformers ignores them, but clears them when it is called.
    """
    owner = getattr(tokenizer, "__self__", tokenizer)
    backend = _backend(owner)
    if not hasattr(backend, "no_truncation") or not (backend.truncation or backend.padding):
        return tokenizer
    own = _backend(copied := copy.deepcopy(owner))
    own.no_truncation()
    own.no_padding()
    if getattr(backend, "encode_special_tokens", False):  # a copy loses this setting
        own.encode_special_tokens = True
    return copied if owner is tokenizer else getattr(copied, tokenizer.__name__)


def _backend(tokenizer: Any) -> Any:
    return getattr(tokenizer, "backend_tokenizer", tokenizer)


def batch_call(tokenizer: Any) -> Callable[[list[str]], Any] | None:
    """The tokenizer's function for a list of texts, if it has one that gives each text its usual tokens."""
    if hasattr(tokenizer, "encode_batch_fast"):  # this call does not work out the offsets of the tokens
        return partial(_encodings, tokenizer)
    is_fast = getattr(tokenizer, "is_fast", False) and callable(tokenizer)
    return partial(_input_ids, tokenizer) if is_fast else None


def _encodings(tokenizer: Any, texts: list[str]) -> Any:
    return tokenizer.encode_batch_fast(texts)


def _input_ids(tokenizer: Any, texts: list[str]) -> Any:
    """A document that is longer than the model's context is packed in parts, so it needs no warning."""
    return tokenizer(texts, verbose=False)["input_ids"]


def checked_call(tokenize: Callable[[str], Any], text: str) -> Any:
    """Call a function, which may hide a tokenizer that has settings. An `Encoding` shows their effect."""
    result = tokenize(text)
    if hasattr(result, "overflowing") and (result.overflowing or 0 in result.attention_mask):
        raise sp.SampleError(
            "the tokenizer has truncated or padded this document. Pass the tokenizer itself in place of a "
            "function, or call its no_truncation() and no_padding() first."
        )
    return result


def tokens_in(result: Any, eos_id: int | None) -> Any:
    """Return the tokens in a tokenizer's result as an array that ends in `eos_id`, if there is one."""
    tokens = np.asarray(
        result["input_ids"] if isinstance(result, Mapping) else getattr(result, "ids", result)
    )
    if tokens.size and tokens.dtype.kind not in "iu":
        raise TypeError(f"the tokenizer must give whole numbers, not {result!r:.60}")
    return tokens if tokens.size and tokens.flat[-1] == eos_id else ended(tokens, eos_id)


def ended(tokens: Any, eos_id: int | None) -> Any:
    return tokens if eos_id is None else np.append(tokens.astype(np.int64), eos_id)
