"""The loader."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch.utils.data import DataLoader

from shardpipes._core.checks import flag, whole_number
from shardpipes._core.pipe import Pipe
from shardpipes._errors import GraphError
from shardpipes._loader import state
from shardpipes._loader.engine import Engine, as_pipe
from shardpipes._loader.placement import Placement
from shardpipes._services.interface import InProcessReadingService, ReadingServiceInterface, check_service

Adapter = Callable[[Pipe], Pipe]


class DataLoader2(DataLoader[Any]):
    """Runs a pipe on a reading service, and owns its seed, its epoch and its position.

    Each pass is the next epoch, unless `set_epoch` names one. A look at the first item alone is no pass.

    Args:
        datapipe_adapter_fn: A function from a pipe to a pipe, or several, applied first.
        reading_service: Where the work runs; by default in the calling thread.
        device: Where to put the tensors of each batch.
        pin_memory: Pin them first, so that the copy to an accelerator does not block.
        mark_padding: Give `(item, is_padding)`. A rank pads with repeated items while others have more.

    >>> loader = sp.DataLoader2(sp.from_iterable(range(4)).detshuffle(), seed=1)
    >>> first = next(iter(loader))
    >>> resumed = sp.DataLoader2(sp.from_iterable(range(4)).detshuffle())
    >>> resumed.load_state_dict(loader.state_dict())
    >>> [first, *resumed] == list(loader)
    True
    """

    def __init__(
        self,
        datapipe: Pipe,
        datapipe_adapter_fn: Adapter | Iterable[Adapter] | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        seed: int = 0,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        mark_padding: bool = False,
    ) -> None:
        datapipe = as_pipe(datapipe, "DataLoader2 was given")
        adapters = datapipe_adapter_fn if isinstance(datapipe_adapter_fn, Iterable) else [datapipe_adapter_fn]
        for adapter in filter(None, adapters):
            if not callable(adapter):
                raise GraphError(f"{adapter!r} is no adapter. Pass a service as reading_service=...")
            datapipe = as_pipe(adapter(datapipe), "An adapter returned")
        service = InProcessReadingService() if reading_service is None else check_service(reading_service)
        super().__init__(datapipe, batch_size=None, pin_memory=pin_memory)
        self.datapipe = datapipe
        self.reading_service = copy.copy(service)
        self._engine = Engine(
            datapipe,
            self.reading_service,
            whole_number("DataLoader2", "seed", seed),
            Placement(device, pin_memory),
            flag("DataLoader2", "mark_padding", mark_padding),
        )

    @property
    def epoch(self) -> int:
        """The epoch that the next pass gives or continues."""
        return self._engine.schedule.upcoming.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Naming the epoch of a loaded state keeps its position."""
        self._engine.schedule.set_epoch(whole_number("set_epoch", "epoch", epoch))

    def seed(self, seed: int) -> None:
        """Start over at epoch 0 of this seed. Naming the seed of a loaded state keeps its position."""
        self._engine.schedule.set_seed(whole_number("seed", "seed", seed))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item given: a small, flat dict that is safe for JSON.

        Under a process group it resumes every rank, and waits for none.
        """
        return state.save(self._engine.position(), self.datapipe)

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
        position, ranks = state.restore(state_dict, self.datapipe), self._engine.ranks
        if on_resize == "restart_epoch" and position.under_way and position.world_size != ranks.world_size:
            position = state.Position(position.seed, position.epoch)
        position.on(ranks.rank, ranks.world_size)  # so that a state which lacks this rank is refused now
        self._engine.end_pass("a state has been loaded")
        self._engine.schedule.restore(position)

    def stats(self) -> dict[str, Any]:
        """For the latest pass: `items` given, their `padding`, `wait_seconds`, and `skipped` by stage."""
        return {**self._engine.stats, "skipped": dict(self._engine.skipped)}

    def shutdown(self) -> None:
        """End the workers. Batches stay valid. It also happens when the loader is collected, and at exit."""
        self._engine.shutdown()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._engine.new_pass()

    def __len__(self) -> int:
        return self.datapipe._known(self._engine.length())

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
