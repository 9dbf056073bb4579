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


INDEX_FOLDER = "shardpipes-index"
"""The name of the folder that holds an index beside its data. Globs do not look into it."""

# The query parameters with which S3, Google, CloudFront, Alibaba, Tencent and plain web servers sign URLs.
_SIGNING = re.compile(
    r"(?i)x-(amz|goog|oss)-.*|q-(sign-.*|ak|key-time|signature)|(aws|oss)accesskeyid|googleaccessid"
    r"|key-?(pair-id|name)|policy|signature|sig|hmac|expires|exp|((access|auth|security)[_-])?token"
)
# Azure's have such short names that they count only beside its `sig`.
_AZURE_SIGNING = re.compile(r"s(v|s|rt?|pr?|t|e|ip?|dd|es|cid|[au]?oid|k(oid|tid|t|e|s|v))")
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
    listed: bool = False
    """Its store has described it, and so is known to have worked."""

    @property
    def path(self) -> str:
        """A local shard's absolute path, or any other's URL."""
        if protocol(self.url):
            return self.url
        return os.path.abspath(os.path.join(self.directory, plain(self.url)))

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


def without_signature(url: str) -> str:
    """An HTTP URL without the parameters that change when it is signed anew. Others may name the object."""
    if (base := without_query(url)) == url:
        return url
    parameters = [(text.partition("=")[0], text) for text in url[len(base) + 1 :].split("&")]
    azure = any(name == "sig" for name, _ in parameters)
    kept = [
        text
        for name, text in parameters
        if not (_SIGNING.fullmatch(name) or (azure and _AZURE_SIGNING.fullmatch(name)))
    ]
    return f"{base}?{'&'.join(kept)}" if kept else base


def split(url: str) -> tuple[str, str]:
    """The folder and the base name."""
    if protocol(url):
        folder, _, name = without_query(url).rpartition("/")
        return folder, name
    folder, _, name = url.rpartition(os.sep)
    return (folder, name) if folder and os.altsep is None else os.path.split(url)  # which is slower


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if protocol(folder) else os.path.join(folder, name)
