"""`mix`, the source that gives the shards of several datasets in chosen amounts."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import islice
from typing import Any

from shardpipes._errors import GraphError, PipeError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe
from shardpipes._io.patterns import MOST_SHARDS
from shardpipes._io.urls import Shard
from shardpipes._model.keyed_random import digest, permuted
from shardpipes._model.keys import with_key_prefixes
from shardpipes._model.ledger import Numbering
from shardpipes._model.shard_slice import ShardSlice
from shardpipes._model.shard_table import Dataset
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._sources.mixture_file import Entry, read_mixture
from shardpipes._sources.shard_lists import find_shards, info_of_shards, shards_signature
from shardpipes._sources.shard_source import ShardSource, first_uid


def mix(
    spec: str | os.PathLike[str] | Sequence[Mapping[str, Any]] | Mapping[str, Any],
    *,
    epoch_size: int | None = None,
    index: bool | str | os.PathLike[str] = True,
    storage_options: Mapping[str, Any] | None = None,
    allow_commands: bool = False,
    carry: bool = False,
) -> Pipe:
    """Make a pipe of the shards of several datasets. Use it in place of `list_shards`.

    Args:
        spec: A YAML file with a list of `datasets`, or that list itself. Each entry has a `shard_path`, and
            may have a `split` of it, and a `name`, which becomes its samples' `__source__`. Its amount is one
            of `choose` (samples per epoch), `repeat` (times per epoch, which may be a fraction) and
            `proportion` (of `epoch_size`).
        index: Where to keep the counts of shards that have no index, as for `list_shards`.
        allow_commands: Whether to run the `pipe:` commands that a YAML file names.
        carry: Whether each epoch, or each lap of a `cycle`, goes on in every dataset where the one before it
            has stopped, so that no sample repeats before its dataset is used up. Without it, each epoch
            chooses its samples afresh.
    """
    if not index:
        raise GraphError("a mixture needs counts, so index must be True, a path or a URL.", stage=Mix.name)
    is_file = isinstance(spec, str | os.PathLike)
    commands = checks.flag(Mix.name, "allow_commands", allow_commands) or not is_file
    entries, epoch_size = read_mixture(spec, epoch_size, storage_options)
    shares = _apportion([entry.amount for entry in entries], epoch_size) if epoch_size is not None else None
    sources = []
    for number, entry in enumerate(entries):
        try:
            shards = find_shards(
                Mix.name, entry.paths, index, storage_options, split=entry.split, commands=commands
            )
            sources.append(_make_source(entry, shards, shares[number] if shares else None))
        except PipeError as error:
            error.stage, error.args = Mix.name, (f"{entry.label}: {error.args[0]}",)
            raise
    named = iter(with_key_prefixes([shard for source in sources for shard in source.shards]))
    sources = [source._replace(shards=list(islice(named, len(source.shards)))) for source in sources]
    stage = Mix(sources, checks.flag(Mix.name, "carry", carry))
    return Pipe(stage, (), replace(info_of_shards(stage.shards), mixed=True))


def _make_source(entry: Entry, shards: list[Shard], share: int | None) -> Dataset:
    """Work out how many samples an entry gives. `share` is that number if the entry has a proportion."""
    available = _samples_in(shards)
    amount = entry.amount * available if entry.kind == "repeat" else entry.amount
    wanted = round(amount) if share is None else share
    if not available and entry.amount:
        for shard in (shard for shard in shards if shard.damage):
            raise GraphError(
                f"its shards hold no sample, and this one is damaged: {shard.damage}", url=shard.url
            )
        raise GraphError("its shards hold no sample.")
    if wanted // max(available, 1) * len(shards) > MOST_SHARDS:
        raise GraphError(f"{wanted:,} samples are more than {MOST_SHARDS:,} readings of a shard.")
    return Dataset(entry.name, shards, wanted)


def _apportion(weights: list[Fraction], total: int) -> list[int]:
    """Divide `total` into whole numbers in proportion to the weights, rounding up the largest remainders."""
    exact = [weight * total / sum(weights) for weight in weights]
    shares = [int(share) for share in exact]
    for index in sorted(range(len(exact)), key=lambda at: shares[at] - exact[at])[: total - sum(shares)]:
        shares[index] += 1
    return shares


@dataclass
class Mix(ShardSource):
    """Gives the shards of each dataset in turn."""

    datasets: list[Dataset] = field()
    takes_up: bool = False
    """Whether each pass takes up the datasets where the pass before it has stopped."""
    name = "mix"
    first_dataset = 0

    def __post_init__(self) -> None:
        self.shards = [shard for dataset in self.datasets for shard in dataset.shards]
        self.damaged_shards = [one for dataset in self.datasets for one in dataset.shards if one.damage]

    def slices(
        self, node: Node, context: Context, numberings: list[Numbering]
    ) -> Iterator[tuple[int, ShardSlice]]:
        if node.repeats_an_epoch and not (self.takes_up or context.is_from_an_earlier_format):
            context = replace(context, epoch=0)
        for dataset, numbering in zip(self.datasets, numberings, strict=True):
            if self.takes_up:
                yield from _next_stretch(dataset, numbering, context.seed, context.pass_number)
            else:
                yield from _fresh_choice(dataset, numbering, context.order_seed(node.salt))

    def length_varies_by_lap(self, node: Node, context: Context) -> bool:
        return self.takes_up

    def signature(self) -> dict[str, Any]:
        return self._signature

    @cached_property
    def _signature(self) -> dict[str, Any]:
        """Each dataset has an entry of its own, so that a mismatch on resume names the one that changed."""
        signature: dict[str, Any] = {"number of entries": len(self.datasets), "carry": self.takes_up}
        for number, dataset in enumerate(self.datasets, 1):
            shards = f"{digest(shards_signature(dataset.shards)):016x}"
            available = _samples_in(dataset.shards)
            signature[f"entry {number}"] = f"{dataset.wanted} of {available} samples, shards {shards}"
        return signature


def _samples_in(shards: list[Shard]) -> int:
    return sum(shard.samples or 0 for shard in shards)


def _fresh_choice(dataset: Dataset, numbering: Numbering, seed: int) -> Iterator[tuple[int, ShardSlice]]:
    """Give a dataset's shards once for every whole lap, and then a part of each for any partial lap.

    That part is in proportion to the shard's number of samples. The rounding starts from a random offset, so
    that every sample has the same chance of being chosen.
    """
    available, seed = _samples_in(dataset.shards) or 1, digest(seed, numbering.dataset)
    whole_laps, rest = divmod(dataset.wanted, available)
    remainder = seed % available
    for lap in range(whole_laps + bool(rest)):
        first, pick = first_uid(numbering.dataset, lap), None
        for number, shard in zip(numbering.shards, dataset.shards, strict=True):
            if lap == whole_laps:
                share, remainder = divmod(remainder + rest * (shard.samples or 0), available)
                pick = digest(seed, number), share
            yield first + number, ShardSlice(shard, None, dataset.name, lap, pick)


def _next_stretch(
    dataset: Dataset, numbering: Numbering, seed: int, passes_before: int
) -> Iterator[tuple[int, ShardSlice]]:
    """Give one pass's stretch of an endless line of the dataset's shards, in a new order for each lap."""
    available = _samples_in(dataset.shards) or 1
    start, stop = passes_before * dataset.wanted, (passes_before + 1) * dataset.wanted
    for count, lap in enumerate(range(start // available, -(-stop // available))):
        end, first = lap * available, first_uid(numbering.dataset, lap)
        lap_seed = digest("carry", seed, numbering.dataset, lap)
        for number, shard in permuted(list(zip(numbering.shards, dataset.shards, strict=True)), lap_seed):
            begin, end = end, end + (shard.samples or 0)
            omitted, wanted = max(start - begin, 0), min(stop, end) - max(start, begin)
            if wanted > 0:
                pick = None if wanted == shard.samples else (digest(lap_seed, number), wanted, omitted)
                yield first + number, ShardSlice(shard, None, dataset.name, count, pick)
