"""Hive partitions, which are columns whose values stand in the names of folders, as in `lang=de/`."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from urllib.parse import unquote

from shardpipes._io import urls

_PARTITION = re.compile(r"([^\W\d][\w%. -]*)=(.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


@lru_cache(maxsize=4096)
def partitions_of(url: str) -> dict[str, str | int | None]:
    """Return the columns of the folders just above a file. Digits alone are a number, as for Spark."""
    if "=" not in url or urls.protocol(url) == "pipe":
        return {}
    path = unquote(urls.without_query(url)) if urls.is_http(url) else url.replace(os.sep, "/")
    columns: list[tuple[str, str | int | None]] = []
    for folder in reversed(path.split("/")[:-1]):
        if not (match := _PARTITION.fullmatch(folder)):
            break
        value = unquote(match[2])
        columns.append(
            (
                unquote(match[1]),
                int(value) if re.fullmatch(r"-?[0-9]{1,18}", value) else None if value == _NULL else value,
            )
        )
    return dict(reversed(columns))
