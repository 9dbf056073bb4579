"""Trying a pipe out: for its speed, and for what each rank would get."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal

from shardpipes._compat.dataloader import DataLoader2
from shardpipes._errors import GraphError
from shardpipes._exec.services.distributed import DistributedReadingService, SequentialReadingService
from shardpipes._exec.services.in_process import InProcessReadingService
from shardpipes._exec.services.interface import ReadingServiceInterface
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.registry import builtin
from shardpipes._inspect.dry_run_view import DryRun
from shardpipes._inspect.profile_view import Profile
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.item import Origin
from shardpipes._plan.plan import Node, plan
from shardpipes._plan.program import Returns
from shardpipes._stages.runtime.context import Context, Run


@builtin
def profile(
    pipe: Pipe, n: int | None = 100, *, reading_service: ReadingServiceInterface | None = None
) -> Profile:
    """Read the first `n` items, or with `None` an epoch, as fast as they come, and give `loader.stats()`.

    >>> import time
    >>> sp.from_iterable(range(3)).map(lambda n: time.sleep(0.2)).profile()["bottleneck"]
    'map(<lambda>)'
    """
    if n is None:
        checks.needs_an_end("profile", pipe._info, "Give it an n.")
    rank, world_size = pipe._cell.place
    alone = DistributedReadingService(rank=rank, world_size=world_size, uneven="allow")
    service = SequentialReadingService(alone, reading_service or InProcessReadingService())
    with DataLoader2(pipe, reading_service=service) as loader:
        loader.set_epoch(pipe._cell.epoch)
        deque(islice(loader, None if n is None else checks.whole_number("profile", "n", n)), 0)
        return loader.stats()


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
    """Each rank's samples, steps and padding in one epoch, and how well its batches mix the shards.

    It plans the epoch of every rank here, or its first `steps`. It decodes nothing unless a stage, such as a
    filter, needs the values, and so takes for granted that no sample is skipped.

    >>> sp.from_iterable(range(5)).sharding_filter().batch(2).dry_run(2).ranks[1]
    {'samples': 2, 'steps': 2, 'padding': 1, 'dropped': 0}
    """
    if steps is None:
        checks.needs_an_end("dry_run", pipe._info, "Give it a number of steps.")
    else:
        checks.whole_number("dry_run", "steps", steps, least=1)
    if uneven not in ("pad", "drop", "allow"):
        raise GraphError(f'uneven must be "pad", "drop" or "allow", not {uneven!r}.', stage="dry_run")
    root, numbers = _bare(plan(pipe)), dict[object, int]()
    context = Context(
        checks.whole_number("dry_run", "seed", seed),
        checks.whole_number("dry_run", "epoch", epoch),
        world_size=checks.whole_number("dry_run", "world_size", world_size, least=1),
        counted=pipe._info.counted,
    )
    for shard in (shard for part in pipe._walk() for shard in getattr(part._stage, "shards", ())):
        numbers.setdefault(shard.url, len(numbers))
    with globals_kept():
        ranks = [
            [
                [numbers.setdefault(url, len(numbers)) for url in _shards(item[1])]
                for item, _ in islice(root.run(replace(context, rank=rank, run=Run())), steps)
            ]
            for rank in range(world_size)
        ]
    return DryRun(ranks, uneven)


def _bare(node: Node) -> Node:
    """Without the programs whose results no later stage looks at."""
    program = node.program
    if program is not None and all(step.stage.returns is Returns.ITEM for step in program.steps):
        return _bare(node.input)
    if program is not None or node.stage.iterates or node.stage.inspects or node.stage.name == "load_tar":
        return node
    return replace(node, inputs=tuple(map(_bare, node.inputs)))


def _shards(origin: Origin) -> Iterator[object]:
    if isinstance(origin, list):
        for member in origin:
            yield from _shards(member)
    else:
        yield origin[0]
