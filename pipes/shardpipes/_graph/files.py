"""Finding the files that a graph reads."""

from __future__ import annotations

from collections.abc import Sequence

from shardpipes._formats.shard_format import ShardFormat
from shardpipes._graph.pipe import Pipe, info_of, inputs_of, pipes_in, stage_of
from shardpipes._graph.stage import Effect
from shardpipes._io.urls import Shard
from shardpipes._model.keys import Files
from shardpipes._model.stream_info import Kind

_KEEP_NAMES = Effect.LISTS, Effect.NONE, Effect.PASSES, Effect.RENUMBERS


def files_read_by(pipe: Pipe) -> Files:
    """Return the files of all the graph's readers, as far as they are known before it runs."""
    read: list[tuple[ShardFormat, Sequence[Shard]]] = []
    is_complete, waiting = True, [(pipe, info_of(pipe).shard_format)]
    while waiting:
        part, shard_format = waiting.pop()
        if info_of(part).kind is not Kind.MEMBERS:  # the stage that groups members has the rule for keys
            shard_format = info_of(part).shard_format
        if shard_format is None:
            continue
        if any(info_of(source).shard_format is not None for source in inputs_of(part)):
            waiting += [(source, shard_format) for source in inputs_of(part)]
            continue
        stages = [stage_of(one) for source in inputs_of(part) for one in pipes_in(source)]
        is_complete &= all(stage.behaviour.effect in _KEEP_NAMES or stage.only_filters for stage in stages)
        read += [(shard_format, stage.files) for stage in stages]
    return Files(read, is_complete=is_complete and any(shards for _, shards in read))
