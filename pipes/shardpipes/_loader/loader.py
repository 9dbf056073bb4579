"""The loader."""

from __future__ import annotations

import copy
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from shardpipes._core.checks import whole_number
from shardpipes._core.context import Context, Run, process_group
from shardpipes._core.keys import digest
from shardpipes._core.pipe import Pipe
from shardpipes._core.reading import read
from shardpipes._errors import GraphError
from shardpipes._loader import state
from shardpipes._loader.placement import Placement
from shardpipes._loader.schedule import Schedule
from shardpipes._services.interface import InProcessReadingService, ReadingServiceInterface, SeedGenerator

Adapter = Callable[[Pipe], Pipe]


class DataLoader2(DataLoader[Any]):
    """Runs a pipe on a reading service, and owns its seed, its epoch and its position.

    Each pass is the next epoch, unless `set_epoch` names one. A look at the first item alone is no pass.

    Args:
        datapipe_adapter_fn: A function from a pipe to a pipe, or several, applied first.
        reading_service: Where the work runs; by default in the calling thread.
        device: Where to put the tensors of each batch.
        pin_memory: Pin them first, so that the copy to an accelerator does not block.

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
    ) -> None:
        datapipe = _as_pipe(datapipe, "DataLoader2 was given")
        adapters = datapipe_adapter_fn if isinstance(datapipe_adapter_fn, Iterable) else [datapipe_adapter_fn]
        for adapter in filter(None, adapters):
            if not callable(adapter):
                raise GraphError(f"{adapter!r} is no adapter. Pass a service as reading_service=...")
            datapipe = _as_pipe(adapter(datapipe), "An adapter returned")
        if reading_service is not None and (
            isinstance(reading_service, type) or not hasattr(reading_service, "initialize")
        ):
            raise GraphError(
                f"{reading_service!r} is no reading service, such as sp.MultiProcessingReadingService(4)."
            )
        super().__init__(datapipe, batch_size=None, pin_memory=pin_memory)
        self.datapipe = datapipe
        self.reading_service = copy.copy(reading_service) or InProcessReadingService()
        self._engine = _Engine(datapipe, self.reading_service, seed, Placement(device, pin_memory))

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
        """The position after the last item given: a small, flat dict that is safe for JSON."""
        return state.save(self._engine.schedule.current, self.datapipe, *process_group())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass continue from a state, with its seed and epoch, on any service."""
        position = state.restore(state_dict, self.datapipe, *process_group())
        self._engine.end_pass("a state has been loaded")
        self._engine.schedule.restore(position)

    def stats(self) -> dict[str, Any]:
        """For the latest pass: `items` given, `wait_seconds` spent in `next()`, and `skipped` by stage."""
        return {**self._engine.stats, "skipped": dict(self._engine.skipped)}

    def shutdown(self) -> None:
        """End the workers. Batches stay valid. It also happens when the loader is collected, and at exit."""
        self._engine.shutdown()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._engine.new_pass()

    def __len__(self) -> int:
        return len(self.datapipe)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _as_pipe(pipe: Any, source: str) -> Pipe:
    if not isinstance(pipe, Pipe):
        raise GraphError(f"{source} {type(pipe).__name__}, not a pipe. Wrap it in sp.from_iterable(...).")
    return pipe


class _Engine:
    """What a loader and its iterator share. Neither is referred to from here, so both go promptly."""

    def __init__(self, pipe: Pipe, service: ReadingServiceInterface, seed: int, place: Placement) -> None:
        self.schedule = Schedule(whole_number("DataLoader2", "seed", seed))
        self.stats: dict[str, float] = {"items": 0, "wait_seconds": 0.0}
        self.skipped: Counter[str] = Counter()
        self._pipe = pipe
        self._service = service
        self._place = place
        self._served: Pipe | None = None
        self._pass: weakref.ref[_Pass] | None = None
        self._finalize = weakref.finalize(self, service.finalize)

    def new_pass(self) -> _Pass:
        if not self._finalize.alive:
            raise RuntimeError("This loader has been shut down.")
        self.end_pass("the loader has made a newer one")
        iterator = _Pass(self._items())
        self._pass = weakref.ref(iterator)
        return iterator

    def end_pass(self, reason: str) -> None:
        if self._pass is not None and (iterator := self._pass()) is not None:
            iterator.end(reason)

    def shutdown(self) -> None:
        self.end_pass("the loader has been shut down")
        self._finalize()

    def _items(self) -> Generator[Any, None, None]:
        """The epoch is bound at the first `next()`: some trainers name it after `iter()`."""
        started = time.perf_counter()
        schedule, run = self.schedule, Run()
        position = start = schedule.begin()
        context = Context(
            start.seed, start.epoch, *process_group(), counted=self._pipe._flow.counted, run=run
        )
        stats = self.stats = {"items": 0, "wait_seconds": 0.0}
        self.skipped = run.skipped
        pipe = self._prepare(context)
        try:
            if not start.finished:
                with closing(read(pipe, context, start.stream)) as pairs:
                    for value, stream in pairs:
                        value = self._place(value)
                        if position is not start:
                            schedule.count_pass(start)
                        position = schedule.advance(position, stream)
                        stats["items"] += 1
                        stats["wait_seconds"] += time.perf_counter() - started
                        yield value
                        started = time.perf_counter()
            schedule.count_pass(start)
            schedule.finish(position)
        finally:
            self._service.finalize_iteration()

    def _prepare(self, context: Context) -> Pipe:
        if self._served is None:
            resampled = any(part._stage.name == "resample" for part in self._pipe._walk())
            if context.world_size > 1 and not self._pipe._flow.split and not resampled:
                warnings.warn("The graph has no sharding_filter, so every rank reads all data.", stacklevel=4)
            self._served = _as_pipe(self._service.initialize(self._pipe), "The reading service returned")
        adapt = self._service.initialize_iteration(SeedGenerator(digest(context.seed, context.epoch)))
        return (
            self._served if adapt is None else _as_pipe(adapt(self._served), "The reading service returned")
        )


class _Pass(Iterator[Any]):
    def __init__(self, items: Generator[Any, None, None]) -> None:
        self._items = items
        self._ended: str | None = None

    def __next__(self) -> Any:
        if self._ended is not None:
            raise RuntimeError(f"This iterator has ended: {self._ended}.")
        try:
            return next(self._items)
        except StopIteration:
            raise
        except BaseException as error:
            # A StopIteration from now on would pass for the end of the epoch.
            self._ended = f"it raised {type(error).__name__}. To go on from there, load loader.state_dict()"
            raise

    def end(self, reason: str) -> None:
        if self._items.gi_frame is not None:  # type: ignore[attr-defined]
            self._ended = reason
            self._items.close()
