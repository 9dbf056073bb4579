"""JSON Lines as a `RowFormat`. A file that is named `.json` may also be one array of objects."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET

from shardpipes._codecs.json_values import as_array, check_nesting, too_deep
from shardpipes._formats.rows.row_format import Rows
from shardpipes._formats.rows.splitters import ARRAY_START, Splitter, split_array, split_lines
from shardpipes._formats.rows.text import Bookmark, LinesFormat
from shardpipes._formats.shard_format import COMPRESSED, file_name
from shardpipes._io.thread_pool import ThreadPool
from shardpipes._io.urls import Shard

_NAME = re.compile(rf"(?is)[^.].*\.(jsonl?|ndjson)({COMPRESSED})?")
_MAY_BE_AN_ARRAY = re.compile(rf"(?is).*\.json({COMPRESSED})?")
_decode_object = msgspec.json.Decoder(dict).decode


@dataclass(frozen=True, kw_only=True)
class JsonLinesFormat(LinesFormat):
    stage_name = "load_jsonl"
    extension = ".jsonl"

    def has_own_extension(self, url: str) -> bool:
        return _NAME.fullmatch(file_name(url)) is not None

    def objection_to(self, start: bytes) -> str | None:
        return None

    def _splitter(self, shard: Shard, start: Bookmark, data: bytes) -> Splitter:
        # A bookmark in an array lies just after an object, and so ahead of a comma or of the array's end.
        is_array = re.match(rb"\s*[,\]]", data) if start.offset else ARRAY_START.match(data)
        return split_array if is_array and _MAY_BE_AN_ARRAY.fullmatch(file_name(shard.url)) else split_lines

    def _parse(self, lines: list[bytes]) -> Rows:
        try:
            rows = self._parse_chosen(lines)
        except RecursionError:
            # A field that is left out has no limit but the parser's, which must not depend on the caller.
            parsing = ThreadPool(1).submit(partial(self._parse_chosen, lines))
            if isinstance(parsing.exception(), RecursionError):
                raise too_deep() from None
            rows = parsing.result()
        if isinstance(rows, list):
            if self.arrays:
                rows = [{name: as_array(value) for name, value in row.items()} for row in rows]
            check_nesting(list(chain.from_iterable(map(dict.values, rows))))
        else:
            if self.arrays:
                rows = {name: list(map(as_array, column)) for name, column in rows.items()}
            check_nesting(list(chain.from_iterable(rows.values())))
        return rows

    def _parse_chosen(self, lines: list[bytes]) -> Rows:
        if self.columns is None:
            return list(map(self._parse_row, lines))
        if (columns := self._parse_columns(lines)) is not None:
            return columns
        # Each line must have the result that it has alone, for which only chosen fields are checked.
        if len(lines) > 1:
            raise ValueError("the lines must be parsed one by one")
        row = self._parse_row(lines[0])
        return [{name: row[name] for name in self.chosen_columns(row)}]

    def _parse_columns(self, lines: list[bytes]) -> dict[str, list[Any]] | None:
        """Parse lines that all have the same chosen fields, without making a dict for each."""
        names, texts = self.named_columns, lines if self.encoding == "utf-8" else map(self._text, lines)
        with suppress(ValueError):
            rows = list(map(_decoder_of(names), texts))
            found = {name: list(map(attrgetter(f"_{at}"), rows)) for at, name in enumerate(names)}
            found = {name: column for name, column in found.items() if column.count(UNSET) < len(column)}
            if self.chosen_columns(found) and not any(UNSET in column for column in found.values()):
                return found
        return None

    def _parse_row(self, line: bytes) -> dict[str, Any]:
        """msgspec is several times quicker than `json`, but it refuses NaN and explains little."""
        try:
            return _decode_object(line if self.encoding == "utf-8" else self._text(line))
        except ValueError:
            return _parse_object(self._text(line))


@cache
def _decoder_of(names: tuple[str, ...]) -> Callable[[bytes | str], Any]:
    """Return a function that parses these fields of an object, into the attributes `_0`, `_1` and so on."""
    renamed = {f"_{at}": name for at, name in enumerate(names)}
    row = msgspec.defstruct("Row", [(field, Any, UNSET) for field in renamed], rename=renamed, gc=False)
    return msgspec.json.Decoder(row).decode


def _parse_object(text: str) -> dict[str, Any]:
    try:
        row = json.loads(text)
    except json.JSONDecodeError as error:
        if text.strip() in ("{", "["):
            raise ValueError(
                "it starts JSON that goes on over several lines. Each row must be on one line, unless the "
                "file is named .json and is one array of objects."
            ) from None
        rest = text[error.pos : error.pos + 20].strip()
        found = f"where it has {rest!r}" if rest else "where it ends"
        raise ValueError(
            f"it is not JSON ({error.msg.removesuffix(' at')}) at character {error.pos + 1}, {found}."
        ) from None
    if not isinstance(row, dict):
        raise ValueError(f"it is a {type(row).__name__}, and not a JSON object with fields.")
    return row
