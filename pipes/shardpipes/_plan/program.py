"""Item stages, and programs: runs of them fused into one pure function of an item."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardpipes._errors import PipeError, SampleError, ShardError, Unfetched, summary
from shardpipes._graph.skip_policy import Skip
from shardpipes._graph.stage import Stage
from shardpipes._model.global_generators import seed_globals
from shardpipes._model.item import Item, Origin, State, Stream, load, load_all, locate, view
from shardpipes._model.keyed_random import MASK, mix
from shardpipes._stages.runtime.meter import Clock

_GROUP_SECONDS = 0.01
_LARGEST_GROUP = 256


class CurrentCall:
    """A worker points this at shared memory, so that if it dies or stalls, its planner knows in what."""

    call = memoryview(bytearray(16)).cast("Q")
    """The item's key, and the salt of its step, which is 0 while it is being loaded."""


class Returns(enum.Enum):
    ITEM = enum.auto()
    VERDICT = enum.auto()
    ITEMS = enum.auto()


@dataclass(frozen=True)
class ItemStage(Stage):
    """A function from one item to none, one or several. It has no `run`: the plan fuses it."""

    name: str
    fn: Callable[..., Any]
    returns: Returns = Returns.ITEM
    skip: Skip | None = None
    seeded: bool = False
    takes_rng: bool = False
    takes_seed: bool = False
    """Is called with the item's key as well, to `mix` draws from: far cheaper than making a generator."""
    on_all: Callable[[list[Any]], list[Any] | None] | None = None
    """A quicker way to call `fn` on each of many values. It gives `None` for values that it cannot handle.

    It may raise only where `fn` would raise too.
    """
    named_fields: tuple[tuple[str, ...], ...] = ()
    """Fields that the user has named and that a sample may lack, each as a tuple of alternatives."""
    only_reads: bool = False
    """It neither changes its input nor keeps it."""

    @property
    def one_to_one(self) -> bool:
        return self.returns is Returns.ITEM and self.skip is None

    def signature(self) -> dict[str, Any] | None:
        # `skip` is left out so that a run which bad data stopped can resume with on_error="skip".
        return None if self.returns is Returns.ITEM else {}


class BatchItemError(SampleError):
    """Raised by a stage that works on a batch, to put the blame on one item of it."""

    def __init__(self, problem: str, index: int = 0) -> None:
        super().__init__(problem)
        self.index = index


class FastPathError(PipeError):
    """A stage's `on_all` has raised where its `fn` does not."""


class Step(NamedTuple):
    stage: ItemStage
    salt: int
    label: str

    def call(self, key: int, origin: Origin, value: Any) -> Any:
        stage = self.stage
        CurrentCall.call[0], CurrentCall.call[1] = key & MASK, self.salt
        try:
            if stage.seeded:
                seed_globals(mix(key + self.salt))
            if stage.takes_rng:
                result = stage.fn(value, rng=np.random.default_rng(mix(key + self.salt)))
            elif stage.takes_seed:
                result = stage.fn(value, mix(key + self.salt))
            else:
                result = stage.fn(value)
            if stage.returns is Returns.ITEM:
                return result
            return bool(result) if stage.returns is Returns.VERDICT else list(result)
        except BatchItemError as error:
            known = isinstance(origin, list) and len(origin) == len(value)
            blamed = origin[error.index] if known else origin
            raise locate(SampleError(error.args[0], field=error.field), self.label, blamed) from None
        except (SampleError, ShardError) as error:
            locate(error, self.label, origin, value)
            raise
        except Exception as error:
            raise locate(SampleError(summary(error)), self.label, origin, value) from error

    def call_on_all(self, key: int, items: list[Item], values: list[Any]) -> list[Any]:
        fast_path_error = None
        if self.stage.on_all is not None and len(values) > 1:
            try:
                if (results := self.stage.on_all(values)) is not None:
                    return results
            except (MemoryError, RecursionError):
                pass  # one value at a time may fit
            except Exception as error:
                fast_path_error = error
        # If a value is bad, this raises the error that names it.
        results = [
            self.call(key + item[0], item[1], value) for item, value in zip(items, values, strict=True)
        ]
        if fast_path_error is not None:
            raise FastPathError(
                f"its fast path failed on items that are in order ({summary(fast_path_error)}). That is a "
                'bug in shardpipes: please report it. With on_error="skip" the stage takes its plain path.',
                stage=self.label,
            ) from fast_path_error
        return results


Attempts: TypeAlias = "list[tuple[int, PipeError | None]]"
"""Each call of a step that may skip: its index, and its error if it failed."""

Result: TypeAlias = "tuple[list[Item], Attempts, BaseException | None]"
Results: TypeAlias = "Iterator[tuple[list[Item], Attempts, BaseException | None, State]]"
"""For each input: its outputs, its trials, the error that follows the outputs, and the state after it."""


@dataclass(eq=False)
class Program:
    steps: tuple[Step, ...] = ()
    each: Program | None = None
    """If set, the input is a batch, and this one-to-one program first runs on each of its items."""
    gathered: bool = False
    """Its results wait for a batch, so a function cannot expect one to be used before its next call."""

    def __post_init__(self) -> None:
        self._group = 1
        returns = {step.stage.returns for step in self.steps}
        self.one_to_one: bool = all(step.stage.one_to_one for step in self.steps)
        self.only_reads: bool = self.each is None and all(step.stage.only_reads for step in self.steps)
        self.fans_out: bool = Returns.ITEMS in returns
        # Filters alone need no more than a view, and hand on the item itself, still deferred.
        self.selects: bool = self.each is None and returns == {Returns.VERDICT}

    @property
    def label(self) -> str:
        labels = [step.label for step in self.steps]
        return " > ".join(labels if self.each is None else [self.each.label, "batch", *labels]) or "load_tar"

    def results(self, key: int, source: Stream, clock: Clock) -> Results:
        for item, state in source:
            yield *self.run(key, item, clock), state

    def run(self, key: int, item: Item, clock: Clock) -> Result:
        outputs: list[Item] = []
        attempts: Attempts = []
        try:
            started = perf_counter()
            value = self._input(key, item, clock)
            loaded = perf_counter()
            clock.calls[0] += 1
            clock.seconds[0] += loaded - started
            self._push(0, key, item[0], item[1], value, outputs, attempts, clock, loaded)
        except (PipeError, Unfetched) as error:
            return outputs, attempts, error
        return [item] if outputs and self.selects else outputs, attempts, None

    def _input(self, key: int, item: Item, clock: Clock) -> Any:
        if self.each is not None and clock.each is not None:
            return self.each._values(key, item[3], clock.each)
        return view(item) if self.selects else load(item)

    def _values(self, key: int, items: list[Item], clock: Clock) -> list[Any]:
        """Quick items go through each step in groups, to save calls. Slow ones stay in the CPU's cache."""
        values: list[Any] = []
        while group := items[len(values) : len(values) + self._group]:
            started = perf_counter()
            try:
                values += self._columns(key, group, clock)
            except PipeError:
                # Again one by one, so that which error comes does not depend on timing.
                for item in group if len(group) > 1 else ():
                    self._columns(key, [item], clock)
                raise
            room = int(len(group) * _GROUP_SECONDS / max(perf_counter() - started, 1e-9))
            self._group = max(1, min(room, 2 * self._group, _LARGEST_GROUP))
        return values

    def _columns(self, key: int, items: list[Item], clock: Clock) -> list[Any]:
        started = perf_counter()
        CurrentCall.call[0], CurrentCall.call[1] = key + items[0][0] & MASK, 0
        values = load_all(items) if self.each is None else [self._input(key, item, clock) for item in items]
        for index, step in enumerate((None, *self.steps)):
            if step is not None:
                if clock.unseen_fields:
                    clock.look_for_fields(index - 1, values)
                values = step.call_on_all(key, items, values)
            now = perf_counter()
            clock.calls[index] += len(items)
            clock.seconds[index] += now - started
            started = now
        return values

    def _push(
        self,
        start: int,
        key: int,
        uid: int,
        origin: Origin,
        value: Any,
        outputs: list[Item],
        attempts: Attempts,
        clock: Clock,
        since: float,
    ) -> None:
        for index in range(start, len(self.steps)):
            step = self.steps[index]
            if clock.unseen_fields:
                clock.look_for_fields(index, [value])
            try:
                result = step.call(key + uid, origin, value)
            except SampleError as error:
                if step.stage.skip is None or isinstance(error.__cause__, MemoryError | ImportError):
                    raise  # the machine's faults are no reason to drop a sample
                attempts.append((index, error))
                return
            finally:
                now = perf_counter()
                clock.calls[index + 1] += 1
                clock.seconds[index + 1] += now - since
                since = now
            if step.stage.skip is not None:
                attempts.append((index, None))
            if step.stage.returns is Returns.ITEM:
                value = result
            elif step.stage.returns is Returns.ITEMS:
                for child_uid, child in enumerate(result, mix(uid)):
                    self._push(
                        index + 1, key, child_uid, origin, child, outputs, attempts, clock, perf_counter()
                    )
                return
            elif not result:
                return
        outputs.append((uid, origin, None, value))
