"""Finding where the rows are in a stretch of text that starts between two of them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

_BLANK = re.compile(rb"(\xef\xbb\xbf)?[ \t\r]*")
_MAY_START_BLANK = np.isin(np.arange(256), list(b" \t\r\n\xef"))
ARRAY_START = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*")
_COMMA, _ARRAY_END = re.compile(rb"\s*,\s*"), re.compile(rb"\s*\]\s*")


class Stretch(NamedTuple):
    data: bytes
    newlines: NDArray[np.intp]
    """The offsets of its line feeds."""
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
    """A row is a line that is not blank. Only a line feed ends a line, so U+2028 and the like do not."""
    data, ends, _, is_last = stretch
    if is_last and data and not data.endswith(b"\n"):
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
    unescaped = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    braces = ((unescaped == ord("{")) | (unescaped == ord("}"))).nonzero()[0]
    braces = braces[(unescaped == ord('"')).nonzero()[0].searchsorted(braces) % 2 == 0]
    opens = unescaped[braces] == ord("{")
    depths = np.where(opens, 1, -1).cumsum()
    ends = braces[~opens & (depths == 0)] + 1
    starts, used = braces[opens & (depths == 1)][: len(ends)], 0
    for count, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=False)):
        if not (ARRAY_START if is_first and not count else _COMMA).fullmatch(data, used, start):
            return Spans(
                starts[:count], ends[:count], used, "the JSON array holds something other than objects."
            )
        used = end
    opening = ARRAY_START.match(data) if is_first and not used else None
    is_cut = is_last and not _ARRAY_END.fullmatch(data, opening.end() if opening else used)
    problem = "the JSON array does not go on with an object, nor end. Perhaps the file is cut short."
    return Spans(starts, ends[: len(starts)], used, problem if is_cut else None)
