"""`keys_at`, which names the samples of one batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice, repeat
from typing import Any

from shardpipes._build.tree import build
from shardpipes._errors import GraphError, plural
from shardpipes._graph.checks import whole_number
from shardpipes._graph.files import files_read_by
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Effect
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.item import Item, Origin, load
from shardpipes._model.origins import samples_in
from shardpipes._plan.planner import make_plan
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import with_downloads
from shardpipes._runtime.node import Node

_NAME = "keys_at"


class NoSuchStep(GraphError):
    """The rank has run out of batches before the step that was asked for."""


@builtin
def keys_at(
    pipe: Pipe, step: int, *, epoch: int = 0, seed: int = 0, rank: int = 0, world_size: int = 1
) -> list[str]:
    """Return the keys of the samples in one rank's batch, where `step` 0 is the epoch's first.

    No sample is read, unless a stage needs the values to know where the batches end, as `pack` does. The
    answer is that of an epoch which has run on one graph and one number of ranks from its start. Where
    several files have a key, it comes with the end of its file's path, as `exclude` takes it.

    >>> sp.from_iterable("abcde").batch(2).keys_at(1)  # the items of a list are known by their indexes
    [2, 3]
    """
    named = {"step": step, "epoch": epoch, "seed": seed, "rank": rank}
    step, epoch, seed, rank = (whole_number(_NAME, name, value) for name, value in named.items())
    world_size = whole_number(_NAME, "world_size", world_size, least=rank + 1)
    root = build(make_plan(pipe).root)
    context = Context(seed, epoch, rank, world_size, info_of(pipe).counted)
    needs_values = any(map(_hides_origins, root.walk()))
    while root.program is not None and not (root.drops or needs_values):
        root = root.input  # the last stages change the values alone
    stream, count = with_downloads(root, context, None) if needs_values else root.run(context), 0
    with globals_kept():
        for count, (item, _) in enumerate(islice(stream, step + 1), 1):
            if count > step:
                return list(map(files_read_by(pipe).long_key, _origins_of(item, needs_value=needs_values)))
    raise NoSuchStep(
        f"rank {rank} has {plural(count, 'step')} of its own in this epoch, so there is no step {step}. Any "
        "later steps are padding, which repeats the rank's batches from its first.",
        stage=_NAME,
    )


def _hides_origins(node: Node) -> bool:
    """A user's stage may give what it has taken at any time, and `unbatch` gives parts of its input."""
    takes_apart = (
        node.program is not None and node.program.fans_out and any(n.info.batched for n in node.walk())
    )
    return takes_apart or (node.effect is Effect.ITERATES and node.info.shard_format is not None)


def _origins_of(item: Item, *, needs_value: bool) -> list[Origin]:
    if not needs_value:
        return list(samples_in(item[1]))
    if origins := list(_origins_in_value(load(item))):
        return origins
    raise GraphError(
        "the items of compose, scan and unbatch do not say which samples they stem from, unless they are "
        'dicts with a "__key__". Keep that field up to the end of the pipe.',
        stage=_NAME,
    )


def _origins_in_value(value: Any) -> Iterator[Origin]:
    if isinstance(value, Mapping):
        url, found = value.get("__url__"), value.get("__key__", [])
        yield from [(url, found)] if isinstance(found, str) else zip(url or repeat(None), found, strict=False)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _origins_in_value(part)
