"""Writing a pipe's samples to shards."""

from __future__ import annotations

import os
import sys
from typing import Any

from shardpipes._compat.dataloader import DataLoader2
from shardpipes._errors import GraphError
from shardpipes._exec.services.interface import ReadingServiceInterface
from shardpipes._exec.services.multiprocess import MultiProcessingReadingService
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.registry import builtin
from shardpipes._plan.program import ItemStage
from shardpipes._writing.samples import encoded
from shardpipes._writing.shard_writer import ShardWriter, could_write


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
    """
    checks.needs_samples("save", pipe._info)
    checks.needs_an_end("save", pipe._info, "Add .header(n).")
    sources = [shard for part in pipe._walk() for shard in getattr(part._stage, "shards", ())]
    if own := next((shard for shard in sources if could_write(pattern, shard.path)), None):
        raise GraphError(
            "the graph reads it, so it cannot be written before the graph has ended. Save under other names.",
            stage="save",
            url=own.url,
        )
    if reading_service is None:
        reading_service = MultiProcessingReadingService(0 if sys.platform == "win32" else "auto")
    loader = DataLoader2(pipe._then(ItemStage("save", encoded)), reading_service=reading_service, seed=seed)
    loader.set_epoch(pipe._cell.epoch)
    with ShardWriter(pattern, **options) as writer, loader:
        for sample in loader:
            writer._add(sample)
    return writer.shards
