"""Writing a pipe's samples to shards."""

from __future__ import annotations

import os
import sys
from typing import Any

from shardpipes._errors import GraphError
from shardpipes._exec.services.distributed import Ranks, ranks_of
from shardpipes._exec.services.interface import ReadingServiceInterface
from shardpipes._exec.services.multiprocess import MultiProcessingReadingService
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage, info_of, shards_of
from shardpipes._graph.registry import builtin
from shardpipes._loader.loader import temporary_loader
from shardpipes._plan.nodes import nodes_of
from shardpipes._plan.validate import is_divided
from shardpipes._writing.each_shard import is_for_each_shard, output_names, save_each_shard
from shardpipes._writing.samples import encoded
from shardpipes._writing.shard_writer import ShardWriter, could_write

_RANK = "{rank}"


@builtin
def save(
    pipe: Pipe,
    pattern: str | os.PathLike[str],
    *,
    reading_service: ReadingServiceInterface | None = None,
    seed: int = 0,
    **options: Any,
) -> list[str]:
    """Write the samples of one epoch to shards, and return their names.

    The graph and the encoding run on `reading_service`, by default a worker for each usable core. The bytes
    do not depend on it. The other options are those of `ShardWriter`.

    A pattern such as `"embeddings/{shard}.tar"` writes one shard for each input shard, which `join` pairs
    again. The ranks then divide the shards, each returns the names of its own, and those that are done are
    kept.

    On several ranks, a graph that is split gives each rank its own part. Put `{rank}` into a numbered
    pattern, and call this on all of them. No rank waits for another.
    """
    checks.needs_samples("save", pipe)
    checks.needs_an_end("save", pipe, "Add .header(n).")
    if info_of(pipe).device_stages:
        raise GraphError("it encodes images in the workers. Leave out the crop's device.", stage="save")
    if reading_service is None:
        reading_service = MultiProcessingReadingService(0 if sys.platform == "win32" else "auto")
    pattern = _for_this_rank(pipe, pattern, ranks_of(reading_service))
    outputs = output_names(pipe, pattern) if is_for_each_shard(pattern) else None
    if own := next((shard for shard in shards_of(pipe) if could_write(pattern, shard.path)), None):
        raise GraphError(
            "the graph reads it, so it cannot be written before the graph has ended. Save under other names.",
            stage="save",
            url=own.url,
        )
    samples, seed = add_stage(pipe, ItemStage("save", encoded)), checks.whole_number("save", "seed", seed)
    if outputs is not None:
        with temporary_loader(samples, reading_service, seed) as loader:
            return save_each_shard(loader, outputs, **options)
    with (
        temporary_loader(samples, reading_service, seed) as loader,
        ShardWriter(pattern, **options) as writer,
    ):
        for sample in loader.new_pass():
            writer._add(sample)
    return writer.shards


def _for_this_rank(pipe: Pipe, pattern: Any, ranks: Ranks) -> Any:
    """Fill in the rank. Without it, one rank's part could pass for the whole, or replace another's."""
    if _RANK in str(pattern):
        if ranks.world_size > 1 and not is_divided(nodes_of(pipe)):
            raise GraphError(f"with {_RANK} in the pattern, the graph needs a sharding_filter.", stage="save")
        return os.fspath(pattern).replace(_RANK, f"{ranks.rank:05d}")
    if (
        ranks.world_size > 1
        and info_of(pipe).differs_by_rank
        and not (ranks.named or is_for_each_shard(pattern))
    ):
        raise GraphError(
            f"the graph is split among {ranks.world_size} ranks. Put {_RANK} into the pattern and call save "
            "on all of them. To save everything from one rank, pass "
            "reading_service=sp.DistributedReadingService(rank=0, world_size=1).",
            stage="save",
        )
    return pattern
