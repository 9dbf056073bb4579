"""Tokenizing a text so that the tokens of any span of it can be found."""

from __future__ import annotations

import re
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from shardgraphs._chat.marks import Span
from shardgraphs._tokens import BatchCall, batch_call

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES_OF_LETTERS = dict(enumerate((byte for byte in range(256) if byte not in _VISIBLE), 256))
"""A byte-level vocabulary writes a visible byte as itself, and the others as the letters from 256 on."""


class Tokenized(NamedTuple):
    ids: NDArray[np.int64]
    spans: list[Span]
    """For each span of the text that was asked for, the tokens that overlap it."""


class SpanTokenizer:
    """A tokenizer is a quarter quicker if it need not work out its tokens' offsets.

    Where the tokens spell the text exactly, their lengths give the offsets. Only a tokenizer that changes
    the text, as by adding a space, is asked for them.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._ids_of = tokenizer, cast(BatchCall, batch_call(tokenizer.backend_tokenizer))

    def __call__(self, text: str, spans: list[Span]) -> Tokenized:
        edges = [edge for span in spans for edge in span]
        if self._keeps_text and (spelled := self._spelled(text)) is not None:
            ids, starts, ends = spelled
            edges = edges if text.isascii() else _in_bytes(text, edges)
        else:
            options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
            encoded = self._tokenizer(text, **options)
            ids = np.array(encoded["input_ids"], np.int64)
            starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        firsts, stops = (
            ends.searchsorted(edges[::2], "right").tolist(),
            starts.searchsorted(edges[1::2]).tolist(),
        )
        found = zip(spans, firsts, stops, strict=True)
        return Tokenized(
            ids, [(first, stop if start < end else first) for (start, end), first, stop in found]
        )

    def _spelled(self, text: str) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]] | None:
        """Return the tokens with their offsets in bytes, if they spell the text."""
        backend, (lengths, first_bytes) = self._tokenizer.backend_tokenizer, self._vocabulary
        if backend.encode_special_tokens:  # an earlier call of the user's may have left this set
            return None
        [ids] = self._ids_of([text], add_special_tokens=False)
        sizes = lengths.take(ids, mode="clip")  # a token may have been added since, and then fails the check
        data, ends = np.frombuffer(text.encode(), np.uint8), sizes.cumsum()
        starts, expected = ends - sizes, first_bytes.take(ids, mode="clip")
        # This also shows that no setting for truncation or padding has been applied.
        is_spelled = ends[-1:].tolist() == [len(data)] and data.take(starts).tobytes() == expected.tobytes()
        return (ids, starts, ends) if is_spelled else None

    @cached_property
    def _keeps_text(self) -> bool:
        text = "Tried" + "".join(self._tokenizer.all_special_tokens[:1]) + "\nonce."
        usual, spelled = self._tokenizer.encode(text, add_special_tokens=False), self._spelled(text)
        return spelled is not None and spelled[0].tolist() == usual

    @cached_property
    def _vocabulary(self) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        """The number of bytes of each token, and the first of them."""
        numbers, added = self._tokenizer.get_vocab(), self._tokenizer.get_added_vocab()
        pieces = [b"?"] * (max(numbers.values()) + 1)
        is_byte_level = "Ġ" in numbers and "▁" not in numbers
        for token, number in numbers.items():
            pieces[number] = (token.encode() if token in added else _bytes_of(token, is_byte_level)) or b"?"
        return np.array(list(map(len, pieces))), np.array([piece[0] for piece in pieces], np.uint8)


def _bytes_of(token: str, is_byte_level: bool) -> bytes:
    if is_byte_level:
        return token.translate(_BYTES_OF_LETTERS).encode("latin-1", "replace")
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


def _in_bytes(text: str, positions: list[int]) -> list[int]:
    """Return the positions of characters as offsets in UTF-8."""
    ordered = sorted({0, *positions})
    sizes = (len(text[start:end].encode()) for start, end in pairwise(ordered))
    offsets = dict(zip(ordered, accumulate(sizes, initial=0), strict=True))
    return [offsets[position] for position in positions]
