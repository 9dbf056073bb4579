"""Which rows of a file a rank reads, in a form that lets the others be passed over unread."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from shardpipes._formats.rows.row_format import RowRange, Selection
from shardpipes._model.ledger import Flags
from shardpipes._model.shard_slice import Section, ShardSlice


def selection_of(part: ShardSlice, count: int | None, skipped: int) -> Selection:
    """Select the rows of a slice, less its first `skipped`. `count` is the file's number of rows, if known.

    Whoever has the last row reads to the end of the file, and so notices if the count is wrong.
    """
    if part.is_whole:
        return RowRange(skipped)
    if count is None:
        return _Chosen(part.choices() or repeat(True), skipped)
    least, most, units, stride = part.share or (0, 0, 0, 0)
    if (units, stride, part.pick, part.given) == (count, 1, None, None):
        return RowRange(least + skipped, None if most == count else most)
    return _Flagged(part.flags(count), skipped)


class InSection:
    """The rows of a whole file that a selection from one of its sections stands for."""

    def __init__(self, selection: Selection, section: Section, count: int) -> None:
        self._selection, self._start, self._count = selection, section.start, count
        self.first = section.start + selection.first
        is_to_the_end = selection.stop is None and section.start + count == section.total
        self.stop = (
            None if is_to_the_end else section.start + (count if selection.stop is None else selection.stop)
        )

    def among(self, start: int, stop: int) -> NDArray[np.intp]:
        start, stop = (min(max(row - self._start, 0), self._count) for row in (start, stop))
        return self._selection.among(start, stop) + self._start


class _Flagged:
    def __init__(self, flags: Flags, skipped: int) -> None:
        numbers = flags.nonzero()[0][skipped:]
        self._flags = flags
        self.first = int(numbers[0]) if len(numbers) else len(flags)
        self.stop = int(numbers[-1]) + 1 if len(numbers) and not flags[-1] else None

    def among(self, start: int, stop: int) -> NDArray[np.intp]:
        start = max(start, self.first)
        return self._flags[start:stop].nonzero()[0] + start


class _Chosen:
    first = 0
    stop: int | None = None

    def __init__(self, choices: Iterator[bool], skipped: int) -> None:
        self._choices, self._to_skip = choices, skipped

    def among(self, start: int, stop: int) -> NDArray[np.intp]:
        numbers = np.fromiter(self._choices, bool, stop - start).nonzero()[0] + start
        rest, self._to_skip = numbers[self._to_skip :], max(self._to_skip - len(numbers), 0)
        return rest
