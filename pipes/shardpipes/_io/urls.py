"""Tells paths, URLs and commands apart, and defines `Shard`, the description of one listed file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlparse
from urllib.request import url2pathname

Options: TypeAlias = "Mapping[str, Any] | None"
"""The `storage_options` that are passed to fsspec."""


INDEX_FOLDER = "shardpipes-index"
"""The name of the folder that holds an index beside its data. Globs do not look into it."""

# The query parameters with which S3, Google, CloudFront, Alibaba, Tencent and plain web servers sign URLs.
_SIGNING = re.compile(
    r"(?i)x-(amz|goog|oss)-.*|q-(sign-.*|ak|key-time|signature)|(aws|oss)accesskeyid|googleaccessid"
    r"|key-?(pair-id|name)|policy|signature|sig|hmac|expires|exp|((access|auth|security)[_-])?token"
)
# Azure's signing parameters have such short names that they count only if the URL also has `sig`.
_AZURE_SIGNING = re.compile(r"s(v|s|rt?|pr?|t|e|ip?|dd|es|cid|[au]?oid|k(oid|tid|t|e|s|v))")
_REMOTE = re.compile(r"((?:\w+::)*[a-z][a-z0-9+]+)://")  # two letters at least: `D://` is a drive


class Shard(NamedTuple):
    """A shard's location, and what its listing and its index say about it."""

    url: str
    size: int | None = None
    version: str | None = None
    """The shard's modification time or ETag."""
    options: Options = None
    trusted: bool = False
    """Whether the caller typed this name. A `pipe:` command is run only if it is trusted."""
    samples: int | None = None
    offsets: str | None = None
    """The URL of the index file that says where the shard's members are."""
    directory: str = ""
    """The working directory at the time when the shard was listed."""
    listed: bool = False
    """Whether the remote store has described the shard, which shows that the store has worked."""
    key_prefix: str = ""
    """How the keys of its rows start, if its name alone would not tell it from another file."""
    damage: str | None = None
    """What has been found to be wrong with it when it was counted or compared with its index."""

    @property
    def path(self) -> str:
        """The absolute path of a local shard, or the URL of any other shard."""
        if protocol(self.url):
            return self.url
        return os.path.abspath(os.path.join(self.directory, plain(self.url)))

    def __repr__(self) -> str:
        return "<shard>"  # `url` and `options` may hold secrets, and debuggers print arguments


def protocol(url: str) -> str:
    """Return `""` for a local path, `"pipe"` for a command, or a protocol such as `"simplecache::s3"`."""
    if ":" not in url:
        return ""
    if url.startswith("pipe:"):
        return "pipe"
    match = _REMOTE.match(url)
    return match[1] if match and match[1] != "file" else ""


def is_http(url: str) -> bool:
    return protocol(url).rpartition("::")[2] in ("http", "https")


def plain(url: str) -> str:
    """Turn a `file:` URL into a local path and expand a leading `~`. Anything else is returned unchanged."""
    if url.startswith("file:"):
        return url2pathname(url.removeprefix("file:").removeprefix("//" + urlparse(url).netloc))
    return os.path.expanduser(url)


def absolute(url: str | os.PathLike[str]) -> str:
    """Make a local path absolute. A remote URL or a command is returned unchanged."""
    url = os.fspath(url)
    return url if protocol(url) else os.path.abspath(plain(url))


def without_query(url: str) -> str:
    """Remove the query of an HTTP URL. The query of a signed URL changes from day to day, and is a secret."""
    return url.partition("?")[0] if "?" in url and is_http(url) else url


def without_signature(url: str) -> str:
    """Remove the query parameters that change when an HTTP URL is signed again.

    The other parameters are kept, because they may identify the object.
    """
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
    """Split a path or URL into its folder and its base name."""
    if protocol(url):
        folder, _, name = without_query(url).rpartition("/")
        return folder, name
    folder, _, name = url.rpartition(os.sep)
    return (folder, name) if folder and os.altsep is None else os.path.split(url)  # os.path is slower


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if protocol(folder) else os.path.join(folder, name)


def common_folder(names: list[str]) -> str:
    """Return the longest start that all names share and that ends with a slash."""
    prefix = os.path.commonprefix(names)  # noqa: RUF071 (the prefix is then cut at a slash)
    return prefix[: prefix.rfind("/") + 1]
