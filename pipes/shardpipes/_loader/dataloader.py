"""`DataLoader2`, the public loader, which subclasses torch's `DataLoader` so that trainers accept it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch.utils.data import DataLoader, IterDataPipe

from shardpipes._errors import GraphError, StateError
from shardpipes._exec.services.in_process import InProcessReadingService
from shardpipes._exec.services.interface import Graph, GraphTransform, ReadingServiceInterface, check_service
from shardpipes._graph.checks import flag, whole_number
from shardpipes._graph.pipe import Pipe, carries, loader_options_of, objects_of
from shardpipes._loader.devices.placement import Placement
from shardpipes._loader.iterator import DataLoader2Iterator
from shardpipes._loader.loader import Loader
from shardpipes._loader.profile_view import Profile
from shardpipes._loader.resuming.continuation import OnChange, checked_on_change
from shardpipes._loader.schedule import PassSchedule
from shardpipes._loader.service_session import ServiceSession, checked_graph
from shardpipes._loader.trainers.accelerate import apply_accelerator
from shardpipes._loader.trainers.handle import LoaderHandle
from shardpipes._loader.trainers.lightning_resume import add_resume_hooks, state_that_lightning_drops
from shardpipes._loader.trainers.lightning_strategy import FabricHook, follow_lightning_strategy

_ALTERNATIVES = {
    "num_workers": "reading_service=sp.MultiProcessingReadingService(n)",
    "persistent_workers": "nothing: workers last as long as the loader",
    "batch_size": "the pipe's .batch(n).collate()",
    "drop_last": "the pipe's .batch(n, drop_last=True)",
    "collate_fn": "the pipe's .collate(fn)",
    "shuffle": "the pipe's .detshuffle(n)",
    "sampler": "the pipe's .sharding_filter()",
}
"""What to use in place of each argument of torch's `DataLoader`."""


def identity(item: Any) -> Any:
    """Return the item as it is, as a `collate_fn` that keeps torch's loader from converting it."""
    return item


class DataLoader2(DataLoader[Any]):
    """Runs a pipe on a reading service, and owns its seed, its epoch and its position.

    Each pass over the loader is the next epoch, unless `set_epoch` chooses another. Taking only the first
    item, as `next(iter(loader))` does, does not use up an epoch.

    Args:
        datapipe: A pipe, or a torch `IterDataPipe` or `MapDataPipe`.
        datapipe_adapter_fn: A function from a pipe to a pipe, or several of them, to apply to the graph.
        reading_service: Where the work runs. By default it runs in the calling thread.
        seed: It decides the order and the augmentations. It is 0 by default, but for datapipes it follows
            `torch.manual_seed`, as in torchdata.
        device: Where to put the tensors of each batch. A CUDA device gets them ahead of time.
        pin_memory: Pin the tensors that are still on the CPU, so that copying them does not block.
        mark_padding: Give `(item, is_padding)`. A rank pads with repeated items while others have more.
        on_change: The default for `load_state_dict`, which is what a trainer gets when it loads a checkpoint.
        rebuilt: Only for Lightning, which rebuilds a loader from the arguments of torch's `DataLoader`.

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
        datapipe_adapter_fn: GraphTransform | Iterable[GraphTransform] | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        mark_padding: bool = False,
        on_change: OnChange = "raise",
        **rebuilt: Any,
    ) -> None:
        given = datapipe_adapter_fn if isinstance(datapipe_adapter_fn, Iterable) else [datapipe_adapter_fn]
        self.datapipe_adapter_fns = None if datapipe_adapter_fn is None else list(given)
        if not isinstance(handle := rebuilt.get("dataset"), LoaderHandle):
            _refuse_torch_arguments(rebuilt)
            service = InProcessReadingService() if reading_service is None else check_service(reading_service)
            session = ServiceSession(_adapted(datapipe, self.datapipe_adapter_fns or ()), copy.copy(service))
            follows_torch = seed is None and isinstance(session.graph, IterDataPipe)
            seed = (
                torch.initial_seed()
                if follows_torch
                else whole_number("DataLoader2", "seed", 0 if seed is None else seed)
            )
            schedule = PassSchedule(seed, carries=carries(session.pipe), has_own_seed=follows_torch)
            placement = Placement(device, pin_memory or "pin_memory" in loader_options_of(session.pipe))
            mark_padding = flag("DataLoader2", "mark_padding", mark_padding)
            handle = LoaderHandle(
                Loader(session, schedule, placement, mark_padding, checked_on_change(on_change))
            )
        super().__init__(handle, batch_size=None, collate_fn=identity)
        vars(self)["sampler"] = handle  # Lightning calls set_epoch only on a sampler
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
        """Make a loader that continues from a state.

        Unlike torchdata's states, ours do not hold the graph, so pass it as `datapipe`.
        """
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
        """Choose the epoch of the next pass, keeping the position of a loaded state that is in that epoch."""
        self._loader.schedule.set_epoch(whole_number("set_epoch", "epoch", epoch))

    def seed(self, seed: int) -> None:
        """Start over at epoch 0 of this seed, unless it is that of a loaded state, whose position is kept."""
        self._loader.schedule.set_seed(whole_number("seed", "seed", seed))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last item given, as a flat dict that is safe for JSON.

        Under a process group, any one rank's state resumes all ranks, and this call waits for no other rank.
        """
        return self._loader.save()

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        on_resize: Literal["continue", "restart_epoch"] = "continue",
        on_change: OnChange | None = None,
    ) -> None:
        """Make the next pass continue from a state, with its seed and epoch, on any service and world size.

        Args:
            state_dict: Any rank's state, or a list of all ranks' states if they had no process group.
            on_resize: If the world size has changed, `"continue"` divides the rest of the epoch among the new
                ranks, and `"restart_epoch"` starts the epoch again.
            on_change: If the batch size, the shuffle, the shards or the mixture has changed, `"continue"`
                goes on with the samples that have not been given, and `"raise"` refuses the state. The
                default is the loader's own `on_change`.
        """
        if on_resize not in ("continue", "restart_epoch"):
            raise GraphError(f'on_resize must be "continue" or "restart_epoch", not {on_resize!r}.')
        follow_lightning_strategy(self._loader)
        on_change = None if on_change is None else checked_on_change(on_change)
        self._loader.load(state_dict, restart_on_resize=on_resize == "restart_epoch", on_change=on_change)
        self._handle.on_state_loaded()

    def skip(self, n: int) -> None:
        """Pass over the next `n` items of the epoch, without decoding them if the graph allows that.

        Call it on every rank: before a pass, between two of its items, or after an error, in which case the
        next pass goes on with that epoch. A state counts the items as given.
        """
        follow_lightning_strategy(self._loader)
        self._loader.skip(whole_number("skip", "n", n))

    def stats(self) -> Profile:
        """Return where the latest pass's time went and what limits it, in a dict that prints as a table."""
        return Profile(self._loader.statistics.summary())

    def shutdown(self) -> None:
        """End the workers, which also happens when the loader is collected and at exit.

        Batches that have been given stay valid.
        """
        self._loader.shutdown()

    def __iter__(self) -> DataLoader2Iterator:  # type: ignore[override]
        follow_lightning_strategy(self._loader)
        add_resume_hooks()
        pipe = self._loader.session.pipe
        outlasts_an_epoch = carries(pipe) or any(one.has_state for one in objects_of(pipe))
        if outlasts_an_epoch and (state := state_that_lightning_drops(self)):
            self.load_state_dict(state)
        return self._loader.new_pass()

    def __len__(self) -> int:
        return len(self._handle)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Claim to be prepared, so that `accelerator.prepare` does not wrap this loader and split it again.

        Reading this property is also the only sign that `prepare` has been called, so it applies the
        accelerator's settings.
        """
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


def _adapted(datapipe: Graph, adapters: Iterable[GraphTransform | None]) -> Graph:
    """Check the graph, and return it with the adapters applied in turn."""
    graph = _private_copy(checked_graph(datapipe, "DataLoader2 was given"))
    for adapter in filter(None, adapters):
        if not callable(adapter):
            raise GraphError(f"{adapter!r} is not an adapter. Pass a service as reading_service=...")
        graph = checked_graph(adapter(graph), "An adapter returned")
    return graph


def _refuse_torch_arguments(options: dict[str, Any]) -> None:
    """Raise for any unknown argument, except for those that Lightning passes as `None`."""
    for name, value in options.items():
        if value is not None or name not in ("sampler", "batch_sampler", "batch_size"):
            hint = f" In its place use {_ALTERNATIVES[name]}." if name in _ALTERNATIVES else ""
            raise TypeError(f"DataLoader2 has no argument {name!r}.{hint}")


def _private_copy(graph: Graph) -> Graph:
    """Copy a torch datapipe if possible, since a loader changes it in place and two may share one.

    Adapters, sharding and seeding all change a datapipe. A pipe is immutable, so it needs no copy.
    """
    try:
        return graph if isinstance(graph, Pipe) else copy.deepcopy(graph)
    except TypeError:  # the datapipe holds something that cannot be copied, such as a lock
        return graph
