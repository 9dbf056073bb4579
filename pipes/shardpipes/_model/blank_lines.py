"""The lines of a text that its rows are on, which `zip` needs in order to check its pairs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np


class BlankLines:
    """How many blank lines come ahead of each row of one file. Only the rows where that changes are kept."""

    def __init__(self) -> None:
        self._rows, self._counts = [-1], [0]

    def ahead_of(self, row: int) -> int:
        return self._counts[bisect_right(self._rows, row) - 1]

    def note(self, rows: Sequence[int], lines: Sequence[int]) -> None:
        """Take in some ascending rows with their lines, which count from 1."""
        counts = np.subtract(lines, rows) - 1
        for at in np.diff(counts, prepend=-1).nonzero()[0].tolist():
            if self.ahead_of(rows[at]) != counts[at]:
                self._rows.insert(place := bisect_right(self._rows, rows[at]), rows[at])
                self._counts.insert(place, int(counts[at]))
