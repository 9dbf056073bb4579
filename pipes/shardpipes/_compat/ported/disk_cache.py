"""`on_disk_cache` and `end_caching`, which run the stages between them only for files that are missing."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from shardpipes._compat.iterables import from_iterable
from shardpipes._compat.ported.expand import Outputs, as_they_are, expand
from shardpipes._compat.ported.saving import check_replacing_mode, checked_hash_type, write_file
from shardpipes._compat.ported.streams import path_and_data
from shardpipes._errors import GraphError, SampleError
from shardpipes._exec.read import read
from shardpipes._graph.pipe import Pipe, add_stage, as_class, inputs_of, pipes_in, stage_of
from shardpipes._graph.rewrite import rewritten
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._model.item import State, Stream
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator

_LIST_SUFFIX = ".torchdata_list"
"""A file with this suffix lists the files that one item has given. torchdata's caches have it too."""


def on_disk_cache(
    source_datapipe: Pipe,
    filepath_fn: Callable[[Any], str] | None = None,
    hash_dict: Mapping[str, str] | None = None,
    hash_type: str = "sha256",
    extra_check_fn: Callable[[str], bool] | None = None,
) -> Pipe:
    """Begin the stages that are passed over for an item whose file `filepath_fn(item)` is there and valid."""
    hash_type = checked_hash_type(_CacheStart.name, hash_type)
    return add_stage(source_datapipe, _CacheStart(filepath_fn, hash_dict, hash_type, extra_check_fn))


@dataclass
class _CacheStart(Operator):
    """It only marks a place in the graph, and `end_caching` takes it out again."""

    path_of: Callable[[Any], str] | None
    hashes: Mapping[str, str] | None
    hash_type: str
    is_valid: Callable[[str], bool] | None
    name = "on_disk_cache"
    behaviour = Behaviour(Effect.PASSES)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        raise GraphError("it needs .end_caching() after the stages that make the files.", stage=self.name)

    def cached_files(self, path: str) -> list[str] | None:
        """Return the files that the item with this path has given, or `None` if they must be made."""
        if os.path.exists(path + _LIST_SUFFIX):
            files = Path(path + _LIST_SUFFIX).read_text("utf-8").splitlines()
            return files if all(map(os.path.exists, files)) else None
        if not os.path.exists(path) or (self.is_valid is not None and not self.is_valid(path)):
            return None
        if self.hashes is None:
            return [path]
        with open(path, "rb") as file:
            is_right = hashlib.file_digest(file, self.hash_type).hexdigest() == self.hashes.get(path)
        return [path] if is_right else None


def end_caching(
    datapipe: Pipe,
    mode: str = "wb",
    filepath_fn: Callable[[Any], str] | None = None,
    *,
    same_filepath_fn: bool = False,
    skip_read: bool = False,
    timeout: float = 300,
) -> Pipe:
    """Write each `(name, data)` to `filepath_fn(name)`, and give the paths of new and cached files alike.

    `timeout` is how many seconds to wait for another process that is making the same file.
    """
    check_replacing_mode("end_caching", mode)
    if filepath_fn is not None and same_filepath_fn:
        raise GraphError("pass filepath_fn or same_filepath_fn=True, but not both.", stage="end_caching")
    starts = [part for part in pipes_in(datapipe) if isinstance(stage_of(part), _CacheStart)]
    if not starts or not isinstance(cache := stage_of(starts[-1]), _CacheStart):
        raise GraphError("it needs .on_disk_cache() ahead of it.", stage="end_caching")
    path_of = cache.path_of if same_filepath_fn else filepath_fn
    return expand(inputs_of(starts[-1])[0], "end_caching", _CachedFiles(cache, datapipe, path_of, timeout))


@dataclass
class _CachedFiles:
    """A function from an item to the paths of its files, which it makes first if need be."""

    cache: _CacheStart
    contents: Pipe = field(repr=False)
    """The graph that gives `(name, data)`, in which the start of the cache stands for the item."""
    output_path_of: Callable[[Any], str] | None
    timeout: float

    def __call__(self, item: Any) -> Outputs:
        path = os.fspath(item if self.cache.path_of is None else self.cache.path_of(item))
        folder, name = os.path.split(path.rstrip(os.sep))
        # An item's path may be a folder, which exists as soon as the first file in it has been written.
        unfinished = Path(folder, f".{name}.unfinished")
        is_begun = os.path.exists(path) or os.path.exists(path + _LIST_SUFFIX)
        files = self.cache.cached_files(path) if is_begun and not unfinished.exists() else None
        if files is None:
            files = self._one_process_at_a_time(item, path, unfinished)
        return as_they_are(files)

    def _one_process_at_a_time(self, item: Any, path: str, unfinished: Path) -> list[str]:
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        lock = unfinished.with_suffix(".lock")
        try:
            with filelock.FileLock(lock, self.timeout):
                files = None if unfinished.exists() else self.cache.cached_files(path)
                if files is None:
                    unfinished.touch()
                    files = self._make_files(item, path)
                    unfinished.unlink(missing_ok=True)
                with suppress(OSError):
                    lock.unlink()  # whoever takes a new lock finds the files complete
                return files
        except filelock.Timeout:
            problem = f"another process has been making it for {self.timeout:g} s. Raise the timeout."
            raise SampleError(problem, url=path) from None

    def _make_files(self, item: Any, path: str) -> list[str]:
        one_item = as_class(type(self.contents), from_iterable([item]))
        graph = rewritten(self.contents, lambda part: one_item if stage_of(part) is self.cache else None)
        files = []
        for output, _ in read(graph, Context()):
            name, data = path_and_data(output)
            files.append(os.fspath(name if self.output_path_of is None else self.output_path_of(name)))
            write_file(files[-1], data, self.cache.hashes, self.cache.hash_type)
        if files and files != [path]:
            write_file(path + _LIST_SUFFIX, "".join(f"{file}\n" for file in files))
        return files
