"""Writing one shard for each input shard, on any number of ranks and over any number of attempts.

Each input shard goes through the graph by itself. So an output does not depend on which rank wrote it or
on what else was missing, and one whose receipt is for today's input needs no more work.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import compress
from typing import Any

from shardpipes._errors import GraphError, plural, shown
from shardpipes._exec.read import read
from shardpipes._formats.shard_format import COMPRESSED, file_name
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, info_of, inputs_of, label_of, pipes_in, shards_of, stage_of
from shardpipes._graph.stage import BatchStage, Drops, Effect
from shardpipes._io import objects, urls
from shardpipes._io.thread_pool import concurrently
from shardpipes._io.urls import common_folder
from shardpipes._loader.loader import Loader
from shardpipes._model.shard_table import plain_names
from shardpipes._runtime.context import Run, log
from shardpipes._sources.list_shards import ListShards
from shardpipes._writing.counts_file import note_indexed, write_waiting_counts
from shardpipes._writing.receipts import read_receipt, write_receipt
from shardpipes._writing.shard_writer import NUMBER
from shardpipes._writing.tar_writer import TarWriter

_MARK = "{shard}"
_EXTENSION = re.compile(rf"(?i)\.[a-z]\w*({COMPRESSED})?$")


def is_for_each_shard(pattern: Any) -> bool:
    return (
        isinstance(pattern, str | os.PathLike) and _MARK in str(pattern) and not NUMBER.search(str(pattern))
    )


def output_names(pipe: Pipe, pattern: str | os.PathLike[str]) -> list[str]:
    """Return the output of each input shard, after checking that the graph can run on each by itself."""
    for part in pipes_in(pipe):
        if not _suits_single_shards(part):
            raise GraphError(
                f"with {_MARK} in the pattern, each shard of one list_shards goes through the graph alone, "
                f"which would change what {label_of(part)} does. Leave it out, or number shards with %06d.",
                stage="save",
            )
    shards = shards_of(pipe)
    names = plain_names(shards)
    root = len(common_folder(names))
    stems = [
        _EXTENSION.sub("", file_name(shard.url) if urls.protocol(shard.url) == "pipe" else name[root:])
        for shard, name in zip(shards, names, strict=True)
    ]
    outputs = [urls.absolute(os.fspath(pattern).replace(_MARK, stem)) for stem in stems]
    taken = {_real(shard.path) for shard in shards}
    for shard, stem, output in zip(shards, stems, outputs, strict=True):
        if _real(output) in taken or not stem or ".." in stem.split("/"):
            problem = f"its output would be {shown(output)!r}, which is an input, or is not its alone."
            raise GraphError(f"{problem} Save under other names.", stage="save", url=shard.url)
        taken.add(_real(output))
    return outputs


def _suits_single_shards(part: Pipe) -> bool:
    stage = stage_of(part)
    effect, drops = stage.behaviour[:2]
    if not inputs_of(part):
        return isinstance(stage, ListShards)
    counts_items = Drops.BY_POSITION in drops and effect is not Effect.WRAPS
    drops_last = isinstance(stage, BatchStage) and stage.drop_last
    return len(inputs_of(part)) == 1 and not (counts_items or drops_last or effect is Effect.RENUMBERS)


def _real(name: str) -> str:
    return name if urls.protocol(name) else os.path.realpath(name)


def save_each_shard(
    loader: Loader,
    outputs: list[str],
    *,
    overwrite: bool = False,
    index: bool = True,
    post: Callable[[str], object] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **others: Any,
) -> list[str]:
    """Write this rank's outputs that are missing. The loader's pipe gives encoded samples."""
    if others:
        raise GraphError(f"with {_MARK} in the pattern, there is no option {min(others)!r}.", stage="save")
    session, start, run = loader.session, loader.schedule.upcoming, Run()
    # The shards are dealt before any is looked for, since a quicker rank may have written some by now.
    own = range(session.ranks.rank, len(outputs), session.ranks.world_size)
    sources = shards_of(session.pipe)
    targets = {place: urls.Shard(outputs[place], options=storage_options) for place in own}
    kept = [False] * len(own)
    if not checks.flag("save", "overwrite", overwrite):
        kept = concurrently(lambda place: _is_done(targets[place], sources[place]), list(own))
    if any(kept):
        log.warning(
            "save keeps %s from before. To write them again, pass overwrite=True.", plural(sum(kept), "shard")
        )
    context, served = start.context(0, 1, counted=info_of(session.pipe).counted), session.begin(start)
    try:
        for place in compress(own, kept) if index else ():
            note_indexed(targets[place])  # an earlier call may have been killed before it wrote the counts
        for place in (place for place, is_kept in zip(own, kept, strict=True) if not is_kept):
            write_receipt(targets[place], sources[place], is_done=False)
            with (
                TarWriter(
                    outputs[place], overwrite=True, index=index, storage_options=storage_options
                ) as writer,
                closing(read(served, replace(context, only_shard=place, run=run))) as samples,
            ):
                for sample, _ in samples:
                    writer._add(sample)
            if post is not None:
                post(outputs[place])
            write_receipt(targets[place], sources[place], is_done=True)
    finally:
        write_waiting_counts()
    run.finish()
    return [outputs[place] for place in own]


def _is_done(output: urls.Shard, source: urls.Shard) -> bool:
    """An output that has no receipt is not known to be this library's, and is never written over unasked."""
    if not objects.exists(output.url, output.options):
        return False
    receipt = read_receipt(output)
    return receipt is None or (receipt.is_done and receipt.is_for(source))
