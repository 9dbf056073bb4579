"""Running a graph of torch datapipes as torchdata did, with a sharded and seeded copy in each worker.

The planner cannot see into such a graph. So its order depends on the number of workers, and it resumes by
running again up to the saved position.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info, graph_settings
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from shardpipes._compat.torchdata.datapipe_graph import (
    apply_shares,
    lay_out,
    length_on_rank,
    parts_of,
    refuse_sources,
    sharding_points,
)
from shardpipes._compat.torchdata.exported import ExportedPipe
from shardpipes._errors import StateError
from shardpipes._exec.services.interface import Hooks, WorkerInfo
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._loader.dataloader import identity
from shardpipes._model.global_generators import global_states, resume_globals, seed_globals
from shardpipes._model.item import State, Stream
from shardpipes._model.keyed_random import digest, mix
from shardpipes._model.stream_info import StreamInfo
from shardpipes._runtime.context import Context, Run
from shardpipes._runtime.node import Node, Operator
from shardpipes._streams.user_iterator import UserCode, replay

_NO_HOOKS = Hooks()


def datapipe_as_pipe(
    datapipe: IterDataPipe[Any],
    hooks: Hooks = _NO_HOOKS,
    workers: int = 0,
    start_method: str | None = None,
    timeout: float = math.inf,
) -> Pipe:
    """Return a pipe that runs the datapipe, in the calling thread or as a copy in each worker."""
    sources = [getattr(point, "source_datapipe", None) for point in sharding_points(datapipe)]
    split = any(not isinstance(one, ExportedPipe) or info_of(one.pipe).differs_by_rank for one in sources)
    return Pipe(DatapipeGraph(datapipe, hooks, workers, start_method, timeout), (), StreamInfo(split=split))


class DatapipeState(NamedTuple):
    """The state of a graph of torch datapipes."""

    given: State
    """How many items have been given, with the notes of `replay`."""
    workers: int
    """How many workers made the items.

    The number is negated if a part of the graph ran after the workers, since that gives another order.
    """


class DatapipeGraph(Operator):
    """A whole graph of torch datapipes, as the single stage of a pipe."""

    name = "datapipe"
    behaviour = Behaviour(Effect.OPAQUE, seeds_globals=True, can_run_twice=False)

    def __init__(
        self,
        datapipe: IterDataPipe[Any],
        hooks: Hooks,
        workers: int,
        start_method: str | None,
        timeout: float,
    ) -> None:
        self._datapipe = datapipe
        self._layout = layout = lay_out(datapipe, workers)
        self._head = _Replica(layout.head, hooks)
        self._tail = None if layout.tail is None else _Replica(layout.tail, _NO_HOOKS)
        self._start_method = start_method
        self._timeout = min(timeout, 1e6)
        self._loader: DataLoader[Any] | None = None
        self._names = [type(part).__name__ for part in parts_of(datapipe)]

    def run(self, node: Node, context: Context, state: State) -> Stream:
        current_workers = self._layout.workers if self._tail is None else -self._layout.workers
        given, workers = node.load_state(state, DatapipeState(0, current_workers))
        if workers > 1 and not sharding_points(self._datapipe):
            workers = 1  # older states record all the workers, although the order was that of one
        if context.resizes or (workers or 1) != (current_workers or 1):
            raise StateError(
                "a torch datapipe's order depends on the numbers of ranks and workers, and on which of its "
                "parts run in workers. One of these has changed. Resume on the same numbers, or load no "
                "state and call set_epoch.",
                stage=self.name,
            )
        if not context.is_from_an_earlier_format:
            refuse_sources(self._layout.unsplit_sources(), "worker")
        user_code = UserCode(node, context)
        stream = replay(lambda _: self._start(context, user_code, workers), user_code, given)
        for (uid, origin, _, value), count in stream:
            yield (uid, origin, None, value), DatapipeState(count, workers)

    def length(self, node: Node, context: Context) -> int | None:
        try:
            return length_on_rank(self._datapipe, context.rank, context.world_size)
        except (TypeError, NotImplementedError):
            return None

    def without_guessed_length(self, node: Node) -> Node:
        """Withdraw the length, because a datapipe's own length is only a declaration."""
        return replace(node, has_length=False)

    def signature(self) -> dict[str, Any]:
        return {"parts": self._names}

    def stop(self) -> None:
        self._loader = None
        if self._layout.worker_output is not None:
            self._layout.worker_output.items = ()  # the workers end with the last reference to their loader

    def _start(self, context: Context, user_code: UserCode, initial_workers: int) -> Iterator[Any]:
        """Start a pass over the graph, in an epoch that began with `initial_workers` workers.

        The global generators are seeded for each item in this process, but once for each pass in a worker. An
        epoch may move between this process and a single worker, and then keeps the seeding that it began
        with.
        """
        layout = self._layout
        if not layout.workers:
            items = self._head.items(context, WorkerInfo(1, 0))
            return _seeded_once(items, _worker_seed(context, 0)) if initial_workers else items
        self._head.announce(context, None if initial_workers else user_code.seed)
        if self._loader is None:
            self._loader = DataLoader(
                self._head,
                batch_size=None,
                collate_fn=identity,
                num_workers=layout.workers,
                persistent_workers=True,
                generator=torch.Generator(),  # otherwise the loader draws from the global generator
                multiprocessing_context=self._start_method,
                timeout=self._timeout,
            )
        if self._tail is None or layout.worker_output is None:
            return iter(self._loader)
        layout.worker_output.items = self._loader
        # With the head's seed, a shuffle in the tail would repeat the draws of one in the head.
        return self._tail.items(replace(context, seed=digest("tail", context.seed)), WorkerInfo(1, 0))


class _Replica(IterableDataset[Any]):
    """A part of the graph, which shards and seeds itself for the process that it runs in.

    Each of torch's workers iterates a copy of this dataset. The trainer's process calls `items` directly.
    """

    def __init__(self, datapipe: IterDataPipe[Any], hooks: Hooks) -> None:
        self.datapipe = datapipe
        self._hooks = hooks
        self._started = self._sharded = False
        self._worker: WorkerInfo | None = None
        self._announcement = torch.zeros(7, dtype=torch.uint64)

    def announce(self, context: Context, item_seed: int | None) -> None:
        """Tell the workers, through shared memory, which pass comes next.

        If `item_seed` is given, they seed the global generators for each item from that key.
        """
        numbers = [context.seed % 2**64, context.epoch, context.rank, context.world_size, context.counted]
        numbers += [item_seed is not None, item_seed or 0]
        self._announcement.share_memory_().copy_(torch.tensor(numbers, dtype=torch.uint64))

    def __iter__(self) -> Iterator[Any]:
        if self._worker is None:
            info = get_worker_info()
            assert info is not None
            self._worker = WorkerInfo(info.num_workers, info.id)
            # torchdata's workers have no worker info. A dataset that saw it would split itself, and the
            # graph's sharding_filter would then split it again. torch has no public way to hide the info.
            torch_worker._worker_info = None
        *numbers, seeds_each_item, item_seed = self._announcement.tolist()
        context = Context(*numbers)
        items = self.items(context, self._worker)
        if seeds_each_item:
            return _seeded_for_each_item(items, item_seed)
        seed_globals(_worker_seed(context, self._worker.worker_id))
        return items

    def items(self, context: Context, worker: WorkerInfo) -> Iterator[Any]:
        """Shard and seed the datapipe for this pass, run the user's hooks, and give the datapipe's items."""
        if not self._started and worker.num_workers > 1:
            group = SHARDING_PRIORITIES.MULTIPROCESSING
            graph_settings.apply_sharding(self.datapipe, worker.num_workers, worker.worker_id, group)
        self._sharded |= context.world_size > 1
        # On a single rank nothing is applied, so that a third party's service can use torch's default group.
        if self._sharded:
            apply_shares(self.datapipe, context.rank, context.world_size, worker)
        if not self._started:
            self.datapipe, self._started = self._hooks.start(self.datapipe, worker), True
        seeds = SeedGenerator(digest(context.seed, context.epoch)).spawn(context.rank).spawn(worker.worker_id)
        points = sharding_points(self.datapipe)
        # Up to a sharding point, all copies must give the same order, so those parts get the same seeds.
        shared = {id(part) for point in points or [self.datapipe] for part in parts_of(point)}
        for part in parts_of(self.datapipe):
            if isinstance(part, ExportedPipe):
                part.context = replace(context, run=Run())
            elif hasattr(part, "set_seed"):
                part.set_seed(seeds.generate_shared_seed() if id(part) in shared else seeds.generate_seed())
        yield from self._hooks.restart(self.datapipe, worker, seeds)


def _worker_seed(context: Context, worker_id: int) -> int:
    return digest(context.order_seed(0), worker_id)


def _seeded_for_each_item(items: Iterator[Any], key: int) -> Iterator[Any]:
    """Seed the global generators before each item, so that a worker draws what `replay` would draw."""
    seed_globals(mix(key + 1))
    for step, item in enumerate(items, 2):
        yield item
        seed_globals(mix(key + step))


def _seeded_once(items: Iterator[Any], seed: int) -> Iterator[Any]:
    """Keep the global generators from one item to the next, so that this process draws as a worker would.

    In a worker nothing else touches those generators, but here they may be used between two items.
    """
    seed_globals(seed)
    for item in items:
        states = global_states()
        yield item
        resume_globals(states)
