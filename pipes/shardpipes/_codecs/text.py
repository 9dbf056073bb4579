"""Decoding text, JSON and class numbers, as editors on any system save them."""

from __future__ import annotations

import codecs
import json
from typing import Any

from shardpipes._codecs.json_values import DEEPEST, check_nesting, too_deep

# UTF-32 first: its little-endian mark starts with UTF-16's.
_BOM_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BOMS = tuple(bom for bom, _ in _BOM_ENCODINGS)


def decode_text(data: bytes, encoding: str = "utf-8") -> str:
    """Decode text. A byte-order mark takes precedence over `encoding`."""
    if data.startswith(_BOMS):
        encoding = next(name for bom, name in _BOM_ENCODINGS if data.startswith(bom))
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start} is not {encoding}. Name the encoding, as in encoding='cp1252'."
        ) from None


def decode_json(data: bytes, encoding: str = "utf-8") -> Any:
    try:
        value = json.loads(decode_text(data, encoding))
    except RecursionError:
        raise too_deep() from None
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 20]
        found = f"found {rest!r}" if rest else "the text ends"
        raise json.JSONDecodeError(f"{error.msg}, but {found}", error.doc, error.pos) from None
    if len(data) > 2 * DEEPEST:  # a shorter text cannot nest so deeply
        check_nesting([value])
    return value


def decode_class(data: bytes, encoding: str = "utf-8") -> int:
    if data.isdigit():
        return int(data)
    text = decode_text(data, encoding)
    try:
        return int(text)
    except ValueError:
        raise ValueError(
            f"{text[:40]!r} is not a whole number. For other values name a codec for this field, "
            "in a pipe of your own, with decode(fields={its name: 'txt'})."
        ) from None


def decode_classes(column: list[bytes]) -> list[int] | None:
    """Decode many class numbers at once, or return `None` unless all of them are plain digits."""
    return list(map(int, column)) if all(map(bytes.isdigit, column)) else None
