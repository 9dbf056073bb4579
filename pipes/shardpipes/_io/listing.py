"""Turns the paths, URLs, globs and folders that users type into a list of shards."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import stat
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from shardpipes._errors import ShardError, shown
from shardpipes._io import patterns, urls
from shardpipes._io.remote import filesystems
from shardpipes._io.remote.generic import FsspecSource
from shardpipes._io.remote.retries import Denied, Missing
from shardpipes._io.remote.routes import source_of
from shardpipes._io.thread_pool import concurrently
from shardpipes._io.urls import INDEX_FOLDER, Options, Shard

Urls: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"

ChooseShards: TypeAlias = Callable[[str, list[str]], list[str]]
"""A function from a folder, and the relative paths of the files in and under it, to those of its shards."""

_MIN_NAMES_TO_LIST = 64
"""A remote folder with this many of the names is listed once, instead of asking about each name."""
_LISTING_TIMEOUTS = 20
"""A listing may take this many times the usual timeout."""
_PEEK_BYTES = 4096


def expand_names(typed: Urls) -> list[tuple[str, str]]:
    """Expand lists, variables and braces, and return each name with the pattern that it came from."""
    texts = [typed] if isinstance(typed, str | os.PathLike) or not isinstance(typed, Iterable) else typed
    if isinstance(texts, set | frozenset):
        texts = sorted(texts, key=str)
    names = []
    for text in texts:
        if not isinstance(text, str | os.PathLike):
            raise ShardError(f"expected a path, a pattern or a list of them, not {text!r}.")
        # A `Path` is never split at `::` or run as a command, whatever it looks like.
        for part in patterns.parts(text) if isinstance(text, str) else [_literal_path(os.fspath(text))]:
            names += [(name, part) for name in patterns.expand(urls.plain(part))]
    return names


def find_files(names: list[tuple[str, str]], options: Options, choose: ChooseShards) -> list[Shard]:
    """Return the files that `names` match, in that order. Those of one glob or folder are sorted."""
    remote = _match_remote({name: part for name, part in names if urls.protocol(name)}, options, choose)
    return [shard for name, part in names for shard in remote.get(name) or _match_local(name, part, choose)]


def peek_at(shard: Shard) -> bytes:
    """Return the first bytes of a shard if they are cheap to get, and otherwise `b""`.

    A failure to get them is ignored here, because it is reported when the shard is read.
    """
    name = urls.protocol(shard.url)
    with contextlib.suppress(OSError, ShardError):
        if not name:
            with open(shard.path, "rb") as file:
                return file.read(_PEEK_BYTES)
        if name != "pipe" and "::" not in name:  # a caching chain would download the whole shard
            source = source_of(shard)
            size, _, ranged, head = source.stat
            return source.read(0, _PEEK_BYTES) if ranged and size else head or b""
    return b""


def files_under(folder: str | os.PathLike[str], avoid: str | None = None) -> list[str]:
    """List the files in and under a local folder, as sorted relative paths with slashes.

    Hidden files, indexes and the subfolder `avoid` are left out. A folder that links lead to counts once.
    """
    seen, found = {os.path.realpath(name) for name in (folder, avoid) if name is not None}, []
    waiting = deque([(os.fspath(folder), "", False)])
    while waiting:
        path, prefix, is_link = waiting.popleft()
        if is_link and os.path.realpath(path) in seen:
            continue
        seen.add(os.path.realpath(path))
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if not entry.is_dir():
                found += [prefix + entry.name] * _is_visible(entry.name)
            elif entry.is_symlink():  # links come last, so that a folder keeps its own name
                waiting += [(entry.path, f"{prefix}{entry.name}/", True)] * _is_visible(f"{entry.name}/")
            elif _is_visible(f"{entry.name}/") and os.path.realpath(entry) not in seen:
                waiting.appendleft((entry.path, f"{prefix}{entry.name}/", False))
    return sorted(found)


def _is_visible(path: str) -> bool:
    """Spark and others keep their own files in folders such as `_temporary`."""
    *folders, name = path.split("/")
    return name[:1] != "." and not any(
        one[:1] == "."
        or one in (INDEX_FOLDER, "lost+found")
        or (one[:1] == "_" and "=" not in one and one != "_delta_log")
        for one in folders
    )


def _literal_path(path: str) -> str:
    """Put `./` before a local path that would otherwise be taken for a command or a `file:` URL."""
    return os.path.join(os.curdir, path) if path.startswith(("pipe:", "file:")) else path


def _match_local(name: str, pattern: str, choose: ChooseShards) -> Iterator[Shard]:
    """Yield the shards of a local file, folder or glob. A name is a glob only if no file has that name."""
    try:
        try:
            found = os.stat(name)
        except OSError:
            if not re.search(r"[*?[]", name):
                raise
            paths = [path for path in sorted(glob.glob(name, recursive=True)) if not os.path.isdir(path)]
            paths = _glob_matches(name, paths)
        else:
            if not stat.S_ISDIR(found.st_mode):
                yield _local_shard(name, found)
                return
            paths = [os.path.join(name, path) for path in choose(name, files_under(name))]
        for path in paths:
            yield _local_shard(_literal_path(path), os.stat(path))
    except OSError as error:
        hint = _pattern_hint(error.filename, pattern)
        raise ShardError(f"{error.strerror}.{hint}", url=error.filename) from None


def _local_shard(path: str, found: os.stat_result) -> Shard:
    if not stat.S_ISREG(found.st_mode):
        raise ShardError("it is not a regular file. To read a stream, use a `pipe:` command.", url=path)
    return Shard(
        path,
        found.st_size,
        str(found.st_mtime_ns),
        directory="" if os.path.isabs(path) else sys.intern(os.getcwd()),
    )


def _match_remote(names: dict[str, str], options: Options, choose: ChooseShards) -> dict[str, list[Shard]]:
    """Map each remote name to its shards. `names` maps each name to the pattern that it came from."""
    listed: dict[str, Shard] = {}
    stored = [name for name in names if urls.protocol(name) != "pipe" and not urls.is_http(name)]
    places = [urls.split(name) for name in stored]
    # The Hugging Face Hub lists a folder to describe one file in it, so two files are worth a listing.
    on_hub = {
        folder
        for folder, base in places
        if folder.startswith("hf://") and re.fullmatch(r"[^*?[]+\.\w+", base)
    }
    for folder, count in Counter(folder for folder, _ in places).items():
        if count >= (2 if folder in on_hub else _MIN_NAMES_TO_LIST) and not re.search(r"[*?[]", folder):
            try:
                listed |= _list_remote(folder, options, "ls")
            except (Denied, Missing):
                continue  # the objects may be readable all the same

    def match(name: str) -> list[Shard]:
        try:
            return _match_one(name, options, choose)
        except Missing as error:
            raise ShardError(f"{error.args[0]}{_pattern_hint(name, names[name])}", url=name) from None

    found = {name: [listed[name]] for name in names if name in listed}
    found |= {
        name: [Shard(name, trusted=True, directory=sys.intern(os.getcwd()))]
        for name in names
        if urls.protocol(name) == "pipe"
    }
    if rest := [name for name in names if name not in found]:
        # The first name is tried alone, so that a fault which all the names share is met only once.
        found |= zip(rest, [match(rest[0]), *concurrently(match, rest[1:])], strict=True)
    return found


def _match_one(name: str, options: Options, choose: ChooseShards) -> list[Shard]:
    """Return the shards of one remote object, folder or glob."""
    is_glob = "*" in urls.without_query(name)
    # As on a local disk, a name such as `a[1].tar` is a glob only if nothing has that very name.
    may_be_glob = not urls.is_http(name) and bool(re.search(r"[?[]", name))
    if not is_glob and may_be_glob:
        with contextlib.suppress(Missing, Denied):
            if not name.endswith("/"):
                return [_stat_remote(name, options)]
        is_glob = not _is_folder(name, options)
    elif not is_glob and not name.endswith("/") and "/" in name.partition("://")[2]:
        try:
            return [_stat_remote(name, options)]
        except Missing:
            if urls.is_http(name) or not _is_folder(name, options):
                raise
    listed = _list_remote(name, options, "glob" if is_glob else "find")
    if is_glob:
        chosen = _glob_matches(name, sorted(listed))
    else:
        paths = (url.removeprefix(urls.join(name, "")) for url in sorted(listed))
        chosen = [urls.join(name, path) for path in choose(name, list(filter(_is_visible, paths)))]
    if urls.is_http(name):  # a page of links gives no sizes
        return concurrently(lambda url: _stat_remote(url, options), chosen)
    return [listed[url] for url in chosen]


def _stat_remote(url: str, options: Options) -> Shard:
    """Ask the store for the size and version of one object."""
    # The Hub's download servers and its listings give a file different versions. Use that of the listings.
    source = (
        FsspecSource(url, options) if urls.protocol(url) == "hf" else source_of(Shard(url, options=options))
    )
    return Shard(url, source.stat.size, source.stat.version, options, listed=True)


def _is_folder(url: str, options: Options) -> bool:
    return bool(filesystems.call(url, options, lambda filesystem, path: filesystem.isdir(path)))


def _list_remote(url: str, options: Options, method: str) -> dict[str, Shard]:
    """Call the filesystem's `ls`, `find` or `glob`, and return the files that it finds by their full URLs."""

    def entries(filesystem: Any, path: str) -> tuple[str, Iterable[Mapping[str, Any]]]:
        if method == "find" and _lists_folder_by_folder(filesystem):
            return path, list(_walk(filesystem, path))
        found = getattr(filesystem, method)(path, detail=True)
        return path, found.values() if isinstance(found, Mapping) else found

    path, found = filesystems.call(url, options, entries, timeouts=_LISTING_TIMEOUTS)
    # What the filesystem strips from a URL, such as its protocol and host, goes back in front of its names.
    root, path_parts = url.rstrip("/").split("/"), path.strip("/").split("/")
    while path_parts and root[-1] == path_parts[-1]:
        del root[-1], path_parts[-1]
    # What is left of the path is already part of `root`, such as the container in `container@account/folder`.
    stripped = "".join(f"{part}/" for part in path_parts if part)
    shards = {}
    for info in found:
        name = "/".join([*root, info["name"].lstrip("/").removeprefix(stripped)])
        if info["type"] != "directory" and "::" not in info["name"] and not name.endswith("/"):
            shards[name] = Shard(name, info.get("size"), filesystems.version_of(info), options, listed=True)
    return shards


def _lists_folder_by_folder(filesystem: Any) -> bool:
    """Whether `find` is fsspec's own, which silently leaves out a folder that it fails to list."""
    find = getattr(type(filesystem), "_find", type(filesystem).find)
    return bool(find.__module__ in ("fsspec.spec", "fsspec.asyn"))


def _walk(filesystem: Any, folder: str) -> Iterator[Mapping[str, Any]]:
    for info in filesystem.ls(folder, detail=True):
        path = info["name"].rstrip("/")
        if info["type"] != "directory":
            yield info
        elif path != folder.rstrip("/") and _is_visible(f"{path.rpartition('/')[2]}/"):
            yield from _walk(filesystem, info["name"])


def _glob_matches(pattern: str, names: list[str]) -> list[str]:
    """Drop the files of index folders from a glob's matches, and raise if no match is left."""
    names = [name for name in names if os.path.basename(urls.split(name)[0]) != INDEX_FOLDER]
    if not names:
        raise ShardError(f"no file matches {shown(pattern)!r}.")
    return names


def _pattern_hint(name: str, pattern: str) -> str:
    """Return a sentence that says which pattern a name came from, or `""` if the name was typed as it is."""
    return f" It comes from {shown(pattern)!r}." if name != pattern else ""
