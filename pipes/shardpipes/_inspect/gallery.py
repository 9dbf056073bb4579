"""Showing a pipe's first items as a gallery or a table."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

from PIL import Image

from shardpipes._codecs.audio import Audio
from shardpipes._errors import SampleError, shown
from shardpipes._graph.checks import whole_number
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.registry import builtin
from shardpipes._inspect.media import media
from shardpipes._inspect.overlays import annotated
from shardpipes._markup import LINE, Brief, Html, clipped, page, size, table, tag
from shardpipes._model.item import Origin
from shardpipes._model.origins import samples_in
from shardpipes._order.batch import rows_of

_MOST_ITEMS, _MOST_BATCHES, _MOST_ROWS, _MOST_FIELDS = 100, 8, 16, 24
_LONGEST_TEXT = 300
_LONG_BYTES = re.compile(r"""\b(b(['"])(?:\\.|(?!\2)[^\\]){80})(?:\\.|(?!\2)[^\\])++\2""")
"""Matches a bytes literal of more than 80 characters, and captures its start and its quote."""
_SHARD_NAME = re.compile(r"""(['"])((?:(?:\w+::)*[\w+]+://|pipe:)(?:\\.|(?!\1)[^\\])*+)\1""")
"""Matches the literal of a URL or a command, such as an item of `list_shards`."""

_Cells: TypeAlias = dict[str, tuple[Html | None, str]]
"""For each field of an item, its picture or audio player if it has one, and its caption."""

_brief = Brief()
_brief.maxstring = _brief.maxother = 80
_brief.maxdict = _brief.maxlist = 8


@builtin
def peek(pipe: Pipe, n: int = 1) -> list[Any]:
    """Return the first `n` items, in a list that a notebook shows as a gallery or a table."""
    items, iterator = Peek(), iter(pipe)
    items.origins = []
    getattr(iterator, "use_up_nothing", bool)()
    for value in islice(iterator, whole_number("peek", "n", n)):
        items.append(value)
        items.origins.append(getattr(iterator, "origin", None))
    items.batched = info_of(pipe).batched
    return items


class Peek(list[Any]):
    """The result of `pipe.peek`, a list that displays as HTML, and prints no long bytes or secrets."""

    batched = False
    origins: Sequence[Origin] = ()
    """Where each item came from, so that its key can be shown although it no longer has that field."""

    def __repr__(self) -> str:
        text = _LONG_BYTES.sub(r"\1…\2", super().__repr__())
        return _SHARD_NAME.sub(lambda name: name[1] + shown(name[2].replace(r"\'", "'")) + name[1], text)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Make IPython use `repr`, where it would otherwise print a plain list."""
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        origins = self.origins if len(self.origins) == len(self) else [None] * len(self)
        if not self.batched:
            return page(_items_html(self, origins, _MOST_ITEMS))
        batches = [_batch_html(at, batch, origins[at]) for at, batch in enumerate(self[:_MOST_BATCHES])]
        return page(*batches, _more_note(len(self) - _MOST_BATCHES, "batches"))


def _batch_html(number: int, batch: Any, origin: Origin) -> Html:
    """Show a batch as a title with the types and shapes of its fields, followed by its first rows."""
    shapes = [f"{name}: {_describe_type(value)}" for name, value in _fields(batch).items()]
    try:
        rows = rows_of(batch)
    except SampleError:  # a collate function may give anything
        rows = [batch]
    title = tag("div", tag("b", f"Batch {number}"), "  " + ", ".join(shapes), style="margin:8px 0 4px")
    is_for_rows = origin is not None and type(origin) is not tuple and len(origin) == len(rows)
    return tag(
        "div", title, _items_html(rows, list(origin) if is_for_rows else [None] * len(rows), _MOST_ROWS)
    )


def _items_html(items: list[Any], origins: Sequence[Origin], most: int) -> Html:
    """Show at most `most` items, as cards if any has a picture, and otherwise as a table."""
    rows = list(map(_cells, items[:most], origins))
    if not rows:
        return tag("div", "No items.")
    if any((picture or "").startswith("<img") for row in rows for picture, _ in row.values()):
        body = tag("div", *map(_card, rows), style="display:flex;flex-wrap:wrap;gap:8px")
    else:
        names = list({name: None for row in rows for name in row})
        cells = [[row.get(name, (None, "")) for name in names] for row in rows]
        lines = [[tag("div", player or "", tag("div", text)) for player, text in row] for row in cells]
        body = table(names, lines)
    return tag("div", body, _more_note(len(items) - most, "items"))


def _cells(item: Any, origin: Origin) -> _Cells:
    fields = _fields(item)
    keys = [] if origin is None else [key for url, key, *_ in samples_in(origin) if url and key]
    if keys and "__key__" not in fields:
        fields = {"__key__": ", ".join(dict.fromkeys(keys)), **fields}
    pictures = fields | annotated(fields)
    return {name: (media(pictures[name]), _caption(name, value)) for name, value in fields.items()}


def _card(row: _Cells) -> Html:
    pictures = [tag("div", element) for element, _ in row.values() if element]
    lines = [tag("div", tag("span", f"{name} ", style="opacity:.6"), text) for name, (_, text) in row.items()]
    text_style = "font-size:11px;overflow-wrap:anywhere;width:0;min-width:max(100%,128px)"
    card_style = f"border:{LINE};border-radius:6px;padding:6px;min-width:128px"
    return tag("div", *pictures, tag("div", *lines, style=text_style), style=card_style)


def _more_note(count: int, what: str) -> Html:
    """Say how many items or batches are not shown, if there are any."""
    return tag("div", f"And {count:,} more {what}." if count > 0 else "", style="opacity:.6")


def _fields(item: Any) -> dict[str, Any]:
    """Return the first fields of a mapping or a tuple by name, and any other item as a single field."""
    if isinstance(item, Mapping):
        return {str(name): value for name, value in islice(item.items(), _MOST_FIELDS)}
    if isinstance(item, tuple) and not isinstance(item, Audio):
        names = getattr(item, "_fields", [f"[{index}]" for index in range(len(item))])
        return dict(islice(zip(names, item, strict=True), _MOST_FIELDS))
    return {"value": item}


def _describe_type(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{str(value.dtype).removeprefix('torch.')} {'×'.join(map(str, value.shape))}".strip()
    return f"list of {len(value)}" if isinstance(value, list) else type(value).__name__


def _caption(name: str, value: Any) -> str:
    """Return a short text for the value of the field `name`."""
    if isinstance(value, str):
        text = shown(value)
        return clipped(text.rpartition("/")[2] if name == "__url__" else text, _LONGEST_TEXT)
    if isinstance(value, bytes):
        readable = len(value) <= _LONGEST_TEXT and value.decode(errors="replace").split()
        plain = readable and all(word.isprintable() and "\ufffd" not in word for word in readable)
        return f"b{value.decode()!r}" if plain else size(len(value))
    if isinstance(value, Image.Image):
        return f"PIL {value.mode} {value.width}×{value.height}"
    if isinstance(value, Audio):
        return f"{_describe_type(value.samples)} at {value.rate} Hz"
    if hasattr(value, "shape") and hasattr(value, "tolist") and not getattr(value, "is_meta", False):
        if not value.ndim:
            return repr(value.tolist())
        if value.ndim > 1 or not len(value):
            return _describe_type(value)
        start = ", ".join(f"{x:.3g}" if isinstance(x, float) else repr(x) for x in value[:8].tolist())
        return f"{_describe_type(value)} [{start}{', …' if len(value) > 8 else ''}]"
    return clipped(_brief.repr(value), _LONGEST_TEXT)
