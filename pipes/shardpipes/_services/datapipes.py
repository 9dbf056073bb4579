"""Running a graph of torch datapipes as torchdata did: a copy in each worker, sharded and seeded.

Such a graph is opaque, so its order depends on the number of workers, and it resumes by running again.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info, graph_settings
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.graph import traverse_dps

from shardpipes._core.context import Context, Run
from shardpipes._core.item import State, Stream
from shardpipes._core.keys import digest
from shardpipes._core.pipe import Pipe
from shardpipes._core.plan import Node
from shardpipes._core.replaying import Turn, replay
from shardpipes._core.seeding import seed_globals
from shardpipes._core.stage import Flow, Stage
from shardpipes._errors import StateError
from shardpipes._services.exported import Exported
from shardpipes._services.interface import Hooks, WorkerInfo
from shardpipes._services.seeds import SeedGenerator

_NO_HOOKS = Hooks()


def copies(
    datapipe: IterDataPipe[Any],
    hooks: Hooks = _NO_HOOKS,
    workers: int = 0,
    method: str | None = None,
    timeout: float = math.inf,
) -> Pipe:
    points = _sharding_points(datapipe)
    if workers > 1 and not points:
        warnings.warn(
            "The datapipe has no sharding_filter, so every worker runs all of it to give its share.",
            stacklevel=2,
        )
    sources = [getattr(point, "source_datapipe", None) for point in points]
    split = any(not isinstance(one, Exported) or one.pipe._flow.differs_by_rank for one in sources)
    return Pipe(Copies(_Copy(datapipe, hooks), workers, method, timeout), (), Flow(split=split))


def shard_by_rank(datapipe: IterDataPipe[Any], rank: int, world_size: int) -> None:
    graph_settings.apply_sharding(datapipe, world_size, rank, SHARDING_PRIORITIES.DISTRIBUTED)


def identity(item: Any) -> Any:
    return item


class Copies(Stage):
    name = "datapipe"
    is_graph = True
    seeded = True
    iterates = True
    defers = False

    def __init__(self, copy: _Copy, workers: int, method: str | None, timeout: float) -> None:
        self._copy = copy
        self._workers = workers
        self._options: dict[str, Any] = {"multiprocessing_context": method, "timeout": min(timeout, 1e6)}
        self._loader: DataLoader[Any] | None = None
        self._names = [type(part).__name__ for part in _parts(copy.datapipe)]

    def run(self, node: Node, context: Context, state: State) -> Stream:
        given, workers = state or (0, self._workers)
        if context.eras or max(workers, 1) != max(self._workers, 1):
            raise StateError(
                "a torch datapipe's order depends on the numbers of ranks and workers, and these have "
                "changed. Resume on the same numbers, or load no state and call set_epoch.",
                stage=self.name,
            )
        for item, count in replay(lambda: self._start(context), Turn(node, context), given):
            yield (*item[:2], None, item[3]), (count, workers)

    def length(self, node: Node, context: Context) -> int | None:
        """A datapipe's own is no more than a declaration."""
        if context.proven:
            return None
        if context.world_size > 1:
            shard_by_rank(self._copy.datapipe, context.rank, context.world_size)
        try:
            return len(self._copy.datapipe)
        except (TypeError, NotImplementedError):
            return None

    def signature(self) -> dict[str, Any]:
        return {"parts": self._names}

    def stop(self) -> None:
        self._loader = None

    def _start(self, context: Context) -> Iterator[Any]:
        if not self._workers:
            return self._copy.items(context, WorkerInfo(1, 0))
        self._copy.announce(context)
        if self._loader is None:
            self._loader = DataLoader(
                self._copy,
                batch_size=None,
                collate_fn=identity,
                num_workers=self._workers,
                persistent_workers=True,
                generator=torch.Generator(),  # or it draws from the trainer's
                **self._options,
            )
        return iter(self._loader)


class _Copy(IterableDataset[Any]):
    def __init__(self, datapipe: IterDataPipe[Any], hooks: Hooks) -> None:
        self.datapipe = datapipe
        self._hooks = hooks
        self._started = self._sharded = False
        self._notice = torch.zeros(5, dtype=torch.uint64)

    def announce(self, context: Context) -> None:
        """Tell the workers which pass comes next."""
        numbers = [context.seed % 2**64, context.epoch, context.rank, context.world_size, context.counted]
        self._notice.share_memory_().copy_(torch.tensor(numbers, dtype=torch.uint64))

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker is not None
        context = Context(*self._notice.tolist())
        seed_globals(digest(context.order_key(0), worker.id))
        return self.items(context, WorkerInfo(worker.num_workers, worker.id))

    def items(self, context: Context, worker: WorkerInfo) -> Iterator[Any]:
        self._sharded |= context.world_size > 1
        if self._sharded:  # else a third party's service stays free to use torch's default group
            shard_by_rank(self.datapipe, context.rank, context.world_size)
        if not self._started:
            if worker.num_workers > 1:
                group = SHARDING_PRIORITIES.MULTIPROCESSING
                graph_settings.apply_sharding(self.datapipe, worker.num_workers, worker.worker_id, group)
            self.datapipe, self._started = self._hooks.start(self.datapipe, worker), True
        seeds = SeedGenerator(digest(context.seed, context.epoch)).spawn(context.rank).spawn(worker.worker_id)
        points = _sharding_points(self.datapipe)
        shared = {id(part) for point in points or [self.datapipe] for part in _parts(point)}
        for part in _parts(self.datapipe):
            if isinstance(part, Exported):
                part.context = replace(context, run=Run())
            elif hasattr(part, "set_seed"):
                part.set_seed(seeds.generate_shared_seed() if id(part) in shared else seeds.generate_seed())
        datapipe = self._hooks.restart(self.datapipe, worker, seeds)
        yield from datapipe if points else islice(datapipe, worker.worker_id, None, worker.num_workers)


def _parts(datapipe: Any) -> list[Any]:
    return graph_settings.get_all_graph_pipes(traverse_dps(datapipe))


def _sharding_points(datapipe: Any) -> list[Any]:
    return [part for part in _parts(datapipe) if hasattr(part, "apply_sharding")]
