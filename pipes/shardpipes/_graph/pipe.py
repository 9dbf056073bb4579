"""The pipe: a stage and its inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes._compat.pipe_iterator import PipeIterator, refuse_second_split
from shardpipes._errors import suggestion
from shardpipes._graph import graph_pickle
from shardpipes._graph.checks import whole_number
from shardpipes._graph.methods import PipeMethods
from shardpipes._graph.shared_epoch import EpochCell
from shardpipes._graph.stage import Stage, StreamInfo
from shardpipes._model.garbage_collector import collector_paused
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.keyed_random import digest
from shardpipes._model.traversal import inputs_first
from shardpipes._plan.plan import plan
from shardpipes._stages.runtime.context import Context, Run
from shardpipes._stages.runtime.resize import resizable

_IN_PLACE_OF = {
    "batched": ".batch(n).collate()",
    "unbatched": ".unbatch()",
    "select": ".filter(fn)",
    "repeat": ".cycle(n)",
    "load_from_tar": ".load_tar()",
    "webdataset": ".group_by_key()",
}


class Recipe(NamedTuple):
    """The call of a built-in stage that made a pipe."""

    name: str
    source: Pipe
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Pipe(PipeMethods, IterableDataset[Any]):
    """A graph of stages. Get one from `list_shards`, `from_iterable` or `graph`; each stage gives a new one.

    Iterating a bare pipe runs it in the calling thread with seed 0, and stays on its epoch.

    >>> sp.from_iterable(range(5)).map(lambda x: x * x).batch(2).peek(2)
    [[0, 1], [4, 9]]
    """

    def __init__(
        self, stage: Stage, inputs: tuple[Pipe, ...], info: StreamInfo, label: str | None = None
    ) -> None:
        self._stage = stage
        self._inputs = inputs
        self._info = info
        self._label = label or stage.name
        self._cell: EpochCell = EpochCell(inputs[0]._cell.epoch if inputs else 0)
        self._recipe: Recipe | None = None
        self._stage_counts: Counter[str] = Counter()
        """How many stages of each name the graph has."""
        for source in inputs if stage.stands_for is None else [stage.stands_for]:
            self._stage_counts.update(source._stage_counts)
        self._stage_counts[stage.name] += len(stage.listed_after(len(inputs)))
        # Only namesakes upstream count: adding any other stage leaves this one's draws as they were.
        self._salt: int = digest(stage.name, self._stage_counts[stage.name])

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that iterating this bare pipe gives. A `DataLoader2` has an epoch of its own."""
        self._refuse_second_split()  # Accelerate calls this on every rank, and then iterates on one
        self._cell.epoch = whole_number("set_epoch", "epoch", epoch)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        return PipeIterator(self, self._context(), (worker.id, worker.num_workers) if worker else (0, 1))

    def __len__(self) -> int:
        return self._known(self._length(self._context()))

    def _known(self, length: int | None) -> int:
        if length is not None:
            return length
        if self._info.endless:
            raise TypeError("This pipe is endless. Give it a length with .with_epoch(n).")
        raise TypeError(
            f"The length of this pipe is not known. {self._why_no_length()} You can declare it with "
            ".with_length(n), or fix it with .with_epoch(n). After .batch(), n counts batches."
        )

    def _why_no_length(self) -> str:
        if self._info.counted:
            return 'It depends on the data, as it does after filter, flatmap, pack or on_error="skip".'
        return "Index the shards, with `shardpipes index` or list_shards(index=True)."

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse_second_split()  # a spawned worker could not tell
        return graph_pickle.loads, (graph_pickle.dumps(self), self._cell)

    def __copy__(self) -> Pipe:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cell=self._cell.detached())
        return twin

    def __deepcopy__(self, memo: object) -> Pipe:
        return self.__copy__()  # all else is immutable

    def _then(self, stage: Stage, label: str | None = None, **changes: Any) -> Pipe:
        return Pipe(stage, (self,), replace(self._info, **changes), label)

    def _walk(self) -> Iterator[Pipe]:
        return inputs_first(self, lambda pipe: pipe._inputs)

    def _context(self) -> Context:
        return Context(0, self._cell.epoch, *self._cell.place, counted=self._info.counted)

    def _refuse_second_split(self) -> None:
        refuse_second_split(ranks=self._info.split and self._cell.place[1] > 1)

    def _length(self, context: Context) -> int | None:
        lengths = self._lengths(context, [context.rank])
        return None if lengths is None else lengths[0]

    @collector_paused()
    def _lengths(self, context: Context, ranks: Iterable[int]) -> list[int] | None:
        root, run, lengths = resizable(plan(self)), Run(memo={}), []
        with globals_kept():  # counting samples runs any functions of shard names
            for rank in ranks:
                if (length := root.length(replace(context, rank=rank, run=run))) is None:
                    return None
                lengths.append(length)
        return lengths

    if not TYPE_CHECKING:  # a type checker would take this to mean that every name exists

        def __getattr__(self, name):
            hint = suggestion(name, [known for known in vars(Pipe) if known[0] != "_"])
            hint = f" In its place use {_IN_PLACE_OF[name]}." if name in _IN_PLACE_OF else hint
            raise AttributeError(f"A pipe has no stage or attribute {name!r}.{hint}")
