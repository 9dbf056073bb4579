"""The stage that reads shards."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from shardpipes._core import checks
from shardpipes._core.context import Context, log
from shardpipes._core.item import Item, State, Stream, load, locate
from shardpipes._core.keys import mix
from shardpipes._core.pipe import Pipe
from shardpipes._core.plan import Node
from shardpipes._core.registry import builtin
from shardpipes._core.skipping import Drought, OnError, Skip, Tally, skip_policy
from shardpipes._core.stage import Kind, Stage
from shardpipes._errors import GraphError, PipeError, ShardError, summary
from shardpipes._stages.interleaving import interleave
from shardpipes._stages.references import StoredMember, StoredSample
from shardpipes._storage.files import close_files
from shardpipes._storage.names import KeyRule, first_dot
from shardpipes._storage.opening import Opener, OpenShard


@builtin
def load_tar(pipe: Pipe, *, interleave: int | None = None, on_error: OnError = "raise") -> Pipe:
    """The members of each shard, as `{"__url__", "name", "data"}`, those of one sample together.

    Args:
        interleave: How many shards are read at a time, a sample from each in turn. The default is 16
            after a shuffle or `resample`, else 1.
        on_error: `"skip"` gives the whole samples ahead of the damage in a shard, and goes on with the
            next. A shard that cannot be read at all is always an error.
    """
    if pipe._flow.kind not in (Kind.SHARDS, Kind.UNKNOWN):
        raise GraphError(f"it works on shard names, but gets {pipe._flow.kind.value}.", stage=LoadTar.name)
    if interleave is None:
        interleave = 16 if pipe._flow.shuffled else 1
    width = checks.whole_number(LoadTar.name, "interleave", interleave, least=1)
    return pipe._then(LoadTar(width, skip_policy(LoadTar.name, on_error)), kind=Kind.MEMBERS)


@dataclass
class LoadTar(Stage):
    width: int
    skip: Skip | None
    name = "load_tar"
    defers = True

    def run(self, node: Node, context: Context, state: State) -> Stream:
        """The state is that ahead of the current sample, and how many of its members are out."""
        before, given = state or (None, 0)
        for (uid, (url, _), _, (store, members)), after in self.samples(node, context, before, None):
            for count, (name, place) in enumerate(members.items(), 1):
                if count > given:
                    item = mix(uid) + count, (url, name), StoredMember, (store, place)
                    yield item, (after, 0) if count == len(members) else (before, count)
            before, given = after, 0

    def samples(self, node: Node, context: Context, state: State, rule: KeyRule | None) -> Stream:
        """Without a rule, samples whose fields go by the names of their members."""
        run = context.run
        opener = Opener(rule or first_dot, whole_names=rule is None, threads=self.width, scratch=run.scratch)
        reader = _Reader(node, opener, Tally(self.skip, run) if self.skip else None, Drought(run, patience=1))
        shards = replace(context, may_cut=True)
        try:
            with closing(opener):
                yield from interleave(lambda at: node.input.run(shards, at), reader.start, self.width, state)
        finally:
            close_files()
        if reader.tally and state is None and not reader.found_any:
            reader.tally.check_some_passed()

    def length(self, context: Context, *inputs: int | None) -> None:
        return None

    def signature(self) -> dict[str, Any]:
        return {"interleave": self.width}


@dataclass
class _Reader:
    node: Node
    opener: Opener
    tally: Tally | None
    drought: Drought
    found_any: bool = False

    def start(self, shard: Item) -> Iterator[Item]:
        url = load(shard)
        if not isinstance(url, str | os.PathLike):
            raise GraphError(
                f"it works on shard names, but gets {type(url).__name__}.", stage=self.node.label
            )
        url = os.fspath(url)
        return self._samples(shard, url, self.opener.open(url))

    def _samples(self, shard: Item, url: str, opening: Future[OpenShard]) -> Iterator[Item]:
        label = self.node.label
        try:
            store, catalog = opening.result()
        except PipeError as error:
            raise locate(ShardError(error.args[0], url=url), label, None) from error.__cause__
        except Exception as error:
            raise ShardError(summary(error), stage=label, url=url) from error
        if catalog.strays:
            log.warning(
                "%r: %d files belong to no sample, such as %r", url, len(catalog.strays), catalog.strays[0]
            )
        origin = shard[1]
        least, most, units = origin[2] if isinstance(origin, tuple) and len(origin) > 2 else (0, 1, 1)
        first, ordinal = mix(shard[0]), -1
        for ordinal, (key, fields) in enumerate(catalog):
            if least <= ordinal % units < most:
                self.drought.misses = 0
                yield first + ordinal, (url, key), StoredSample, (store, fields)
        damage = catalog.damage and ShardError(
            catalog.damage.args[0], stage=label, url=url, key=catalog.damage.key
        )
        if self.tally:
            self.tally.record(damage)
        elif damage:
            raise damage
        self.found_any |= ordinal >= least
        if ordinal < least and self.node.flow.endless and self.drought.hopeless():
            seen = (
                f" It has files, such as {catalog.strays[0]!r}, that have no extension."
                if catalog.strays
                else ""
            )
            raise ShardError(f"neither this shard nor any other holds a sample.{seen}", stage=label, url=url)
