"""Keys that name one sample, although files may share a name and tars may share keys.

A row's own key has as many of its file's folders as tell that file from the others in its list. A graph may
have several lists, though, and a tar's keys are the tar's. So any key may also be written in a long form:
the end of its file's path, a slash, and then the row's number or the key within the tar.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from shardpipes._errors import shown
from shardpipes._formats.registry import format_of
from shardpipes._formats.rows.row_format import RowFormat, key_prefix
from shardpipes._formats.shard_format import ShardFormat, file_name
from shardpipes._formats.tar.member_names import first_dot, is_junk, strip_dot_slash
from shardpipes._io import listing, urls
from shardpipes._io.thread_pool import concurrently
from shardpipes._io.urls import Shard
from shardpipes._model.item import Origin
from shardpipes._model.reference_table import Origins, urls_of

_MOST_FOLDERS_LOOKED_INTO = 16


def with_key_prefixes(shards: list[Shard]) -> list[Shard]:
    """Give the files of rows that share a name the longer prefixes of their keys."""
    rows = {shard.url: shard for shard in shards if not shard.url.endswith(".tar")}
    longer = _longer_names([url for url in rows if isinstance(format_of(url), RowFormat)])
    return (
        [
            shard._replace(key_prefix=f"{longer[shard.url]}/") if shard.url in longer else shard
            for shard in shards
        ]
        if longer
        else shards
    )


def _path(url: str) -> str:
    if urls.protocol(url) == "pipe":
        return next((word for word in shown(url).split() if file_name(url) in word), "").strip("'\"")
    return urls.without_query(shown(url)).replace(os.sep, "/")


def _without_extensions(url: str) -> str:
    return _path(url).removesuffix(file_name(url)) + key_prefix(url)[:-1]


def _longer_names(rows: Iterable[str]) -> dict[str, str]:
    """For each file of rows whose name another has too, return its path from the folder of them all."""
    namesakes, longer = defaultdict(list), dict[str, str]()
    for url in rows:
        namesakes[key_prefix(url)].append(url)
    for group in (group for group in namesakes.values() if len(group) > 1):
        paths = list(map(_without_extensions, group))
        paths = paths if len(set(paths)) == len(paths) else list(map(_path, group))
        folder = urls.common_folder(paths)
        longer |= {url: path.removeprefix(folder).lstrip("/") for url, path in zip(group, paths, strict=True)}
    return longer


def first_key(shard: Shard) -> str | None:
    """Return the key of a tar's first sample, if that is cheap to find."""
    with (
        contextlib.suppress(tarfile.TarError, EOFError, OSError),
        tarfile.open(mode="r|*", fileobj=io.BytesIO(listing.peek_at(shard))) as tar,
    ):
        for member in tar:
            name = strip_dot_slash(member.name)
            if member.isfile() and not is_junk(name) and (parts := first_dot(name)):
                return parts[0]
    return None


class KeySet(NamedTuple):
    """Keys that a user has written, in the form in which samples are compared with them."""

    anywhere: frozenset[str]
    in_files: dict[str, dict[str, str]]
    """For the URL of a file, this maps keys of its samples to the keys that were written."""

    def find(self, url: str, key: str) -> str | None:
        """Return the key that names this sample, if there is one."""
        if key in self.anywhere:
            return key
        return self.in_files[url].get(key) if url in self.in_files else None

    def among(self, origins: Sequence[Origin]) -> dict[int, str]:
        """Return the position of each sample that a key names, with that key."""
        keys = origins.keys if type(origins) is Origins else [origin[1] for origin in origins]
        if self.anywhere.isdisjoint(keys) and self.in_files.keys().isdisjoint(urls_of(origins)):
            return {}
        found = ((at, self.find(*origin[:2])) for at, origin in enumerate(origins))
        return {at: key for at, key in found if key is not None}


class Files:
    """The files that some readers read, each with its reader's format."""

    def __init__(
        self, read: Sequence[tuple[ShardFormat, Sequence[Shard]]], *, is_complete: bool = True
    ) -> None:
        self.is_complete = is_complete
        """Whether there are no other files, such as those whose names a function of the user's makes."""
        self._read = read
        self._has_usual_keys = not any(shard_format.obstacle_to_index() for shard_format, _ in read)
        self.rows: dict[str, Shard] = {}
        self.tars: dict[str, Shard] = {}
        for shard_format, shards in read:
            for shard in shards:
                is_rows = isinstance(shard_format.for_shard(shard.url), RowFormat)
                (self.rows if is_rows else self.tars).setdefault(shard.url, shard)

    @staticmethod
    def together(sets: Iterable[Files]) -> Files:
        sets = list(sets)
        read = [part for one in sets for part in one._read]
        return Files(read, is_complete=all(one.is_complete for one in sets))

    @cached_property
    def tars_with_one_key(self) -> list[Shard]:
        """Some tars that begin with one key, which shows that keys start anew in each tar or folder."""
        folders = defaultdict(list)
        for shard in self.tars.values():
            folders[urls.split(shard.url)[0]].append(shard)
        tried = [shard for own in list(folders.values())[:_MOST_FOLDERS_LOOKED_INTO] for shard in own[:2]]
        keys = concurrently(first_key, tried) if len(tried) > 1 else []
        counts = Counter(filter(None, keys))
        return [shard for shard, key in zip(tried, keys, strict=False) if counts[key or ""] > 1]

    def long_key(self, origin: Origin) -> str:
        """Return a sample's key, in the long form if its own would name others too."""
        url, key = origin[:2]
        if url in self._longer_names:
            return self._long_form(self.rows[url], key.rpartition("/")[2])
        return self._long_form(self.tars[url], key) if url in self.tars and self.tars_with_one_key else key

    def key_set(self, keys: Iterable[str]) -> KeySet:
        """A key that several files could have stands for all of those samples."""
        anywhere, in_files = [], defaultdict[str, dict[str, str]](dict)
        for key in keys:
            found, rest = self._files_named_in(key)
            if not found or (
                found[0].url in self.rows
                and key == f"{key_prefix(found[0].url)}{rest}"
                and found[0].url not in self._longer_names
            ):
                anywhere.append(key)
                continue
            for shard in found:
                prefixes = (
                    {key_prefix(shard.url), shard.key_prefix or key_prefix(shard.url)}
                    if shard.url in self.rows
                    else {""}
                )
                in_files[shard.url] |= {prefix + rest: key for prefix in prefixes}
        return KeySet(frozenset(anywhere), dict(in_files))

    def objections_to(self, keys: Iterable[str]) -> dict[str, str]:
        """Say for each key that cannot name exactly one sample of these files why that is."""
        return {key: reason for key in keys if (reason := self._objection_to(key))}

    def _objection_to(self, key: str) -> str | None:
        found, rest = self._files_named_in(key)
        if len(found) > 1:
            example = self._long_form(found[0], rest)
            return f"names a sample in {len(found):,} files. Write it as keys_at does, such as {example!r}"
        if found:
            count = found[0].samples if found[0].url in self.rows else None
            is_past_the_end = count is not None and int(rest) >= count
            return f"is past the end of its file, which has {count:,} rows" if is_past_the_end else None
        if not self.is_complete:
            return None
        if not self.tars:
            example = self._long_form(next(iter(self.rows.values())), "0")
            advice = "If you have removed its file, remove the key too"
            return f"names no row of these files, whose keys are such as {example!r}. {advice}"
        if key[:1] in ('"', "'", "["):
            return "is in quotes or brackets. Write one bare key on each line"
        if ".tar/" in key:
            example = self._long_form(next(iter(self.tars.values())), "")
            return f"starts with the name of no listed tar, such as {example!r}"
        if self.tars_with_one_key:
            example = self._long_form(self.tars_with_one_key[0], key)
            return (
                f"may be in several tars, as they share keys. Write it as keys_at does, such as {example!r}"
            )
        if "." in key.rpartition("/")[2] and self._has_usual_keys:
            return "has a dot in its last part, where keys end. Leave out the extension"
        return None

    def _long_form(self, shard: Shard, rest: str) -> str:
        if shard.url in self.tars:
            return f"{_path(shard.url).removeprefix(self._folder_of_tars).lstrip('/')}/{rest}"
        return f"{self._longer_names.get(shard.url, key_prefix(shard.url)[:-1])}/{rest}"

    def _files_named_in(self, key: str) -> tuple[list[Shard], str]:
        """Return the files whose paths end as the key starts, and the rest of the key."""
        for slash in re.finditer("/", key) if self.rows or ".t" in key.lower() else ():
            start, rest = key[: slash.start()], key[slash.end() :]
            named = self._by_ending.get(start, [])
            if named and (named[0].url in self.tars or re.fullmatch(r"0|[1-9][0-9]*", rest)):
                # The whole of one file's path within the common folder may be the end of another's.
                return [self._by_long_name[start]] if start in self._by_long_name else named, rest
        return [], key

    @cached_property
    def _by_ending(self) -> dict[str, list[Shard]]:
        """Each file under every ending of its path, and one of rows also without its extensions."""
        by_ending = defaultdict(list)
        for url, shard in (self.rows | self.tars).items():
            for path in {_path(url), _without_extensions(url) if url in self.rows else _path(url)}:
                parts = path.split("/")
                for first in range(len(parts)):
                    by_ending["/".join(parts[first:])].append(shard)
        return by_ending

    @cached_property
    def _by_long_name(self) -> dict[str, Shard]:
        return {self._long_form(shard, "")[:-1]: shard for shard in (self.rows | self.tars).values()}

    @cached_property
    def _longer_names(self) -> dict[str, str]:
        return _longer_names(self.rows)

    @cached_property
    def _folder_of_tars(self) -> str:
        return urls.common_folder(list(map(_path, self.tars)))
