"""Reading the members of tars with the library's own reader."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from shardpipes._compat.ported.openers import Opener
from shardpipes._compat.ported.streams import LazyStream, stream_of_bytes
from shardpipes._errors import Damage, ShardError, shown
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.routes import ReadOptions
from shardpipes._formats.shard_format import Samples, ShardFormat
from shardpipes._formats.tar.headers import BLOCK, END, FILE, walk_headers
from shardpipes._formats.tar.tar_format import TarFormat
from shardpipes._graph.pipe import Pipe, add_stage, info_of, inputs_of, recipe_of, stage_of
from shardpipes._io.spooled_download import SpooledDownload
from shardpipes._io.stores import ByteRange, Fields, Read
from shardpipes._io.urls import Options
from shardpipes._model.blocks import Blocks, one_by_one
from shardpipes._model.item import Item, Origin, State, Stream, locate
from shardpipes._model.references import StoredSample
from shardpipes._model.shard_slice import slice_to_read
from shardpipes._model.stream_info import Kind
from shardpipes._order.interleave import OpenShard, Start
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._sources.readers.read_shards import ReadShards

_IGNORE_VALUES = ("shuffle", "sharding_filter", "cycle", "header")
"""These stages do the same to the names of files as to the opened files."""


def member_path(archive: str, name: str) -> str:
    return os.path.normpath(os.path.join(shown(archive), name))


def read_members_by_name(opened: Pipe) -> Pipe | None:
    """Return a pipe of the members of these tars that reads them by name, if they come from a plain opener.

    Such a pipe gives references in place of bytes, and downloads with retries and ahead of time.
    """
    if (found := _without_opener(opened)) is None:
        return None
    names, opener = found
    stage = ReadMembers(EveryMember(), 1, None, ReadOptions(None, None, None), opener.options)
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
class EveryMember(TarFormat):
    """Tars in which each file is a sample of its own, whatever its name."""

    stage_name: ClassVar[str] = "load_from_tar"

    def scan(self, read: Read) -> Catalog:
        catalog = Catalog()
        catalog.add(self.samples_in(read, catalog))
        return catalog

    def samples_in(self, read: Read, catalog: Catalog) -> Iterator[tuple[str, Fields]]:
        return ((name, {"data": place}) for name, place in files_in(read, catalog))

    def scan_download(
        self,
        download: SpooledDownload,
        restart: Callable[[], SpooledDownload],
        catalog: Catalog,
        wait: bool | None,
    ) -> Samples:
        for name, fields in self.samples_in(download.read, catalog):
            span = download.span(fields.values())
            download.release_before(max(fields.values())[0] - BLOCK)
            yield name, span, fields
        catalog.record_failure(download.failure)

    def obstacle_to_index(self) -> str:
        return "load_from_tar gives members, not samples"

    def loses_stray_files(self) -> bool:
        """torchdata defines these stages to pass over links, and over files with no extension."""
        return False

    fast_paths = ShardFormat.fast_paths


def files_in(read: Read, catalog: Catalog) -> Iterator[tuple[str, ByteRange]]:
    """Give each file once the next header shows that it is whole. Damage and links go into the catalog."""
    latest: tuple[str, ByteRange] | None = None
    try:
        for kind, name, offset, size, _ in walk_headers(read):
            if latest is not None:
                yield latest
            latest = (name, (offset, size)) if kind == FILE else None
            if kind not in (FILE, END):
                catalog.stray_files.append(name)
    except Damage as damage:
        catalog.damage = damage


@dataclass
class ReadWithOptions(ReadShards):
    """A reader of shards that were not listed, and so do not bring their `storage_options` with them."""

    storage_options: Options

    def _interleaved(self, node: Node, context: Context, state: State, start: Start) -> Blocks:
        def start_with_options(item: Item, skipped: int) -> OpenShard:
            part = slice_to_read(item, node.label)
            shard = part.shard._replace(options=self.storage_options or part.shard.options)
            return start((item[0], (shard.url, None, part._replace(shard=shard)), None, shard.url), skipped)

        return super()._interleaved(node, context, state, start_with_options)


class ReadMembers(ReadWithOptions):
    reads_parts_of_shards = False  # the members of a sample must reach the same rank
    gives_blocks = False

    def run(self, node: Node, context: Context, state: State) -> Stream:
        for (uid, origin, _, data), after in one_by_one(self.blocks(node, context, state)):
            yield (uid, origin, Member, data), after

    survey = Operator.survey
    count_after = Operator.count_after


class Member(StoredSample):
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
        locate(error, EveryMember.stage_name, origin)
        raise
    return content
