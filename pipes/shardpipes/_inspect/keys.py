"""`keys_at`, which names the samples of one batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, repeat
from typing import Any

from shardpipes._build.tree import build
from shardpipes._errors import GraphError, StateError, plural
from shardpipes._graph.checks import whole_number
from shardpipes._graph.files import files_read_by
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Effect
from shardpipes._loader.position import LoaderPosition
from shardpipes._loader.resuming.comparison import Comparison
from shardpipes._loader.state import restore
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.item import Item, Origin, State, load
from shardpipes._model.origins import samples_in
from shardpipes._model.state import RankPosition
from shardpipes._plan.planner import make_plan
from shardpipes._runtime.downloads import with_downloads
from shardpipes._runtime.node import Node

_NAME = "keys_at"


class NoSuchStep(GraphError):
    """The rank has run out of batches before the step that was asked for."""


@builtin
def keys_at(
    pipe: Pipe,
    step: int,
    *,
    state: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    epoch: int | None = None,
    seed: int | None = None,
    rank: int = 0,
    world_size: int | None = None,
) -> list[str]:
    """Return the keys of the samples in one rank's batch, where `step` 0 is the epoch's first.

    No sample is read, unless a stage needs the values to know where the batches end, as `pack` does. Where
    several files have a key, it comes with the end of its file's path, as `exclude` takes it.

    Args:
        state: A loader's state that was saved with this graph, which gives the seed, the epoch and the world
            size. The step may lie before it or after it, but not before the run's latest change. With no
            state, the answer is for an epoch that has never been changed, by default epoch 0 of seed 0 on
            one rank.

    >>> sp.from_iterable("abcde").batch(2).keys_at(1)  # the items of a list are known by their indexes
    [2, 3]
    """
    step, rank = whole_number(_NAME, "step", step), whole_number(_NAME, "rank", rank)
    return keys_in_run(pipe, position_for(pipe, state, epoch, seed, world_size), rank, step)


def position_for(pipe: Pipe, state: Any, epoch: Any, seed: Any, world_size: Any) -> LoaderPosition:
    """Check the arguments of `keys_at`, and return the position that they stand for."""
    if state is None:
        start = LoaderPosition(
            whole_number(_NAME, "seed", seed or 0), whole_number(_NAME, "epoch", epoch or 0)
        )
        return start.on(whole_number(_NAME, "world_size", 1 if world_size is None else world_size, least=1))
    if (epoch, seed, world_size) != (None, None, None):
        raise GraphError(
            "a state has the epoch, the seed and the world size, so leave those out.", stage=_NAME
        )
    saved = restore(state).upgraded_for(pipe).with_its_sections(pipe)
    position = saved.position
    if changes := Comparison(saved, pipe, is_thorough=False).changes:
        raise StateError(f"The state is from another graph or other data: {'; '.join(changes)}.", stage=_NAME)
    has_changed = position.dealt or position.step != max(
        (at.steps for at in position.rank_positions.values()), default=0
    )
    if position.counted is None or (position.finished and has_changed):
        raise StateError("The state is from between two epochs. Use one from within the epoch.", stage=_NAME)
    return position


def keys_in_run(pipe: Pipe, position: LoaderPosition, rank: int, step: int) -> list[str]:
    if rank >= position.world_size:
        raise GraphError(
            f"there is no rank {rank} where the world_size is {position.world_size}.", stage=_NAME
        )
    root = build(make_plan(pipe).root)
    context = position.context(rank, position.world_size, counted=info_of(pipe).counted)
    start, to_skip = _nearest_start(position, rank, step)
    needs_values = any(map(_hides_origins, root.walk()))
    while root.program is not None and not (root.drops or needs_values):
        root = root.input  # the last stages change the values alone
    with globals_kept():
        start, passed = root.skipped(context, start, to_skip)
        stream = with_downloads(root, context, start) if needs_values else root.run(context, start)
        for item, _ in islice(stream, int(passed == to_skip)):
            return list(map(files_read_by(pipe).long_key, _origins_of(item, needs_value=needs_values)))
    raise NoSuchStep(
        f"rank {rank} has {plural(step - to_skip + passed, 'step')} of its own in this epoch, so there is no "
        f"step {step}. Any later steps are padding, which repeats the rank's batches from its first.",
        stage=_NAME,
    )


def _nearest_start(position: LoaderPosition, rank: int, step: int) -> tuple[State, int]:
    """Return the latest known state of a rank's stream ahead of a step, and the steps in between."""
    if position.counted is None:
        return None, step
    own = position.rank_positions.get(rank)
    # Since the latest change, the ranks have counted their steps from this step of the epoch.
    first = position.step - (own or next(iter(position.rank_positions.values()))).steps
    since_change = position.handed_over.get(rank) if position.dealt else RankPosition()
    for start in own, since_change:
        if start is not None and first + start.taken <= step:
            return start.stream, step - first - start.taken
    if since_change is None:
        raise StateError(f"The state lacks rank {rank}. Pass a list of all ranks' states.", stage=_NAME)
    raise StateError(
        f"The run was changed at step {first + since_change.taken}, and the state knows nothing of the order "
        f"before that. For step {step}, use a state from before the change, with the graph that it had.",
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
