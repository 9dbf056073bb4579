"""Calling any tokenizer so that a document keeps all its tokens, and gains none but one end token."""

from __future__ import annotations

import copy
import importlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import shardpipes as sp

BatchCall: TypeAlias = Callable[..., Iterable[Any]]
"""It takes a list of texts. That of tokenizers also takes `add_special_tokens`."""


def usable(tokenizer: Any) -> Any:
    """Return a tokenizer, or a method of one, that neither truncates nor pads. The user's stays as it is.

    A `tokenizer.json` stores both settings. transformers ignores them, but clears them when it is called.
    """
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _loaded(tokenizer)
    owner = getattr(tokenizer, "__self__", tokenizer)
    # From tokenizers 1 on, only a compiled tokenizer encodes, and each call can turn both settings off.
    if hasattr(tokenizer, "compile") and hasattr(tokenizer, "to_str"):
        return tokenizer.compile()
    if hasattr(owner, "decode_stream") and getattr(tokenizer, "__name__", "") == "encode":
        return owner
    backend = _backend(owner)
    if not hasattr(backend, "no_truncation") or not (backend.truncation or backend.padding):
        return tokenizer
    if hasattr(owner, "encode_batch_flat"):  # that of fastokens cannot be copied
        raise sp.GraphError(
            "The tokenizer truncates or pads. Call its no_truncation() and no_padding() first."
        )
    own = _backend(copied := copy.deepcopy(owner))
    own.no_truncation()
    own.no_padding()
    if getattr(backend, "encode_special_tokens", False):  # a copy loses this setting
        own.encode_special_tokens = True
    return copied if owner is tokenizer else getattr(copied, tokenizer.__name__)


def _loaded(name: str | os.PathLike[str]) -> Any:
    path = Path(name).expanduser()
    try:
        tokenizer = importlib.import_module("tokenizers").Tokenizer
        if not path.exists():
            return tokenizer.from_pretrained(os.fspath(name))
        return tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
    except Exception as error:
        raise sp.GraphError(
            f"The tokenizer {os.fspath(name)!r} cannot be loaded ({error}). Install tokenizers, and name a "
            "tokenizer.json, a folder that has one, or a model on the Hugging Face Hub."
        ) from error


def _backend(tokenizer: Any) -> Any:
    return getattr(tokenizer, "backend_tokenizer", tokenizer)


def batch_call(tokenizer: Any) -> BatchCall | None:
    """Return a function for a list of texts, if the tokenizer is of a library that has a quick one."""
    if getattr(tokenizer, "is_fast", False) and callable(tokenizer):
        return partial(_input_ids, tokenizer)
    by_method = {
        "encode_batch_fast": _encodings,
        "decode_stream": _compiled_ids,
        "encode_to_numpy": _tiktoken_ids,
        "encode_batch_flat": _fastokens_ids,
    }
    return next(
        (partial(call, tokenizer) for name, call in by_method.items() if hasattr(tokenizer, name)), None
    )


def _encodings(tokenizer: Any, texts: list[str], **options: bool) -> Any:
    """This call of tokenizers 0.x does not work out the offsets of the tokens."""
    encodings = tokenizer.encode_batch_fast(texts, **options)
    return [np.fromiter(encoding.ids, np.int64, len(encoding)) for encoding in encodings]


def _input_ids(tokenizer: Any, texts: list[str]) -> Any:
    """A document that is longer than the model's context is packed in parts, so it needs no warning."""
    return tokenizer(texts, verbose=False)["input_ids"]


def _compiled_ids(tokenizer: Any, texts: list[str], **options: bool) -> Any:
    """tokenizers 1 does not read the variable by which each worker is kept to one thread."""
    library, threads = importlib.import_module("tokenizers"), os.environ.get("RAYON_NUM_THREADS")
    if threads == "1" and library.get_max_threads() > 1:
        library.set_max_threads(1)
    encodings = tokenizer.encode_batch(texts, padding=None, truncation=None, **options)
    return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]


def _tiktoken_ids(tokenizer: Any, texts: list[str]) -> Any:
    """Its call for a list only adds threads to this one. The text of a special token stays text."""
    return [tokenizer.encode_to_numpy(text, disallowed_special=()) for text in texts]


def _fastokens_ids(tokenizer: Any, texts: list[str]) -> Any:
    ids, offsets = tokenizer.encode_batch_flat(texts)
    return np.split(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")[1:-1])


def checked_call(tokenize: Callable[[str], Any], text: str) -> Any:
    """Call a function, which may hide a tokenizer that has settings. An `Encoding` shows their effect."""
    result = tokenize(text)
    if getattr(result, "overflowing", None) or (
        hasattr(result, "ids") and 0 in getattr(result, "attention_mask", ())
    ):
        raise sp.SampleError(
            "the tokenizer has truncated or padded this document. Pass the tokenizer itself in place of a "
            "function, or call its no_truncation() and no_padding() first."
        )
    return result


def tokens_in(result: Any, eos_id: int | None) -> Any:
    """Return the tokens in a tokenizer's result as an array that ends in `eos_id`, if there is one."""
    if type(result) is not np.ndarray:
        result = result["input_ids"] if isinstance(result, Mapping) else getattr(result, "ids", result)
    tokens = np.asarray(result)
    if tokens.size and tokens.dtype.kind not in "iu":
        raise TypeError(f"the tokenizer must give whole numbers, not {result!r:.60}")
    return tokens if tokens.size and tokens.flat[-1] == eos_id else ended(tokens, eos_id)


def all_ended(results: Iterable[Any], eos_id: int | None) -> list[Any]:
    """Do the same for the results of a batch call, with one copy for all of them."""
    documents = [one if type(one) is np.ndarray else tokens_in(one, None) for one in results]
    if eos_id is None:
        return documents
    end, parts, stops = np.array([eos_id]), list[Any](), [0]
    for tokens in documents:
        lacks_end = not (length := len(tokens)) or tokens.item(-1) != eos_id
        parts += (tokens, end) if lacks_end else (tokens,)
        stops.append(stops[-1] + length + lacks_end)
    out = np.empty(stops[-1], np.int32 if abs(eos_id) < 2**31 else np.int64)
    joined = np.concatenate(parts, out=out, casting="unsafe")
    return [joined[start:stop] for start, stop in pairwise(stops)]


def ended(tokens: Any, eos_id: int | None) -> Any:
    if eos_id is None:
        return tokens
    longer = np.empty(tokens.size + 1, np.int64)
    longer[:-1], longer[-1] = tokens.ravel(), eos_id
    return longer


def end_token_of(name: str, tokenizer: Any) -> int | None:
    """Look for the token that ends a text in the settings that a model keeps beside its `tokenizer.json`."""
    token = _settings(name, "tokenizer_config.json").get("eos_token")
    if token := token.get("content") if isinstance(token, dict) else token:
        return tokenizer.token_to_id(token)  # type: ignore[no-any-return]
    number = _settings(name, "config.json").get("eos_token_id")
    return number if isinstance(number, int) else None


def _settings(name: str, file: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    with suppress(OSError, ValueError):  # the Hub's errors are of these kinds too
        if path.exists():
            return dict(json.loads(((path if path.is_dir() else path.parent) / file).read_bytes()))
        downloaded = importlib.import_module("huggingface_hub").hf_hub_download(name, file)
        return dict(json.loads(Path(downloaded).read_bytes()))
    return {}
