"""A loader's statistics as a table."""

from __future__ import annotations

from typing import Any

from shardpipes._errors import printable
from shardpipes._markup import BLUE, ORANGE, page, size, table, tag, text_table

_HEADINGS = "Stage", "Runs in", "Items", "Seconds", "Items/s", "Skipped"
_NUMERIC_COLUMNS = 2, 3, 4, 5


class Profile(dict[str, Any]):
    """The result of `loader.stats()`, which is a dict of plain values that prints and displays as a table."""

    def __repr__(self) -> str:
        stages = text_table(_HEADINGS, self._rows(), _NUMERIC_COLUMNS)
        return "\n".join([stages, "", *self._totals(), printable(self["advice"])])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Make IPython print the table, where it would otherwise print a dict."""
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        longest = max([stage["seconds"] for stage in self["stages"]], default=0) or 1
        rows = []
        for stage, row in zip(self["stages"], self._rows(), strict=True):
            colour = ORANGE if stage["runs_in"] == "workers" else BLUE
            width = 140 * stage["seconds"] / longest
            bar = tag("div", style=f"margin-top:4px;height:10px;width:{width:.0f}px;background:{colour}")
            rows.append([*row, bar])
        return page(
            table([*_HEADINGS, ""], rows, _NUMERIC_COLUMNS),
            *(tag("div", line, style="opacity:.75;margin-top:4px") for line in self._totals()),
            tag("div", self["advice"], style="font-weight:600;margin-top:6px;max-width:680px"),
        )

    def _rows(self) -> list[list[str]]:
        return [
            [
                stage["stage"],
                stage["runs_in"],
                f"{stage['items']:,}" if stage["items"] else "",
                f"{stage['seconds']:.3f}",
                f"{stage['items_per_second']:,.0f}" if stage["items_per_second"] else "",
                f"{stage['skipped']:,}" if stage["skipped"] else "",
            ]
            for stage in self["stages"]
        ]

    def _totals(self) -> list[str]:
        return [
            f"{self['items']:,} items in {self['seconds']:.2f} s, {self['padding']:,} of them padding. The "
            f"consumer waited {self['wait_seconds']:.2f} s, {self['first_wait_seconds']:.2f} s of that for "
            "the first.",
            f"{size(self['bytes_read'])} read, {size(self['bytes_downloaded'])} downloaded, "
            f"{self['retries']:,} retries, {self['store_wait_seconds']:.2f} s of waiting for shards.",
            *(f"Fallback: {printable(fallback)}" for fallback in self.get("fallbacks", ())),
        ]
