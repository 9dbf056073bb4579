"""`webdataset`, which groups the members of tars into samples by torchdata's rule."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from shardpipes._compat.ported.streams import path_and_data, stream_of_bytes
from shardpipes._compat.ported.tar_members import (
    EveryMember,
    Member,
    ReadMembers,
    ReadWithOptions,
    files_in,
    member_path,
)
from shardpipes._errors import PipeError
from shardpipes._formats.catalog import Catalog
from shardpipes._graph.item_stage import Conversion
from shardpipes._graph.pipe import Pipe, add_stage, info_of, inputs_of, stage_of
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._io.stores import Fields, Read
from shardpipes._model.item import Composite, Item, Origin, State, Stream, load, locate, view
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import with_downloads
from shardpipes._runtime.node import Node, Operator


def webdataset(source_datapipe: Pipe) -> Pipe:
    """Group neighbouring `(path, data)` items into dicts of `__key__` and the data under keys like `.jpg`."""
    if not isinstance(reader := stage_of(source_datapipe), ReadMembers):
        return add_stage(source_datapipe, _GroupByPath(), kind=Kind.UNKNOWN)
    # The members are grouped while each tar is scanned, so the planner handles one reference for a sample.
    [names], grouped = inputs_of(source_datapipe), _NeighbouringMembers()
    stage = ReadWithOptions(grouped, reader.width, reader.skip, reader.options, reader.storage_options)
    samples = add_stage(
        names, stage, kind=Kind.SAMPLES, shard_format=grouped, remote=info_of(source_datapipe).remote
    )
    return add_stage(samples, Conversion("webdataset", _with_streams), kind=Kind.UNKNOWN)


def _split_at_extension(path: str) -> tuple[str, str]:
    """Split at the first dot of the base name. A path that has none gets an empty extension."""
    path = path.replace("\\", "/")
    dot = path.find(".", path.rfind("/") + 1)
    return (path, "") if dot < 0 else (path[:dot], path[dot:])


@dataclass(frozen=True, kw_only=True)
class _NeighbouringMembers(EveryMember):
    """Tars in which a sample is each run of members whose names differ only in their extensions."""

    def samples_in(self, read: Read, catalog: Catalog) -> Iterator[tuple[str, Fields]]:
        sample_key, fields = "", Fields()
        for name, place in files_in(read, catalog):
            key, extension = _split_at_extension(posixpath.normpath(name))
            if not extension:
                catalog.stray_files.append(name)
                continue
            if fields and key != sample_key:
                yield sample_key, fields
                fields = {}
            sample_key, fields[extension] = key, place
        if fields and catalog.damage is None:  # the damage may have taken some of this sample's members
            yield sample_key, fields

    def obstacle_to_index(self) -> str:
        return "webdataset groups members by another rule than the index"


@functools.lru_cache(maxsize=1024)
def _path_of_folder(archive: str, folder: str) -> str:
    """Return what the paths of the members in this folder of an archive have ahead of their base names."""
    return member_path(archive, folder + "x")[:-1].replace("\\", "/")


def _with_streams(sample: dict[str, Any]) -> dict[str, Any]:
    """Turn a sample of bytes, as the reader gives it, into one of streams whose key is a whole path."""
    folder, slash, stem = sample.pop("__key__").rpartition("/")
    key = _path_of_folder(sample.pop("__url__"), folder + slash) + stem
    streams: dict[str, Any] = {"__key__": key}
    for extension, data in sample.items():
        streams[extension] = stream_of_bytes(data, key + extension)
    return streams


class _GroupByPath(Operator):
    """Its state is that of its input after the last member of a sample."""

    name = "webdataset"
    behaviour = Behaviour(Effect.WRAPS, Drops.BY_POSITION)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        sample_key, extensions, members = "", list[str](), list[Item]()
        for item, after in with_downloads(node.input, context, state):
            if item[2] is Member:
                path = member_path(*item[1])
            else:
                path, item = _path_and_loaded(node, item)
            key, extension = _split_at_extension(path)
            if not extension:
                continue
            if members and key != sample_key:
                yield _sample(sample_key, extensions, members), state
                extensions, members = [], []
            sample_key, state = key, after
            extensions.append(extension)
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
