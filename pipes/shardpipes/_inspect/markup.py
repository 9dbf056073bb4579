"""HTML in which text stays text. It has no script or style sheet, and suits any theme."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from shardpipes._errors import printable

BLUE, ORANGE, GREEN = "#3b82f6", "#f59e0b", "#22c55e"
LINE = "1px solid rgba(128,128,128,.35)"
FONT = "font:13px/1.4 system-ui,sans-serif"


class Html(str):
    """Markup. Any other string is escaped wherever it is put."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    named = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items()
    )
    return Html(f"<{name}{named}>" if name == "img" else f"<{name}{named}>{joined(children)}</{name}>")


def joined(children: Iterable[object]) -> Html:
    return Html("".join(child if isinstance(child, Html) else _escaped(str(child)) for child in children))


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def page(*children: object) -> str:
    """The classes keep notebooks from typesetting what stands between dollar signs."""
    return str(tag("div", *children, **{"class": "shardpipes mathjax_ignore tex2jax_ignore"}, style=FONT))


def table(headings: Sequence[object], rows: Iterable[Sequence[object]], numeric: Sequence[int] = ()) -> Html:
    """`numeric` are the columns to align on the right."""

    def line(kind: str, cells: Sequence[object]) -> Html:
        style = f"padding:3px 10px;border-bottom:{LINE};vertical-align:top;text-align:"
        aligned = [
            tag(kind, cell, style=style + ("right" if index in numeric else "left"))
            for index, cell in enumerate(cells)
        ]
        return tag("tr", *aligned, style="background:none")

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag(
        "table",
        tag("thead", line("th", headings)),
        body,
        style=f"border-collapse:collapse;color:inherit;{FONT}",
    )


def text_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[int] = ()) -> str:
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            (cell.rjust if index in numeric else cell.ljust)(widths[index]) for index, cell in enumerate(line)
        ).rstrip()
        for line in lines
    )


def size(count: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
