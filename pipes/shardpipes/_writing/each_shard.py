"""Writing one shard for each input shard, on any number of ranks and over any number of attempts.

Each input shard goes through the graph by itself. So an output does not depend on which rank wrote it or
on what else was missing, and one whose receipt is for today's input needs no more work.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import compress
from typing import Any

from shardpipes._errors import GraphError, ShardError, plural, shown
from shardpipes._exec.read import read
from shardpipes._formats.shard_format import COMPRESSED, file_name
from shardpipes._formats.tokens.token_format import TokenFormat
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
from shardpipes._writing.receipts import Receipt, read_receipt, write_receipt
from shardpipes._writing.shard_writer import NUMBER
from shardpipes._writing.tar_writer import TarWriter

_MARK = "{shard}"
_EXTENSION = re.compile(rf"(?i)\.[a-z]\w*({COMPRESSED})?$")


def is_for_each_shard(pattern: Any) -> bool:
    return (
        isinstance(pattern, str | os.PathLike) and _MARK in str(pattern) and not NUMBER.search(str(pattern))
    )


def output_names(pipe: Pipe, pattern: str | os.PathLike[str], stage: str = "save") -> list[str]:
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
            raise GraphError(f"{problem} Save under other names.", stage=stage, url=shard.url)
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
    job = EachShard(loader, outputs, storage_options, overwrite=checks.flag("save", "overwrite", overwrite))
    if job.kept:
        log.warning(
            "save keeps %s from before. To write them again, pass overwrite=True.",
            plural(len(job.kept), "shard"),
        )
    try:
        for target in job.kept if index else ():
            note_indexed(target)  # an earlier call may have been killed before it wrote the counts
        with closing(job.missing()) as missing:
            for output, samples in missing:
                with TarWriter(
                    output, overwrite=True, index=index, storage_options=storage_options
                ) as writer:
                    for sample in samples:
                        writer._add(sample)
                if post is not None:
                    post(output)
    finally:
        write_waiting_counts()
    return [target.url for target in job.targets.values()]


class EachShard:
    """This rank's part of a job that has an output for each input shard of the loader's pipe."""

    def __init__(
        self, loader: Loader, outputs: list[str], options: urls.Options, *, overwrite: bool, recipe: str = ""
    ) -> None:
        """`recipe` stands for all that the outputs depend on besides their inputs, if that is known."""
        self._loader, self._recipe, self._sources = loader, recipe, shards_of(loader.session.pipe)
        # The shards are dealt before any is looked for, since a quicker rank may have written some by now.
        own = range(loader.session.ranks.rank, len(outputs), loader.session.ranks.world_size)
        self.targets = {place: urls.Shard(outputs[place], options=options) for place in own}
        are_done = [False] * len(own) if overwrite else concurrently(self._is_done, list(own))
        self.kept = list(compress(self.targets.values(), are_done))
        self._missing = [place for place, is_done in zip(own, are_done, strict=True) if not is_done]

    def missing(self) -> Generator[tuple[str, Iterator[Any]], None, None]:
        """Give each missing output with its items. It counts as done once the next is asked for."""
        session, start, run = self._loader.session, self._loader.schedule.upcoming, Run()
        context, served = start.context(0, 1, counted=info_of(session.pipe).counted), session.begin(start)
        for place in self._missing:
            target, source = self.targets[place], self._sources[place]
            if read_receipt(target) is not None:
                objects.remove_drafts(target.url)
            write_receipt(target, source, self._recipe, is_done=False)
            with closing(read(served, replace(context, only_shard=place, run=run))) as items:
                yield target.url, (item for item, _ in items)
            write_receipt(target, source, self._recipe, is_done=True)
        run.finish()

    def _is_done(self, place: int) -> bool:
        """An output with no receipt is not known to be this library's, and is never written over unasked."""
        output = self.targets[place]
        if not objects.exists(output.url, output.options):
            return False
        receipt, source = read_receipt(output), self._sources[place]
        if self._recipe:
            return self._has_the_tokens_of(source, output, receipt)
        return receipt is None or (receipt.is_done and receipt.is_for(source))

    def _has_the_tokens_of(self, source: urls.Shard, output: urls.Shard, receipt: Receipt | None) -> bool:
        if receipt is None or (receipt.is_done and receipt.recipe != self._recipe):
            problem = "was not written with this tokenizer and these options"
        elif receipt.is_done and receipt.is_for(source):
            return TokenFormat().published_count(output) is not None
        elif receipt.has_the_name_of(source):
            return False
        else:
            problem = f"has the tokens of another file than {shown(source.url)!r}"
        raise ShardError(
            f"it exists, and {problem}. Choose another folder, or pass --overwrite.", url=output.url
        )
