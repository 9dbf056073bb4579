"""Files that are stored in a column, as the Hugging Face Hub stores images and sounds."""

from __future__ import annotations

import re
from typing import Any

from shardpipes._codecs.table import Codec, for_field

_IMAGE = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM")


class StoredFile(bytes):
    """The bytes of a file. A column's name says nothing of their format, so they keep the file's name too."""

    path: str = ""


def stored_files(value: Any) -> Any:
    """Replace each struct of `bytes` and `path` in a value with a `StoredFile`, unless it has no bytes."""
    if type(value) is list:
        return list(map(stored_files, value))
    if type(value) is not dict:
        return value
    if value.keys() != {"bytes", "path"} or value["bytes"] is None:
        return {name: stored_files(part) for name, part in value.items()}
    file = StoredFile(value["bytes"])
    file.path = value["path"] or ""
    return file


def holds_files(value: Any) -> bool:
    """Whether a value is a `StoredFile` or a list of them, in which some may be missing."""
    if type(value) is list and value:
        value = next((part for part in value if part is not None), None) if value[0] is None else value[0]
    return type(value) is StoredFile


def decode_each(codec: Codec, value: Any) -> Any:
    """Decode some bytes, or all those in a list of files."""
    if type(value) is list:
        return [codec(part) if isinstance(part, bytes) else part for part in value]
    return codec(value)


def decode_file(table: dict[str, Codec], data: bytes) -> Any:
    """Decode a `StoredFile` by its extension. The Hub's images often have no name, and go by their bytes."""
    if type(data) is not StoredFile:
        return data
    codec = for_field(data.path.lower(), table) or (table.get("png") if _IMAGE.match(data) else None)
    return data if codec is None else codec(data)
