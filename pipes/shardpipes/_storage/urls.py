"""Telling paths, URLs and commands apart."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlparse
from urllib.request import url2pathname

Options: TypeAlias = "Mapping[str, Any] | None"
"""fsspec's `storage_options`."""

_REMOTE = re.compile(r"((?:\w+::)*[a-z][a-z0-9+]+)://")  # two letters at least: `D://` is a drive


class Shard(NamedTuple):
    url: str
    size: int | None = None
    version: str | None = None
    """A modification time or an ETag."""
    options: Options = None
    trusted: bool = False
    """The caller typed it, so it may be a command."""
    samples: int | None = None
    offsets: str | None = None
    """The URL of the index file that says where its members are."""
    directory: str = ""
    """The working directory when it was listed."""

    @property
    def path(self) -> str:
        """A local shard's absolute path, or any other's URL."""
        return (
            self.url if protocol(self.url) else os.path.abspath(os.path.join(self.directory, plain(self.url)))
        )

    def __repr__(self) -> str:
        return "<shard>"  # `url` and `options` may hold secrets, and debuggers print arguments


def protocol(url: str) -> str:
    """`""` for a local path, `"pipe"` for a command, else the like of `"s3"` or `"simplecache::s3"`."""
    if ":" not in url:
        return ""
    if url.startswith("pipe:"):
        return "pipe"
    match = _REMOTE.match(url)
    return match[1] if match and match[1] != "file" else ""


def is_http(url: str) -> bool:
    return protocol(url).rpartition("::")[2] in ("http", "https")


def plain(url: str) -> str:
    """A local path in place of a `file:` URL or a `~`. Anything else stays as it is."""
    if url.startswith("file:"):
        return url2pathname(url.removeprefix("file:").removeprefix("//" + urlparse(url).netloc))
    return os.path.expanduser(url)


def absolute(url: str | os.PathLike[str]) -> str:
    url = os.fspath(url)
    return url if protocol(url) else os.path.abspath(plain(url))


def without_query(url: str) -> str:
    """A signed URL's query changes from day to day, and is a secret."""
    return url.partition("?")[0] if "?" in url and is_http(url) else url


def split(url: str) -> tuple[str, str]:
    """The folder and the base name."""
    if protocol(url):
        folder, _, name = without_query(url).rpartition("/")
        return folder, name
    folder, _, name = url.rpartition(os.sep)
    return (folder, name) if folder and os.altsep is None else os.path.split(url)  # which is slower


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if protocol(folder) else os.path.join(folder, name)
