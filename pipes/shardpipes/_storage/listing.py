"""From what users type to a list of shards."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias
from urllib.parse import urlparse
from urllib.request import url2pathname

from braceexpand import braceexpand

from shardpipes._errors import ShardError

Urls: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"

MOST_SHARDS = 10_000_000
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


class Shard(NamedTuple):
    url: str
    size: int


def list_shards(urls: Urls) -> list[Shard]:
    """The shards in the order typed; those of one glob or folder by name."""
    patterns = [urls] if isinstance(urls, str | os.PathLike) or not isinstance(urls, Iterable) else urls
    if isinstance(patterns, set | frozenset):
        patterns = sorted(patterns, key=str)
    shards = []
    for pattern in patterns:
        if not isinstance(pattern, str | os.PathLike):
            raise ShardError(f"expected a path, a pattern or a list of them, not {pattern!r}.")
        for part in os.fspath(pattern).split("::"):
            shards += [shard for name in _expand(local_path(part)) for shard in _match(name, part)]
    if not shards:
        raise ShardError("the list of shards is empty.")
    return shards


def local_path(url: str) -> str:
    if url.startswith("file:"):
        return url2pathname(url.removeprefix("file:").removeprefix("//" + urlparse(url).netloc))
    if re.match(r"pipe:|[a-z][a-z0-9+]+://", url):
        raise ShardError("only local files can be read.", url=url)
    return os.path.expanduser(url)


def _expand(pattern: str) -> list[str]:
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    try:
        # Without `escape`, the backslashes of a Windows path stay as typed.
        names = list(islice(braceexpand(pattern, escape=False), MOST_SHARDS + 1))
    except ValueError:
        raise ShardError(f"the braces in {pattern!r} do not pair up.") from None
    if len(names) > MOST_SHARDS:
        raise ShardError(f"{pattern!r} expands to more than {MOST_SHARDS:,} names.")
    return names


def _match(name: str, pattern: str) -> Iterator[Shard]:
    try:
        if os.path.isdir(name):
            paths = _tars_in(name)
        elif not os.path.exists(name) and re.search(r"[*?[]", name):
            found = sorted(glob.glob(name, recursive=True))
            paths = [path for path in found if not os.path.isdir(path)]
            if not paths:
                raise ShardError(f"no file matches {name!r}.")
        else:
            paths = [name]
        for path in paths:
            yield Shard(path, os.stat(path).st_size)
    except OSError as error:
        source = f" It comes from {pattern!r}." if error.filename != pattern else ""
        raise ShardError(f"{error.strerror}.{source}", url=error.filename) from None


def _tars_in(folder: str) -> list[str]:
    names = [name for name in os.listdir(folder) if name.lower().endswith(_TAR_SUFFIXES) and name[0] != "."]
    if not names:
        raise ShardError(
            f"the folder {folder!r} holds no file that ends in {' or '.join(_TAR_SUFFIXES)}. For other names "
            f"or for subfolders, use a glob such as {os.path.join(folder, '**', '*.tar')!r}."
        )
    return [os.path.join(folder, name) for name in sorted(names)]
