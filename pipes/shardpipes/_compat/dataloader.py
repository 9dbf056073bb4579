"""The loader."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch.utils.data import DataLoader

from shardpipes._compat.callers import find_caller
from shardpipes._compat.torchdata.datapipes import identity
from shardpipes._compat.trainers.accelerate import apply_accelerator
from shardpipes._compat.trainers.handle import LoaderHandle
from shardpipes._compat.trainers.lightning_strategy import FabricHook, follow_lightning_strategy
from shardpipes._errors import GraphError, StateError
from shardpipes._exec.services.in_process import InProcessReadingService
from shardpipes._exec.services.interface import Change, Graph, ReadingServiceInterface, check_service
from shardpipes._graph.checks import flag, whole_number
from shardpipes._graph.pipe import Pipe
from shardpipes._inspect.profile_view import Profile
from shardpipes._loader.iterator import DataLoader2Iterator
from shardpipes._loader.loader import Loader
from shardpipes._loader.placement import Placement
from shardpipes._loader.schedule import Schedule
from shardpipes._loader.service_session import ServiceSession, checked_graph

LIGHTNING_SAVER = "lightning.pytorch.loops.fit_loop:_FitLoop.on_save_checkpoint"

_ALTERNATIVES = {
    "num_workers": "reading_service=sp.MultiProcessingReadingService(n)",
    "persistent_workers": "nothing: workers last as long as the loader",
    "batch_size": "the pipe's .batch(n).collate()",
    "drop_last": "the pipe's .batch(n, drop_last=True)",
    "collate_fn": "the pipe's .collate(fn)",
    "shuffle": "the pipe's .detshuffle(n)",
    "sampler": "the pipe's .sharding_filter()",
}


class DataLoader2(DataLoader[Any]):
    """Runs a pipe on a reading service, and owns its seed, its epoch and its position.

    Each pass is the next epoch, unless `set_epoch` names one. A look at the first item alone is no pass.

    Args:
        datapipe: A pipe, or a torch `IterDataPipe` or `MapDataPipe`.
        datapipe_adapter_fn: A function from a pipe to a pipe, or several, applied first.
        reading_service: Where the work runs; by default in the calling thread.
        device: Where to put the tensors of each batch.
        pin_memory: Pin them first, so that the copy to an accelerator does not block.
        mark_padding: Give `(item, is_padding)`. A rank pads with repeated items while others have more.
        rebuilt: For Lightning, which makes a loader anew with the arguments of torch's.

    >>> loader = sp.DataLoader2(sp.from_iterable(range(4)).detshuffle(), seed=1)
    >>> first = next(iter(loader))
    >>> resumed = sp.DataLoader2(sp.from_iterable(range(4)).detshuffle())
    >>> resumed.load_state_dict(loader.state_dict())
    >>> [first, *resumed] == list(loader)
    True
    """

    worker_init_fn = FabricHook()

    def __init__(
        self,
        datapipe: Graph,
        datapipe_adapter_fn: Change | Iterable[Change] | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        seed: int = 0,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        mark_padding: bool = False,
        **rebuilt: Any,
    ) -> None:
        if not isinstance(handle := rebuilt.get("dataset"), LoaderHandle):
            _refuse_torch_arguments(rebuilt)
            service = InProcessReadingService() if reading_service is None else check_service(reading_service)
            session = ServiceSession(_adapted(datapipe, datapipe_adapter_fn), copy.copy(service))
            schedule = Schedule(whole_number("DataLoader2", "seed", seed))
            placement = Placement(device, pin_memory)
            mark_padding = flag("DataLoader2", "mark_padding", mark_padding)
            handle = LoaderHandle(Loader(session, schedule, placement, mark_padding))
        super().__init__(handle, batch_size=None, collate_fn=identity)
        vars(self)["sampler"] = handle  # Lightning names the epoch to nothing else
        self._handle, self._loader = handle, handle.loader
        self.datapipe = self._loader.session.graph
        self.reading_service = self._loader.session.service

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        reading_service: ReadingServiceInterface | None = None,
        datapipe: Graph = None,
    ) -> Self:
        """A loader that continues from a state. Unlike torchdata's, the state does not hold the graph."""
        if datapipe is None:
            raise StateError("A state holds no graph. Pass it: from_state(state, reading_service, datapipe).")
        loader = cls(datapipe, reading_service=reading_service)
        loader.load_state_dict(state)
        return loader

    @property
    def epoch(self) -> int:
        """The epoch that the next pass gives or continues."""
        return self._loader.schedule.upcoming.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Naming the epoch of a loaded state keeps its position."""
        self._loader.schedule.set_epoch(whole_number("set_epoch", "epoch", epoch))

    def seed(self, seed: int) -> None:
        """Start over at epoch 0 of this seed. Naming the seed of a loaded state keeps its position."""
        self._loader.schedule.set_seed(whole_number("seed", "seed", seed))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item given: a small, flat dict that is safe for JSON.

        Under a process group it resumes every rank, and waits for none.
        """
        loader = self._loader
        frame = None if loader.trainer_reads_ahead else find_caller(LIGHTNING_SAVER)
        if frame is not None and frame.f_locals["self"].max_batches == math.inf:
            warnings.warn(
                "Without a length Lightning reads ahead, so this checkpoint would not resume exactly. "
                "Give the Trainer callbacks=[shardpipes.lightning.ExactResume()], or index the shards.",
                stacklevel=2,
            )
        return loader.save()

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        on_resize: Literal["continue", "restart_epoch"] = "continue",
    ) -> None:
        """Make the next pass continue from a state, with its seed and epoch, on any service and world size.

        Args:
            state_dict: Any rank's, or a list of all of them if they were saved with no process group.
            on_resize: On another world size, deal the rest of the epoch anew, or start the epoch again.
        """
        if on_resize not in ("continue", "restart_epoch"):
            raise GraphError(f'on_resize must be "continue" or "restart_epoch", not {on_resize!r}.')
        follow_lightning_strategy(self.reading_service)
        self._loader.load(state_dict, restart_on_resize=on_resize == "restart_epoch")
        self._handle.on_state_loaded()

    def stats(self) -> Profile:
        """Where the time of the latest pass has gone, and what limits it: a dict that prints as a table."""
        return Profile(self._loader.statistics.summary())

    def shutdown(self) -> None:
        """End the workers. Batches stay valid. It also happens when the loader is collected, and at exit."""
        self._loader.shutdown()

    def __iter__(self) -> DataLoader2Iterator:  # type: ignore[override]
        follow_lightning_strategy(self.reading_service)
        return self._loader.new_pass()

    def __len__(self) -> int:
        return len(self._handle)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """So that `accelerator.prepare` gives this loader back, instead of one that splits it again."""
        apply_accelerator(self._loader)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        pass

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _adapted(datapipe: Graph, adapters: Change | Iterable[Change] | None) -> Graph:
    graph = _private_copy(checked_graph(datapipe, "DataLoader2 was given"))
    for adapter in filter(None, adapters if isinstance(adapters, Iterable) else [adapters]):
        if not callable(adapter):
            raise GraphError(f"{adapter!r} is no adapter. Pass a service as reading_service=...")
        graph = checked_graph(adapter(graph), "An adapter returned")
    return graph


def _refuse_torch_arguments(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None or name not in ("sampler", "batch_sampler", "batch_size"):
            hint = f" In its place use {_ALTERNATIVES[name]}." if name in _ALTERNATIVES else ""
            raise TypeError(f"DataLoader2 has no argument {name!r}.{hint}")


def _private_copy(graph: Graph) -> Graph:
    """Adapters, sharding and seeding change a torch datapipe in place, and two loaders may share one."""
    try:
        return graph if isinstance(graph, Pipe) else copy.deepcopy(graph)
    except TypeError:  # it holds a lock or the like
        return graph
