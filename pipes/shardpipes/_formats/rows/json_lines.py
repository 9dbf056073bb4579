"""JSON Lines as a `RowFormat`. A file that is named `.json` may also be one array of objects."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from shardpipes._formats.rows.row_format import Rows
from shardpipes._formats.rows.splitters import ARRAY_START, Splitter, split_array, split_lines
from shardpipes._formats.rows.text import Bookmark, LinesFormat
from shardpipes._formats.shard_format import COMPRESSED, file_name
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

    def is_listed_from_folders(self, url: str) -> bool:
        """A plain `.json` file in a folder is usually metadata. Corpora such as C4 are named `.json.gz`."""
        return self.has_own_extension(url) and not url.lower().endswith(".json")

    def objection_to(self, start: bytes) -> str | None:
        return None

    def _splitter(self, shard: Shard, start: Bookmark, data: bytes) -> Splitter:
        # A bookmark in an array lies just after an object, and so ahead of a comma or of the array's end.
        is_array = re.match(rb"\s*[,\]]", data) if start.offset else ARRAY_START.match(data)
        return split_array if is_array and _MAY_BE_AN_ARRAY.fullmatch(file_name(shard.url)) else split_lines

    def _parse(self, lines: list[bytes]) -> Rows:
        rows = None
        if self.encoding == "utf-8":
            with suppress(
                ValueError
            ):  # msgspec is several times quicker, but refuses NaN and explains little
                rows = list(map(_decode_object, lines))
        rows = rows or [_parse_object(self._text(line)) for line in lines]
        return (
            [{name: _as_array(value) for name, value in row.items()} for row in rows] if self.arrays else rows
        )


def _parse_object(text: str) -> dict[str, Any]:
    try:
        row = json.loads(text)
    except json.JSONDecodeError as error:
        rest = text[error.pos : error.pos + 20].strip()
        found = f"where it has {rest!r}" if rest else "where it ends"
        raise ValueError(
            f"it is not JSON ({error.msg.removesuffix(' at')}) at character {error.pos + 1}, {found}."
        ) from None
    if not isinstance(row, dict):
        raise ValueError(f"it is a {type(row).__name__}, and not a JSON object with fields.")
    return row


def _as_array(value: Any) -> Any:
    return (
        np.array(value) if type(value) is list and value and set(map(type, value)) <= {int, float} else value
    )
