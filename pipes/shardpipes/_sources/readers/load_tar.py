"""The stage that gives the members of tar files."""

from __future__ import annotations

import os
from typing import cast

from shardpipes._formats.tar.tar_format import TarFormat
from shardpipes._graph.pipe import Pipe, add_stage, stage_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.skip_policy import OnError
from shardpipes._model.blocks import one_by_one
from shardpipes._model.item import State, Stream
from shardpipes._model.keyed_random import mix
from shardpipes._model.references import StoredMember
from shardpipes._model.state import PartlyGiven
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._sources.readers.read_shards import ReadShards, read_shards


@builtin
def load_tar(
    pipe: Pipe,
    *,
    interleave: int | None = None,
    on_error: OnError = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    whole_shards: bool | None = None,
) -> Pipe:
    """Give the members of each tar as `{"__url__", "name", "data"}`, with those of one sample together.

    Args:
        interleave: How many shards are read at a time, a sample from each in turn. The default is 16
            after a shuffle or `resample`, else 1.
        on_error: `"skip"` gives the whole samples ahead of the damage in a shard, and goes on with the
            next. A sample with a repeated member or a broken link is left out alone. A shard whose bytes
            cannot be got is always an error.
        cache_dir: A local folder that keeps remote shards. Ranks and jobs may share it.
        cache_size: Its limit, in bytes or as in `"500GB"`. The default is half of the disk's room.
        whole_shards: Whether to wait for the end of a remote or compressed shard before its first sample,
            in case a sample's members are apart. By default it waits unless both ends look orderly.
    """
    samples = read_shards(
        pipe, TarFormat(whole_names=True), interleave, on_error, cache_dir, cache_size, whole_shards
    )
    reader = cast(ReadShards, stage_of(samples))
    stage = reader.as_kind(LoadTar, reader.shard_format)
    return add_stage(pipe, stage, kind=Kind.MEMBERS, shard_format=stage.shard_format)


class LoadTar(ReadShards):
    """It takes each sample apart into its members. If `group_by_key` follows, the planner fuses the two."""

    gives_blocks = False

    def run(self, node: Node, context: Context, state: State) -> Stream:
        before, given = node.load_state(state, PartlyGiven(None, 0))
        samples = one_by_one(self.blocks(node, context, before))
        for (uid, (url, _, *source), _, (store, members)), after in samples:
            for count, (name, place) in enumerate(members.items(), 1):
                if count > given:
                    item = mix(uid) + count, (url, name, *source), StoredMember, (store, place)
                    is_last = count == len(members)
                    yield item, PartlyGiven(after, 0) if is_last else PartlyGiven(before, count)
            before, given = after, 0

    survey = Operator.survey
    count_after = Operator.count_after
