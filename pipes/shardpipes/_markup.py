"""Building HTML in which all text is escaped, and tables of plain text.

The HTML has no script or style sheet, and suits any notebook theme.
"""

from __future__ import annotations

import html
import reprlib
from collections.abc import Iterable, Sequence

from shardpipes._errors import printable, shown

BLUE, ORANGE, GREEN = "#3b82f6", "#f59e0b", "#22c55e"
LINE = "1px solid rgba(128,128,128,.35)"
FONT = "font:13px/1.4 system-ui,sans-serif"


class Html(str):
    """A string that is already markup, unlike any other string, which is escaped wherever it is put."""


class Brief(reprlib.Repr):
    """Shortens the text of a value. Secrets in its strings are hidden first, as a cut would split them."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(shown(x), level)


def tag(name: str, *children: object, **attributes: object) -> Html:
    """Return an HTML element, with hyphens in place of the underscores in its attributes' names."""
    named = "".join(f' {k.replace("_", "-")}="{html.escape(str(v))}"' for k, v in attributes.items())
    return Html(f"<{name}{named}>" if name == "img" else f"<{name}{named}>{joined(children)}</{name}>")


def joined(children: Iterable[object]) -> Html:
    """Concatenate the children, escaping those that are not `Html`."""
    parts = (child if isinstance(child, Html) else html.escape(printable(str(child))) for child in children)
    return Html("".join(parts))


def page(*children: object) -> str:
    """Wrap the children in the outermost element of a notebook's output.

    Its classes keep notebooks from typesetting the text between dollar signs as mathematics.
    """
    return str(tag("div", *children, **{"class": "shardpipes mathjax_ignore tex2jax_ignore"}, style=FONT))


def table(headings: Sequence[object], rows: Iterable[Sequence[object]], numeric: Sequence[int] = ()) -> Html:
    """Return an HTML table, in which the columns whose indexes are in `numeric` are aligned on the right."""

    def line(kind: str, cells: Sequence[object]) -> Html:
        style = f"padding:3px 10px;border-bottom:{LINE};vertical-align:top;text-align:"
        sides = ["right" if column in numeric else "left" for column in range(len(cells))]
        aligned = [tag(kind, cell, style=style + side) for cell, side in zip(cells, sides, strict=True)]
        return tag("tr", *aligned, style="background:none")

    head = tag("thead", line("th", headings))
    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("table", head, body, style=f"border-collapse:collapse;color:inherit;{FONT}")


def text_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[int] = ()) -> str:
    """Return a table as text, with the columns whose indexes are in `numeric` aligned on the right."""
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def padded(cell: str, column: int) -> str:
        return cell.rjust(widths[column]) if column in numeric else cell.ljust(widths[column])

    return "\n".join("  ".join(map(padded, line, range(len(line)))).rstrip() for line in lines)


def size(count: float) -> str:
    """Return a number of bytes as text, in decimal units."""
    for unit in ("bytes", "KB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def clipped(text: str, most: int) -> str:
    """Shorten the text to at most `most` characters, ending in an ellipsis if it was cut."""
    return text if len(text) <= most else text[: most - 1] + "…"
