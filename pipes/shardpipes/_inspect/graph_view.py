"""A graph as text and as a drawing."""

from __future__ import annotations

import os
import reprlib
from functools import partial
from typing import Any, NamedTuple

from shardpipes._errors import printable, shown
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.rewrite import inputs_of
from shardpipes._inspect.markup import BLUE, ORANGE, Html, clipped, page, size, tag
from shardpipes._plan.program import ItemStage

_LONGEST = 64
_LETTER, _HEIGHT, _GAP, _MARGIN = 7.3, 28, 14, 10


def as_text(pipe: Pipe) -> str:
    lines = _lines(pipe)
    width = max(len(call) for call, _ in lines)
    return "\n".join(f"{call:{width}}  # {place}" if place else call for call, place in lines)


def _lines(pipe: Pipe) -> list[tuple[str, str]]:
    name, arguments = _call(pipe)
    if not (inputs := inputs_of(pipe)):
        return [(f"{name}({arguments})", _place(pipe))]
    others = [(f"    {call}", place) for other in inputs[1:] for call, place in _lines(other)]
    if not others:
        return [*_lines(inputs[0]), (f"  .{name}({arguments})", _place(pipe))]
    return [*_lines(inputs[0]), (f"  .{name}(", _place(pipe)), *others, (f"  {arguments})", "")]


def _place(pipe: Pipe) -> str:
    return "workers" if isinstance(pipe._stage, ItemStage) else "planner"


def _call(pipe: Pipe) -> tuple[str, str]:
    name = pipe._label.partition("(")[0]
    if (recipe := pipe._recipe) is None:
        return name, printable(_source(pipe))
    arguments = [_argument(value) for value in recipe.args if not isinstance(value, Pipe)]
    arguments += [
        f"{key}={_argument(value)}" for key, value in recipe.kwargs.items() if not _usual(pipe, key, value)
    ]
    name = name if name == recipe.name else f"{name}: {recipe.name}"
    return name, printable(clipped(", ".join(arguments), _LONGEST))


def _usual(pipe: Pipe, key: str, value: Any) -> bool:
    """Named graphs pass on every option, and the defaults among them would hide the rest."""
    assert pipe._recipe is not None
    defaults = getattr(Pipe, pipe._recipe.name).__wrapped__.__kwdefaults__ or {}
    return key in defaults and type(value) is type(defaults[key]) and value == defaults[key]


def _argument(value: Any) -> str:
    while isinstance(value, partial):
        value = value.func
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_argument(part)}" for key, part in value.items()) + "}"
    return repr(shown(os.fspath(value))) if isinstance(value, str | os.PathLike) else reprlib.repr(value)


def _source(pipe: Pipe) -> str:
    if not (shards := getattr(pipe._stage, "shards", None)):
        return type(items).__name__ if (items := getattr(pipe._stage, "items", None)) is not None else ""
    first = shown(shards[0].url)
    facts = [
        repr(first if len(first) <= 30 else "…" + first[-29:])
        + f" and {len(shards) - 1:,} more" * (len(shards) > 1)
    ]
    if all(shard.size is not None for shard in shards):
        facts.append(size(sum(shard.size for shard in shards)))
    if pipe._info.counted:
        facts.append(f"{sum(shard.samples for shard in shards):,} samples")
    return ", ".join(facts)


class _Box(NamedTuple):
    pipe: Pipe
    column: int
    row: int
    inputs: list[_Box]

    def walk(self) -> list[_Box]:
        return [*(box for source in self.inputs for box in source.walk()), self]


def _laid_out(pipe: Pipe, column: int, row: int) -> _Box:
    """Rows count up from the output. Each input has columns of its own."""
    inputs: list[_Box] = []
    for source in inputs_of(pipe):
        free = max(box.column for box in inputs[-1].walk()) + 1 if inputs else column
        inputs.append(_laid_out(source, free, row + 1))
    return _Box(pipe, column, row, inputs)


def as_html(pipe: Pipe) -> str:
    boxes = _laid_out(pipe, 0, 0).walk()
    rows, columns = max(box.row for box in boxes) + 1, max(box.column for box in boxes) + 1
    width = round(_LETTER * (max(len("".join(_call(box.pipe))) for box in boxes) + 11)) + 2 * _MARGIN

    def corner(box: _Box) -> tuple[int, int]:
        return 1 + box.column * (width + _GAP), 1 + (rows - 1 - box.row) * (_HEIGHT + _GAP)

    shapes: list[Html] = []
    for box in boxes:
        x, y = corner(box)
        for source in box.inputs:
            left, top = corner(source)
            route = f"M{left + 24} {top + _HEIGHT}v{_GAP / 2}H{x + 24}V{y}m-4 -5l4 5l4 -5"
            shapes.append(tag("path", d=route, fill="none", stroke="currentColor", opacity=0.55))
        (name, arguments), place = _call(box.pipe), _place(box.pipe)
        colour = ORANGE if place == "workers" else BLUE
        shapes += [
            tag(
                "rect",
                x=x,
                y=y,
                width=width,
                height=_HEIGHT,
                rx=6,
                fill=colour,
                fill_opacity=0.14,
                stroke=colour,
            ),
            tag("text", tag("tspan", name, font_weight="bold"), f"({arguments})", x=x + _MARGIN, y=y + 18),
            tag("text", place, x=x + width - _MARGIN, y=y + 18, text_anchor="end", opacity=0.65),
        ]
    extent = columns * (width + _GAP) - _GAP + 2, rows * (_HEIGHT + _GAP) - _GAP + 2
    style = "max-width:100%;height:auto;font:12px ui-monospace,Menlo,Consolas,monospace"
    frame = {"width": extent[0], "height": extent[1], "viewBox": "0 0 {} {}".format(*extent)}
    return page(
        tag(
            "svg",
            *shapes,
            **frame,
            fill="currentColor",
            style=style,
            role="img",
            aria_label="The pipe's graph",
        )
    )


Pipe.__repr__ = as_text  # type: ignore[assignment,method-assign]
Pipe._repr_html_ = as_html  # type: ignore[attr-defined]
