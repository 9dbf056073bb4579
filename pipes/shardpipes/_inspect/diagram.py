"""Drawing a tree of boxes as SVG, with the sources at the top and the output at the bottom."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from shardpipes._markup import BLUE, GREEN, ORANGE, Html, tag

# In pixels: a letter's width, a box's height, what each note adds to that, and the spaces around.
_LETTER, _HEIGHT, _NOTE_HEIGHT, _GAP, _MARGIN = 7.3, 28, 16, 14, 10
_COLOURS = {"planner": BLUE, "workers": ORANGE, "trainer": GREEN}
_STYLE = "max-width:100%;height:auto;font:12px ui-monospace,Menlo,Consolas,monospace"


@dataclass(eq=False)
class Box:
    name: str
    detail: str
    """It follows the name on the same line."""
    site: str
    """Where it runs, which decides its colour."""
    inputs: Sequence[Box]
    notes: Sequence[str] = ()

    @property
    def height(self) -> int:
        return _HEIGHT + _NOTE_HEIGHT * len(self.notes)


def diagram(root: Box, description: str) -> Html:
    cells = _cells(root, 0, 0)
    letters = max(max([len(box.name + box.detail) + 9, *map(len, box.notes)]) for box in cells)
    width = round(_LETTER * letters) + 2 * _MARGIN
    rows = range(max(row for _, row in cells.values()) + 1)
    heights = [max(box.height for box, cell in cells.items() if cell[1] == row) + _GAP for row in rows]
    tops = list(accumulate(reversed(heights), initial=1))[-2::-1]
    corners = {box: (1 + column * (width + _GAP), tops[row]) for box, (column, row) in cells.items()}
    shapes = [shape for box in cells for shape in _shapes(box, corners, width)]
    extent = max(x for x, _ in corners.values()) + width + 1, sum(heights) - _GAP + 2
    frame = {"width": extent[0], "height": extent[1], "viewBox": "0 0 {} {}".format(*extent)}
    return tag("svg", *shapes, **frame, fill="currentColor", style=_STYLE, role="img", aria_label=description)


def _cells(box: Box, column: int, row: int) -> dict[Box, tuple[int, int]]:
    """The column and row of each box. Rows count up from the output, and each input has its own columns."""
    cells: dict[Box, tuple[int, int]] = {}
    for source in box.inputs:
        cells |= _cells(source, max((used + 1 for used, _ in cells.values()), default=column), row + 1)
    return cells | {box: (column, row)}


def _shapes(box: Box, corners: dict[Box, tuple[int, int]], width: int) -> Iterator[Html]:
    """A box with its texts, and the arrows that lead to it."""
    x, y = corners[box]
    for source in box.inputs:
        left, top = corners[source]
        route = f"M{left + 24} {top + source.height}V{y - _GAP / 2}H{x + 24}V{y}m-4 -5l4 5l4 -5"
        yield tag("path", d=route, fill="none", stroke="currentColor", opacity=0.55)
    colours = {"fill": _COLOURS[box.site], "stroke": _COLOURS[box.site]}
    yield tag("rect", x=x, y=y, width=width, height=box.height, rx=6, fill_opacity=0.14, **colours)
    yield tag("text", tag("tspan", box.name, font_weight="bold"), box.detail, x=x + _MARGIN, y=y + 18)
    yield tag("text", box.site, x=x + width - _MARGIN, y=y + 18, text_anchor="end", opacity=0.65)
    for line, note in enumerate(box.notes, 1):
        yield tag("text", note, x=x + _MARGIN, y=y + 18 + line * _NOTE_HEIGHT, opacity=0.8)
