"""`mix`, the source that gives the shards of several datasets in chosen amounts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple

from shardpipes._errors import GraphError, PipeError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._io.patterns import MOST_SHARDS
from shardpipes._io.urls import Shard
from shardpipes._model.item import Item, State, Stream
from shardpipes._model.keyed_random import digest
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node, Operator
from shardpipes._stages.sources.mixture_file import Entry, read_mixture
from shardpipes._stages.sources.shard_lists import find_shards, info_of_shards, shard_item, shards_signature


def mix(
    spec: str | os.PathLike[str] | Sequence[Mapping[str, Any]] | Mapping[str, Any],
    *,
    epoch_size: int | None = None,
    index: bool | str | os.PathLike[str] = True,
    storage_options: Mapping[str, Any] | None = None,
    allow_commands: bool = False,
) -> Pipe:
    """Make a pipe of the shards of several datasets. Use it in place of `list_shards`.

    Args:
        spec: A YAML file with a list of `datasets`, or that list itself. Each entry has a `shard_path`, and
            may have a `name`, which becomes its samples' `__source__`. Its amount is one of `choose`
            (samples per epoch), `repeat` (times per epoch, which may be a fraction) and `proportion` (of
            `epoch_size`).
        index: Where to keep the counts of shards that have no index, as for `list_shards`.
        allow_commands: Whether to run the `pipe:` commands that a YAML file names.
    """
    if not index:
        raise GraphError("a mixture needs counts, so index must be True, a path or a URL.", stage=_Mix.name)
    is_file = isinstance(spec, str | os.PathLike)
    commands = checks.flag(_Mix.name, "allow_commands", allow_commands) or not is_file
    entries, epoch_size = read_mixture(spec, epoch_size, storage_options)
    shares = _apportion([entry.amount for entry in entries], epoch_size) if epoch_size is not None else None
    sources = []
    for number, entry in enumerate(entries):
        try:
            shards = find_shards(_Mix.name, entry.paths, index, storage_options, commands=commands)
            sources.append(_make_source(entry, shards, shares[number] if shares else None))
        except PipeError as error:
            error.stage, error.args = _Mix.name, (f"{entry.label}: {error.args[0]}",)
            raise
    stage = _Mix(sources)
    return Pipe(stage, (), replace(info_of_shards(stage.shards), mixed=True))


class _Source(NamedTuple):
    """One dataset of a mixture, with its shards listed and counted."""

    name: str
    shards: list[Shard]
    available: int
    """How many samples its shards hold."""
    wanted: int
    """How many samples it contributes to an epoch."""


def _make_source(entry: Entry, shards: list[Shard], share: int | None) -> _Source:
    """Work out how many samples an entry gives. `share` is that number if the entry has a proportion."""
    available = sum(shard.samples or 0 for shard in shards)
    amount = entry.amount * available if entry.kind == "repeat" else entry.amount
    wanted = round(amount) if share is None else share
    if not available and entry.amount:
        raise GraphError("its shards hold no sample.")
    if wanted // max(available, 1) * len(shards) > MOST_SHARDS:
        raise GraphError(f"{wanted:,} samples are more than {MOST_SHARDS:,} readings of a shard.")
    return _Source(entry.name, shards, available, wanted)


def _apportion(weights: list[Fraction], total: int) -> list[int]:
    """Divide `total` into whole numbers in proportion to the weights, rounding up the largest remainders."""
    exact = [weight * total / sum(weights) for weight in weights]
    shares = [int(share) for share in exact]
    for index in sorted(range(len(exact)), key=lambda at: shares[at] - exact[at])[: total - sum(shares)]:
        shares[index] += 1
    return shares


@dataclass
class _Mix(Operator):
    """Gives the shards of each source in turn. Its state is the number of items that it has given."""

    sources: list[_Source]
    name = "mix"
    behaviour = Behaviour(Effect.LISTS)

    def __post_init__(self) -> None:
        self.shards = [shard for source in self.sources for shard in source.shards]

    def run(self, node: Node, context: Context, state: State) -> Stream:
        items = self._items(context.order_seed(node.salt))
        yield from islice(zip(items, count(1)), node.load_state(state, 0), None)

    def length(self, node: Node, context: Context) -> int:
        return sum(1 for _ in self.run(node, context, None))

    def signature(self) -> dict[str, Any]:
        return self._signature

    def _items(self, seed: int) -> Iterator[Item]:
        """Give each source's shards once for every whole lap, and then slices of them for any partial lap."""
        for number, source in enumerate(self.sources):
            whole_laps, rest = divmod(source.wanted, source.available or 1)
            for lap in range(whole_laps + bool(rest)):
                slices: Iterator[ShardSlice] = (ShardSlice(s, None, source.name, lap) for s in source.shards)
                if lap == whole_laps:
                    slices = _partial_lap(slices, rest, source.available, digest(seed, number))
                for uid, shard_slice in enumerate(slices, start=digest(number, lap)):
                    if shard_slice.pick is None or shard_slice.whole_length:
                        yield shard_item(uid, shard_slice)

    @cached_property
    def _signature(self) -> dict[str, Any]:
        """Each source has an entry of its own, so that a mismatch on resume names the source that changed."""
        signature: dict[str, Any] = {"number of entries": len(self.sources)}
        for number, source in enumerate(self.sources, 1):
            shards = f"{digest(shards_signature(source.shards)):016x}"
            signature[f"entry {number}"] = f"{source.wanted} of {source.available} samples, shards {shards}"
        return signature


def _partial_lap(slices: Iterable[ShardSlice], wanted: int, total: int, seed: int) -> Iterator[ShardSlice]:
    """Choose `wanted` of the `total` samples, taking from each shard in proportion to its number of samples.

    The rounding starts from a random offset, so that every sample has the same chance of being chosen.
    """
    remainder = seed % total
    for ordinal, shard_slice in enumerate(slices):
        share, remainder = divmod(remainder + wanted * (shard_slice.shard.samples or 0), total)
        yield shard_slice._replace(pick=(digest(seed, ordinal), share))
