"""Working out what each rank would get from a pipe, without decoding anything."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, Literal

from shardpipes._build.tree import build
from shardpipes._errors import GraphError
from shardpipes._graph import checks
from shardpipes._graph.item_stage import Returns
from shardpipes._graph.pipe import Pipe, info_of, shards_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Effect
from shardpipes._inspect.dry_run_view import DryRun
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.item import Origin
from shardpipes._plan.nodes import PlanNode
from shardpipes._plan.planner import make_plan
from shardpipes._plan.validate import raise_problems
from shardpipes._runtime.context import Context


@builtin
def dry_run(
    pipe: Pipe,
    world_size: int = 1,
    *,
    seed: int = 0,
    epoch: int = 0,
    uneven: Literal["pad", "drop", "allow"] = "pad",
    steps: int | None = None,
) -> DryRun:
    """Work out each rank's samples, steps and padding in an epoch, and how well the batches mix the shards.

    This plans every rank's epoch in this process, or only the first `steps` steps of it. Nothing is decoded
    unless a stage, such as a filter, needs the values. So the result assumes that no sample is skipped.

    >>> sp.from_iterable(range(5)).sharding_filter().batch(2).dry_run(2).ranks[1]
    {'samples': 2, 'steps': 2, 'padding': 1, 'dropped': 0}
    """
    if steps is None:
        checks.needs_an_end("dry_run", pipe, "Give it a number of steps.")
    else:
        checks.whole_number("dry_run", "steps", steps, least=1)
    if uneven not in ("pad", "drop", "allow"):
        raise GraphError(f'uneven must be "pad", "drop" or "allow", not {uneven!r}.', stage="dry_run")
    seed = checks.whole_number("dry_run", "seed", seed)
    epoch = checks.whole_number("dry_run", "epoch", epoch)
    world_size = checks.whole_number("dry_run", "world_size", world_size, least=1)
    plan = make_plan(pipe)
    root = build(_without_unneeded_programs(plan.root))
    raise_problems(plan.problems, world_size=world_size, is_resized=False, is_earlier=False)
    numbers = {url: number for number, url in enumerate(dict.fromkeys(one.url for one in shards_of(pipe)))}
    ranks = []
    with globals_kept():
        for rank in range(world_size):
            stream = islice(root.run(Context(seed, epoch, rank, world_size, info_of(pipe).counted)), steps)
            ranks.append([list(_samples_of(origin)) for (_, origin, _, _), _ in stream])
    keys = defaultdict(set)
    for url, key in (sample for own in ranks for batch in own for sample in batch):
        keys[url].add(key)
    places = {url: _places(own) for url, own in keys.items()}
    return DryRun(
        [
            [
                [(numbers.setdefault(url, len(numbers)), places[url][key]) for url, key in batch]
                for batch in own
            ]
            for own in ranks
        ],
        uneven,
    )


def _places(keys: set[Any]) -> dict[Any, int]:
    """Return where these keys are in their file. A row's key says so, and a tar's are taken as sorted."""
    if all(re.fullmatch(r"(?s).*/[0-9]+", str(key)) for key in keys):
        return {key: int(key.rpartition("/")[2]) % 2**40 for key in keys}
    return {key: place for place, key in enumerate(sorted(keys, key=lambda key: (len(str(key)), str(key))))}


def _without_unneeded_programs(node: PlanNode) -> PlanNode:
    """Return the plan without the programs whose results no later stage looks at."""
    program = node.program
    if program is not None and all(step.stage.returns is Returns.ITEM for step in program.steps):
        return _without_unneeded_programs(node.input)
    if node.effect in (Effect.COMPUTES, Effect.ITERATES, Effect.REGROUPS, Effect.READS):
        return node
    return replace(node, inputs=tuple(map(_without_unneeded_programs, node.inputs)))


def _samples_of(origin: Origin) -> Iterator[tuple[Any, Any]]:
    """Give the URL and the key of each sample in an item, which may be a batch."""
    if type(origin) is not tuple:
        for member in origin:
            yield from _samples_of(member)
    else:
        yield origin[0], origin[0] and origin[1]
