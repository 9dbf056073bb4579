"""Where the tokens of a document are, so that rows can be planned without looking at any token.

A *place* is a plain tuple of a store, the number of the first token in it, the count of tokens, and the code
of their type. The store is that of a token file, the `JoinedDocuments` that a worker has left in shared
memory, or an array. Only a file needs the code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._formats.tokens.dtypes import DTYPES, WIDTHS
from shardpipes._io.stores import read_each
from shardpipes._model.item import Form, Move

Tokens: TypeAlias = NDArray[Any]
"""If a document has further fields, this is a structured array that has those too."""
Place: TypeAlias = tuple[Any, int, int, int]


class Checked(NamedTuple):
    """A document that `pack` has already made an array of."""

    tokens: Tokens


class JoinedDocuments(NamedTuple):
    """The value of a chunk that feeds `pack`."""

    tokens: Tokens
    lengths: list[int]

    def each(self) -> Iterator[Checked]:
        return (Checked(self.tokens[a:b]) for a, b in pairwise(accumulate(self.lengths, initial=0)))


@dataclass(eq=False)
class ChunkTokens:
    """The store of such a chunk. It is unpacked once in each process, and only if it is read."""

    form: Form | None
    data: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkTokens, (self.form, self.data)

    @cached_property
    def tokens(self) -> Tokens:
        joined: JoinedDocuments = self.data if self.form is None else self.form.borrow(None, self.data)  # type: ignore[attr-defined]
        return joined.tokens


def part_at(place: Place, start: int, most: int) -> Place:
    """An array is cut at once, or a long document would be sent to a worker with each of its rows."""
    store, first, count, code = place
    count = min(count - start, most)
    if type(store) is np.ndarray:
        return store[first + start : first + start + count], 0, count, code
    return store, first + start, count, code


def tokens_at(places: Sequence[Place]) -> list[Tokens]:
    if not any(codes := [place[3] for place in places]):
        return [(s if type(s) is np.ndarray else s.tokens)[at : at + count] for s, at, count, _ in places]
    if not all(codes):
        return [tokens_at([place])[0] for place in places]
    numbers: dict[Any, int] = {}
    rows = [(numbers.setdefault(s, len(numbers)), at * (w := WIDTHS[c]), n * w) for s, at, n, c in places]
    found = read_each(list(numbers), *np.array(rows).T)
    return list(map(np.frombuffer, found, map(DTYPES.__getitem__, codes)))


def moved(place: Place, move: Move) -> Place:
    """Return the place of the same tokens for another machine."""
    store, first, count, code = place
    if not code:
        return tokens_at([place])[0], 0, count, code
    return move(store, [(first * WIDTHS[code], count * WIDTHS[code])]), first, count, code
