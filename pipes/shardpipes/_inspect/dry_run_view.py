"""The result of a dry run: what each rank gets, and how well that is mixed."""

from __future__ import annotations

from itertools import chain, groupby, zip_longest

import numpy as np
from numpy.typing import NDArray

from shardpipes._markup import BLUE, Html, page, table, tag, text_table
from shardpipes._model.keyed_random import draws

_HEADINGS = "Rank", "Samples", "Steps", "Padding", "Dropped"
_NUMERIC_COLUMNS = 1, 2, 3, 4
_LEAST_WINDOW = 32
_STRETCH = 1000
_MOST_COLUMNS, _MOST_ROWS = 96, 32
_PLOT_SIZE = 480, 160


class DryRun:
    """The result of `pipe.dry_run`, which prints as a table, and in a notebook also plots the mixing.

    Attributes:
        ranks: For each rank, a dict of its `samples`, its `steps`, how many of those are `padding`, and how
            many further steps were `dropped`.
        mixing: The effective number of shards, exp(entropy), in a global batch of at least 32 samples.
        best_mixing: What `mixing` would be after a uniform shuffle of the epoch.
        mixing_within: The same for stretches of 1,000 neighbouring samples of a file, in place of shards.
        best_mixing_within: What that would be after a uniform shuffle.
    """

    def __init__(self, shards: list[list[list[tuple[int, int]]]], uneven: str) -> None:
        """Summarise `shards[rank][step]`, which has each sample's place in the listing and in its shard."""
        lengths = [len(steps) for steps in shards]
        common = {"pad": max(lengths), "drop": min(lengths)}.get(uneven)
        self.ranks = []
        for steps in shards:
            taken = len(steps) if common is None else common
            samples = sum(map(len, steps[:taken]))
            padding, dropped = max(taken - len(steps), 0), max(len(steps) - taken, 0)
            self.ranks.append({"samples": samples, "steps": taken, "padding": padding, "dropped": dropped})
        together = zip_longest(*(steps[:common] for steps in shards), fillvalue=())
        self._order, places = np.fromiter(chain.from_iterable(chain.from_iterable(together)), (np.int64, 2)).T
        stretches = (self._order << 32) + places // _STRETCH
        window = max(sum(len(steps[0]) for steps in shards if steps), _LEAST_WINDOW)
        self.mixing = _effective_shards(self._order, window)
        uniform = np.argsort(draws(0, 0, len(self._order)))
        self.best_mixing = _effective_shards(self._order[uniform], window)
        self.mixing_within = _effective_shards(stretches, window)
        self.best_mixing_within = _effective_shards(stretches[uniform], window)

    def __repr__(self) -> str:
        return f"{text_table(_HEADINGS, self._rows(), _NUMERIC_COLUMNS)}\n\n{self._summary()}"

    def _repr_html_(self) -> str:
        summary = tag("div", self._summary(), style="margin:8px 0;max-width:560px")
        plot = self._plot() if self._order.any() else ""
        return page(table(_HEADINGS, self._rows(), _NUMERIC_COLUMNS), summary, plot)

    def _rows(self) -> list[list[str]]:
        """Return the rows of the table, in which neighbouring ranks with the same figures share a row."""
        rows, first = [], 0
        for figures, alike in groupby(self.ranks):
            last = first + len(list(alike)) - 1
            label = f"{first} to {last}" if last > first else f"{first}"
            rows.append([label, *(f"{figure:,}" for figure in figures.values())])
            first = last + 1
        return rows

    def _summary(self) -> str:
        sentences = [f"{len(self._order):,} samples in all."]
        if self._order.any():
            sentences.append(
                f"A global batch draws on {self.mixing:.1f} shards in effect, and after a uniform shuffle it "
                f"would draw on {self.best_mixing:.1f}."
            )
        if self.best_mixing_within > self.best_mixing:
            sentences.append(
                f"Within the files, it draws on {self.mixing_within:.1f} stretches of {_STRETCH:,} samples, "
                f"where a uniform shuffle would give {self.best_mixing_within:.1f}."
            )
        if self.mixing < 0.8 * self.best_mixing or self.mixing_within < 0.5 * self.best_mixing_within:
            sentences.append("To mix more, raise the reader's interleave and the shuffle buffer.")
        return " ".join(sentences)

    def _plot(self) -> Html:
        """Draw a heat map of when in the epoch each shard's samples come."""
        samples, shards = len(self._order), int(self._order.max()) + 1
        columns, rows = min(_MOST_COLUMNS, samples), min(_MOST_ROWS, shards)
        extent = [(0, samples), (0, shards)]
        counts, _, _ = np.histogram2d(np.arange(samples), self._order, (columns, rows), extent)
        width, height = _PLOT_SIZE
        cell_width, cell_height = width / columns, height / rows
        cells = [
            tag(
                "rect",
                x=f"{20 + x * cell_width:.1f}",
                y=f"{height - (y + 1) * cell_height:.1f}",
                width=f"{cell_width:.1f}",
                height=f"{cell_height:.1f}",
                opacity=f"{(counts[x, y] / counts.max()) ** 0.5:.2f}",
            )
            for x, y in zip(*counts.nonzero(), strict=True)
        ]
        return tag(
            "svg",
            tag("g", *cells, fill=BLUE, shape_rendering="crispEdges"),
            tag("rect", x=20, width=width, height=height, fill="none", stroke="currentColor", opacity=0.4),
            tag("text", "the epoch, from start to end", x=20 + width / 2, y=height + 16),
            tag("text", "shard", transform=f"translate(12 {height / 2}) rotate(-90)"),
            width=width + 22,
            height=height + 22,
            fill="currentColor",
            text_anchor="middle",
            role="img",
            aria_label="When each shard's samples come. An even colour is a good mix.",
        )


def _effective_shards(order: NDArray[np.int64], window: int) -> float:
    """Return the mean of exp(entropy) of the shards in a window of samples, over at most 2,000 windows."""
    entropies = []
    starts = range(0, max(len(order) - window + 1, min(len(order), 1)), window)
    for start in starts[:: len(starts) // 2000 + 1]:
        _, counts = np.unique(order[start : start + window], return_counts=True)
        shares = counts / min(window, len(order))
        entropies.append(-(shares * np.log(shares)).sum())
    return float(np.exp(entropies).mean()) if entropies else 0.0
