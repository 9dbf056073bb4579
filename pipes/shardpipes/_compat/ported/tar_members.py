"""Reading the members of tars with the library's own reader, and grouping them as `webdataset` does."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from shardpipes._compat.ported.openers import Opener
from shardpipes._compat.ported.streams import LazyStream, path_and_data, stream_of_bytes
from shardpipes._errors import Damage, PipeError, ShardError
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.routes import ReadOptions
from shardpipes._formats.shard_format import Samples, ShardFormat
from shardpipes._formats.tar.headers import BLOCK, END, FILE, walk_headers
from shardpipes._formats.tar.tar_format import TarFormat
from shardpipes._graph.pipe import Pipe, add_stage, info_of, inputs_of, recipe_of, stage_of
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._io.spooled_download import SpooledDownload
from shardpipes._io.stores import Fields, Read
from shardpipes._io.urls import Options
from shardpipes._model.item import Composite, Item, Origin, State, Stream, load, locate, view
from shardpipes._model.references import StoredSample
from shardpipes._model.shard_slice import slice_to_read
from shardpipes._model.stream_info import Kind
from shardpipes._stages.read.interleave import OpenShard, Start
from shardpipes._stages.read.read_shards import ReadShards
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.downloads import with_downloads
from shardpipes._stages.runtime.node import Node, Operator

_IGNORE_VALUES = ("shuffle", "sharding_filter", "cycle", "header")
"""These stages do the same to the names of files as to the opened files."""


def member_path(archive: str, name: str) -> str:
    return os.path.normpath(os.path.join(archive, name))


def read_members_by_name(opened: Pipe) -> Pipe | None:
    """Return a pipe of the members of these tars that reads them by name, if they come from a plain opener.

    Such a pipe gives references in place of bytes, and downloads with retries and ahead of time.
    """
    if (found := _without_opener(opened)) is None:
        return None
    names, opener = found
    stage = _ReadMembers(_EveryMember(), 1, None, ReadOptions(None, None, None), opener.options)
    is_remote = opener.is_remote or info_of(names).remote
    return add_stage(names, stage, kind=Kind.UNKNOWN, shard_format=stage.shard_format, remote=is_remote)


def _without_opener(pipe: Pipe) -> tuple[Pipe, Opener] | None:
    if isinstance(opener := getattr(stage_of(pipe), "fn", None), Opener):
        return (inputs_of(pipe)[0], opener) if opener.is_plain else None
    recipe = recipe_of(pipe)
    if recipe and recipe.name in _IGNORE_VALUES and (found := _without_opener(recipe.source)):
        return recipe.call(found[0], *recipe.args, **recipe.kwargs), found[1]
    return None


@dataclass(frozen=True, kw_only=True)
class _EveryMember(TarFormat):
    """Tars in which each file is a sample of its own, whatever its name."""

    stage_name: ClassVar[str] = "load_from_tar"

    def scan(self, read: Read) -> Catalog:
        catalog = Catalog()
        catalog.add(_files_in(read, catalog))
        return catalog

    def scan_download(
        self,
        download: SpooledDownload,
        restart: Callable[[], SpooledDownload],
        catalog: Catalog,
        wait: bool | None,
    ) -> Samples:
        for name, fields in _files_in(download.read, catalog):
            span = download.span(fields.values())
            download.release_before(fields["data"][0] - BLOCK)
            yield name, span, fields
        catalog.record_failure(download.failure)

    def obstacle_to_index(self) -> str:
        return "load_from_tar gives members, not samples"

    fast_paths = ShardFormat.fast_paths


def _files_in(read: Read, catalog: Catalog) -> Iterator[tuple[str, Fields]]:
    """Give each file once the next header shows that it is whole. Damage and links go into the catalog."""
    latest: tuple[str, Fields] | None = None
    try:
        for kind, name, offset, size, _ in walk_headers(read):
            if latest is not None:
                yield latest
            latest = (name, {"data": (offset, size)}) if kind == FILE else None
            if kind not in (FILE, END):
                catalog.stray_files.append(name)
    except Damage as damage:
        catalog.damage = damage


@dataclass
class _ReadMembers(ReadShards):
    storage_options: Options
    reads_parts_of_shards = False  # the members of a sample must reach the same rank

    def run(self, node: Node, context: Context, state: State) -> Stream:
        for (uid, origin, _, data), after in super().run(node, context, state):
            yield (uid, origin, _Member, data), after

    def _interleaved(self, node: Node, context: Context, state: State, start: Start) -> Stream:
        def start_with_options(item: Item, skipped: int) -> OpenShard:
            part = slice_to_read(item, node.label)
            shard = part.shard._replace(options=self.storage_options or part.shard.options)
            return start((item[0], (shard.url, None, part._replace(shard=shard)), None, shard.url), skipped)

        return super()._interleaved(node, context, state, start_with_options)

    survey = Operator.survey
    count_after = Operator.count_after


class _Member(StoredSample):
    """The form of a member that is still in its tar. It loads as `(path, stream)`."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        path = member_path(*origin)
        return path, stream_of_bytes(_bytes_of(origin, data), path)

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Any:
        path = member_path(*origin)
        return path, LazyStream(lambda: io.BytesIO(_bytes_of(origin, data)), path)


def _bytes_of(origin: Origin, data: Any) -> bytes:
    store, fields = data
    try:
        content: bytes = store.read_fields(fields.values())[0]
    except ShardError as error:
        locate(error, _EveryMember.stage_name, origin)
        raise
    return content


def webdataset(source_datapipe: Pipe) -> Pipe:
    """Group neighbouring `(path, data)` items into dicts of `__key__` and the data under keys like `.jpg`."""
    return add_stage(source_datapipe, _GroupByPath(), kind=Kind.UNKNOWN)


class _GroupByPath(Operator):
    """Its state is that of its input after the last member of a sample."""

    name = "webdataset"
    behaviour = Behaviour(Effect.WRAPS, Drops.BY_POSITION)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        sample_key, extensions, members = "", list[str](), list[Item]()
        for item, after in with_downloads(node.input, context, state):
            if item[2] is _Member:
                path = member_path(*item[1])
            else:
                path, item = _path_and_loaded(node, item)
            path = path.replace("\\", "/")
            if (dot := path.find(".", path.rfind("/") + 1)) < 0:
                continue
            if members and path[:dot] != sample_key:
                yield _sample(sample_key, extensions, members), state
                extensions, members = [], []
            sample_key, state = path[:dot], after
            extensions.append(path[dot:])
            members.append(item)
        if members:
            yield _sample(sample_key, extensions, members), state


def _path_and_loaded(node: Node, item: Item) -> tuple[str, Item]:
    try:
        pair = path_and_data(load(item))
    except PipeError as error:
        locate(error, node.label, item[1])
        raise
    return os.fspath(pair[0]), (item[0], item[1], None, pair)


def _sample(key: str, extensions: list[str], members: list[Item]) -> Item:
    uid, origin, _, _ = members[0]
    if type(origin) is tuple and isinstance(origin[1], str):
        origin = origin[0], origin[1].removesuffix(extensions[0])
    return uid, origin, _Sample, [(0, None, None, (key, extensions)), *members]


class _Sample(Composite):
    """The form of a sample. Its first item holds the key and the extensions, and the others are members."""

    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, Any]:
        return _fields(load, data)

    @classmethod
    def view(cls, origin: Origin, data: Any) -> dict[str, Any]:
        return _fields(view, data)


def _fields(value_of: Callable[[Item], Any], data: list[Item]) -> dict[str, Any]:
    key, extensions = data[0][3]
    sample = {"__key__": key}
    for extension, member in zip(extensions, data[1:], strict=True):
        sample[extension] = value_of(member)[1]
    return sample
