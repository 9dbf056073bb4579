"""Analysing a graph of torch datapipes: where it is sharded, and which part of it workers may copy."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.graph import DataPipeGraph, traverse_dps

from shardpipes._compat.torchdata.exported import ExportedPipe
from shardpipes._errors import GraphError
from shardpipes._exec.services.interface import Graph, WorkerInfo
from shardpipes._loader.trainers.callers import splits_itself_by_rank

_RANKS, _WORKERS = SHARDING_PRIORITIES.DISTRIBUTED, SHARDING_PRIORITIES.MULTIPROCESSING
_ONLY_WORKER = WorkerInfo(1, 0)
_DISPATCHER = "ShardingRoundRobinDispatcherIterDataPipe"  # torchdata 0.9's sharding_round_robin_dispatch


def checked_datapipe(graph: Any, source: str) -> Graph:
    """Return the graph as an iterable datapipe, or raise an error whose message starts with `source`."""
    if hasattr(type(graph), "_as_ported_pipe"):  # a subclass of shardpipes.datapipes.iter.IterDataPipe
        return graph._as_ported_pipe()
    if isinstance(graph, MapDataPipe):
        return IterableWrapper(range(len(graph))).map(graph.__getitem__)
    if not isinstance(graph, IterDataPipe):
        raise GraphError(f"{source} {type(graph).__name__}, not a pipe. Wrap it in sp.from_iterable(...).")
    return graph


def parts_of(datapipe: Any) -> list[Any]:
    """Return this datapipe and all the datapipes that feed it."""
    return graph_settings.get_all_graph_pipes(traverse_dps(datapipe))


def sharding_points(datapipe: Any) -> list[Any]:
    """Return the datapipes of the graph that can be told to take a share, as `sharding_filter` can."""
    return [part for part in parts_of(datapipe) if hasattr(part, "apply_sharding")]


def with_replacements(value: Any, replacements: Mapping[int, Any]) -> Any:
    """Return the value with objects in it replaced, where `replacements` is keyed by their `id`.

    A container that holds none of those objects is not copied.
    """
    if type(value) not in (dict, list, tuple, set):
        return replacements.get(id(value), value)
    before = list(value.values() if isinstance(value, dict) else value)
    after = [with_replacements(part, replacements) for part in before]
    if all(one is other for one, other in zip(before, after, strict=True)):
        return value
    return dict(zip(value, after, strict=True)) if isinstance(value, dict) else type(value)(after)


def apply_shares(datapipe: Any, rank: int, world_size: int, worker: WorkerInfo = _ONLY_WORKER) -> None:
    """Tell every sharding point which rank and worker it is in."""
    graph_settings.apply_sharding(datapipe, world_size, rank, _RANKS)
    for point in sharding_points(datapipe):
        point._shardpipes_rank = rank, world_size
        if len(inspect.signature(point.apply_sharding).parameters) < 3:
            # This point knows no sharding groups and keeps only its latest share, so it must be told of the
            # rank and the worker in one call.
            share = rank * worker.num_workers + worker.worker_id
            point.apply_sharding(world_size * worker.num_workers, share)


def length_on_rank(datapipe: Any, rank: int, world_size: int) -> int:
    """Return the length of the datapipe when it is sharded for this rank.

    The datapipe may be running on another rank's share at this moment, so that share is restored afterwards.
    """
    if world_size == 1:
        return len(datapipe)
    before = next((vars(point).get("_shardpipes_rank") for point in sharding_points(datapipe)), None)
    apply_shares(datapipe, rank, world_size)
    try:
        return len(datapipe)
    finally:
        if before is not None:
            apply_shares(datapipe, *before)


def shard_by_rank(datapipe: IterDataPipe[Any], rank: int, world_size: int) -> None:
    """Check how the graph splits among ranks, and give it this rank's share."""
    _check_split_among_ranks(datapipe)
    apply_shares(datapipe, rank, world_size)


def _check_split_among_ranks(datapipe: Any) -> None:
    """Raise if the graph would be split among ranks twice."""
    points = sharding_points(datapipe)
    for point in points:
        if _splits_among(point, _RANKS) and any(map(_wraps_split_by_node, parts_of(point))):
            raise GraphError(
                "the webdataset in this graph splits itself among ranks with split_by_node, and "
                "sharding_filter would split it again, which loses data. Pass nodesplitter=None to it, or "
                "split only among workers with sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING).",
                stage="datapipe",
            )


def refuse_unsplit(datapipe: Any) -> None:
    """Raise for a branch that every rank would read whole. A split among workers alone permits that."""
    refuse_sources(
        unsplit_sources(datapipe, lambda part: hasattr(part, "apply_sharding") or _wraps_split_by_node(part)),
        "rank",
    )


class Layout(NamedTuple):
    """Where the parts of a graph run."""

    head: Any
    """The part of which each worker has a copy. With no workers it is the whole graph."""
    workers: int
    tail: Any = None
    """The part that runs once, in the trainer's process, if there is one."""
    worker_output: WorkerOutput | None = None
    """What the tail reads in place of the head."""

    def unsplit_sources(self) -> list[str]:
        """Return the names of the sources that several workers would each read whole."""
        return (
            unsplit_sources(self.head, lambda part: _splits_among(part, _WORKERS)) if self.workers > 1 else []
        )


class WorkerOutput(IterDataPipe[Any]):
    """The items of all workers, as a datapipe."""

    def __init__(self, head: Any) -> None:
        self.items: Iterable[Any] = ()
        self._length: Callable[[], int] = lambda: len(head)  # a walk of the graph skips functions

    def __iter__(self) -> Iterator[Any]:
        yield from self.items

    def __len__(self) -> int:
        return self._length()


def lay_out(datapipe: Any, workers: int) -> Layout:
    """Decide which part of the graph runs in workers, and in how many.

    As in torchdata, a datapipe that is not replicable runs after the workers, and so does all that follows
    it.
    """
    if not workers:
        return Layout(datapipe, 0)
    [(_, inputs)] = traverse_dps(datapipe).values()
    heads: dict[int, Any] = {}
    tail_parts: dict[int, Any] = {}
    if _classify_parts(datapipe, inputs, heads, tail_parts):
        return Layout(datapipe, _usable_workers(datapipe, workers))
    if len(heads) == 1 and isinstance(head := next(iter(heads.values())), IterDataPipe):
        worker_output = WorkerOutput(head)
        tail = _rewired(tail_parts, {id(head): worker_output})[id(datapipe)]
        if all(part is not head for part in parts_of(tail)):  # else an unknown container holds the head
            return Layout(head, _usable_workers(head, workers), tail, worker_output)
    name = next(type(part).__name__ for part in tail_parts.values() if not _is_replicable(part))
    warnings.warn(
        f"The datapipe {name} is not replicable, and workers can only run a single branch that leads up to "
        "it. This graph has no such branch, so all of it runs in this process, without workers.",
        stacklevel=3,
    )
    return Layout(datapipe, 0)


def _is_replicable(part: Any) -> bool:
    return not hasattr(part, "is_replicable") or bool(part.is_replicable())


def _classify_parts(part: Any, inputs: DataPipeGraph, heads: dict[int, Any], tail: dict[int, Any]) -> bool:
    """Return whether workers may copy this part together with all that feeds it.

    If they may not, the part is added to `tail`, and those of its inputs that they may copy are added to
    `heads`.
    """
    replicable = {key: one for key, (one, more) in inputs.items() if _classify_parts(one, more, heads, tail)}
    if len(replicable) == len(inputs) and _is_replicable(part):
        return True
    heads.update(replicable)
    tail[id(part)] = part
    return False


def _rewired(parts: Mapping[int, Any], replacements: Mapping[int, Any]) -> dict[int, Any]:
    """Return shallow copies of these parts, which read from each other and from the replacements."""
    copies = {key: object.__new__(type(part)) for key, part in parts.items()}
    for key, duplicate in copies.items():
        vars(duplicate).update(with_replacements(vars(parts[key]), {**copies, **replacements}))
    return copies


def _usable_workers(head: Any, workers: int) -> int:
    """Return how many workers can share the head, which is one unless it is sharded among workers.

    Copies of a graph that is not sharded need not agree on its order, so they cannot share its items.
    """
    if workers == 1:
        return 1
    parts = parts_of(head)
    if any(kind.__name__ == _DISPATCHER for part in parts for kind in type(part).__mro__):
        problem = "What leads up to sharding_round_robin_dispatch must run only once"
    elif not any(_splits_among(part, _WORKERS) for part in parts):
        problem = "The datapipe has no sharding_filter that splits it among workers"
    else:
        return workers
    warnings.warn(
        f"{problem}, so one worker runs all of the graph. To use {workers} workers, split it with "
        "sharding_filter() alone, ahead of the costly datapipes.",
        stacklevel=4,
    )
    return 1


def _splits_among(part: Any, group: SHARDING_PRIORITIES) -> bool:
    """Return whether the part is a sharding point that splits among the ranks or workers of `group`."""
    if not hasattr(part, "apply_sharding"):
        return False
    is_exported = isinstance(getattr(part, "source_datapipe", None), ExportedPipe)
    return is_exported or getattr(part, "sharding_group_filter", None) in (None, group)


def _wraps_split_by_node(part: Any) -> bool:
    return any(map(splits_itself_by_rank, vars(part).values()))


def unsplit_sources(datapipe: Any, splits: Callable[[Any], bool]) -> list[str]:
    """Return the name of each source whose items reach the output without passing a part that `splits`."""

    def unsplit(graph: DataPipeGraph) -> Iterator[str]:
        for part, inputs in graph.values():
            if not splits(part):
                # A map-style input is a table to look things up in, which each reader needs whole.
                streams = {key: entry for key, entry in inputs.items() if isinstance(entry[0], IterDataPipe)}
                yield from unsplit(streams) if streams else [type(part).__name__]

    return sorted(set(unsplit(traverse_dps(datapipe))))


def refuse_sources(names: list[str], reader: str) -> None:
    if names:
        raise GraphError(
            f"the branch that starts at {' and '.join(names)} has no sharding_filter, so every {reader} "
            "would read all of it. Put one sharding_filter() after the branches have met, or one in each "
            "branch. If that is meant, build the graph from shardpipes.datapipes, and add .replicate() to "
            "the branch.",
            stage="datapipe",
        )
