"""Finding where the rows are in a stretch of text that starts between two of them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

_BLANK = re.compile(rb"(\xef\xbb\xbf)?[ \t\r\n]*")
_MAY_START_BLANK = np.isin(np.arange(256), list(b" \t\r\n\xef"))
ARRAY_START = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*")
_COMMA, _ARRAY_END = re.compile(rb"\s*,\s*"), re.compile(rb"\s*\]\s*")
_STEP = 1 << 20
"""Braces are looked for in so many bytes at a time, since each one takes some 40 bytes while it is judged."""


class Stretch(NamedTuple):
    data: bytes
    newlines: NDArray[np.intp]
    """The offsets of the bytes that end its lines."""
    is_first: bool
    is_last: bool


class Spans(NamedTuple):
    """The rows that are complete within a stretch."""

    starts: NDArray[np.intp]
    ends: NDArray[np.intp]
    used: int
    """How many bytes are done with. The next stretch starts there."""
    problem: str | None = None
    """What is wrong at the end of those bytes, if no row can be found beyond them."""


Splitter: TypeAlias = Callable[[Stretch], Spans]


def split_lines(stretch: Stretch) -> Spans:
    """A row is a line that is not blank."""
    data, ends, _, is_last = stretch
    if is_last and len(data) > (ends[-1] + 1 if len(ends) else 0):
        ends = np.append(ends, len(data))
    starts = np.concatenate([[0], ends + 1])
    used, starts = min(int(starts[-1]), len(data)), starts[:-1]
    suspects = _MAY_START_BLANK[np.frombuffer(data, np.uint8)[starts]].nonzero()[0].tolist()
    blank = [line for line in suspects if _BLANK.fullmatch(data, starts[line], ends[line])]
    return (
        Spans(np.delete(starts, blank), np.delete(ends, blank), used) if blank else Spans(starts, ends, used)
    )


def split_array(stretch: Stretch) -> Spans:
    """A row is an object in a JSON array, which ends where the braces outside strings are balanced again."""
    data, _, is_first, is_last = stretch
    starts, ends = _outer_objects(data)
    used = 0
    for count, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        is_opening = is_first and not count
        if not (ARRAY_START if is_opening else _COMMA).fullmatch(data, used, start):
            problem = "the JSON array holds something other than objects."
            if _after_array(data, used, is_opening=is_opening) is not None:
                problem = (
                    "the JSON array ends, and another array or an object follows it. A file must be one "
                    "array, or have one object on each line."
                )
            return Spans(starts[:count], ends[:count], used, problem)
        used = end
    is_cut = is_last and _after_array(data, used, is_opening=is_first and not used) != len(data)
    problem = "the JSON array does not go on with an object, nor end. It is cut short, or has a stray comma."
    return Spans(starts, ends, used, problem if is_cut else None)


def _after_array(data: bytes, at: int, *, is_opening: bool) -> int | None:
    """Return the offset of what follows the array, if it has no more elements from `at` on."""
    opening = ARRAY_START.match(data) if is_opening else None
    closing = _ARRAY_END.match(data, opening.end() if opening else at)
    return closing.end() if closing else None


def _outer_objects(data: bytes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return where the complete objects that lie within no other start, and where they end."""
    unescaped = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    starts, ends, quotes_before, depth = [np.arange(0)], [np.arange(0)], 0, 0
    for at in range(0, len(data), _STEP):
        piece = unescaped[at : at + _STEP]
        quotes = (piece == ord('"')).nonzero()[0]
        braces = ((piece == ord("{")) | (piece == ord("}"))).nonzero()[0]
        braces = braces[quotes.searchsorted(braces) % 2 == quotes_before % 2]
        opens = piece[braces] == ord("{")
        depths = np.where(opens, 1, -1).cumsum() + depth
        starts.append(braces[opens & (depths == 1)] + at)
        ends.append(braces[~opens & (depths == 0)] + at + 1)
        quotes_before, depth = quotes_before + len(quotes), depths[-1] if len(depths) else depth
    count = sum(map(len, ends))
    return np.concatenate(starts)[:count], np.concatenate(ends)
