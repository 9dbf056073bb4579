"""Item stages, and programs: runs of them fused into one pure function of an item."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardpipes._core.item import Item, Origin, State, Stream, load, locate, view
from shardpipes._core.keys import MASK, mix
from shardpipes._core.seeding import seed_globals
from shardpipes._core.skipping import Skip
from shardpipes._core.stage import Stage
from shardpipes._errors import PipeError, SampleError, ShardError, Unfetched, summary


class Current:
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
    takes_key: bool = False
    """Is called with the item's key as well, to `mix` draws from: far cheaper than making a generator."""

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


class Step(NamedTuple):
    stage: ItemStage
    salt: int
    label: str

    def call(self, key: int, origin: Origin, value: Any) -> Any:
        stage = self.stage
        Current.call[0], Current.call[1] = key & MASK, self.salt
        try:
            if stage.seeded:
                seed_globals(mix(key + self.salt))
            if stage.takes_rng:
                result = stage.fn(value, rng=np.random.default_rng(mix(key + self.salt)))
            elif stage.takes_key:
                result = stage.fn(value, mix(key + self.salt))
            else:
                result = stage.fn(value)
            if stage.returns is Returns.ITEM:
                return result
            return bool(result) if stage.returns is Returns.VERDICT else list(result)
        except BatchItemError as error:
            known = isinstance(origin, list) and len(origin) == len(value)
            blamed = origin[error.index] if known else origin
            raise locate(SampleError(error.args[0]), self.label, blamed) from None
        except (SampleError, ShardError) as error:
            locate(error, self.label, origin, value)
            raise
        except Exception as error:
            raise locate(SampleError(summary(error)), self.label, origin, value) from error


Trials: TypeAlias = "list[tuple[int, PipeError | None]]"
"""Each call of a step that may skip: its index, and its error if it failed."""

Results: TypeAlias = "Iterator[tuple[list[Item], Trials, BaseException | None, State]]"
"""For each input: its outputs, its trials, the error that follows the outputs, and the state after it."""


@dataclass(eq=False)
class Program:
    steps: tuple[Step, ...] = ()
    each: Program | None = None
    """If set, the input is a batch, and this one-to-one program first runs on each of its items."""

    def __post_init__(self) -> None:
        returns = {step.stage.returns for step in self.steps}
        self.one_to_one: bool = all(step.stage.one_to_one for step in self.steps)
        self.fans_out: bool = Returns.ITEMS in returns
        # Filters alone need no more than a view, and hand on the item itself, still deferred.
        self.selects: bool = self.each is None and returns == {Returns.VERDICT}

    @property
    def label(self) -> str:
        labels = [step.label for step in self.steps]
        return " > ".join(labels if self.each is None else [self.each.label, "batch", *labels]) or "load_tar"

    def results(self, key: int, source: Stream) -> Results:
        for item, state in source:
            yield *self.run(key, item), state

    def run(self, key: int, item: Item) -> tuple[list[Item], Trials, BaseException | None]:
        outputs: list[Item] = []
        trials: Trials = []
        try:
            self._push(0, key, item[0], item[1], self._input(key, item), outputs, trials)
        except (PipeError, Unfetched) as error:
            return outputs, trials, error
        return [item] if outputs and self.selects else outputs, trials, None

    def _input(self, key: int, item: Item) -> Any:
        if self.each is not None:
            return [self.each._value(key, member) for member in item[3]]
        return view(item) if self.selects else load(item)

    def _value(self, key: int, item: Item) -> Any:
        Current.call[0], Current.call[1] = key + item[0] & MASK, 0
        value = self._input(key, item)
        key += item[0]
        for step in self.steps:
            value = step.call(key, item[1], value)
        return value

    def _push(
        self, start: int, key: int, uid: int, origin: Origin, value: Any, outputs: list[Item], trials: Trials
    ) -> None:
        for index in range(start, len(self.steps)):
            step = self.steps[index]
            try:
                result = step.call(key + uid, origin, value)
            except SampleError as error:
                if step.stage.skip is None or isinstance(error.__cause__, MemoryError | ImportError):
                    raise  # the machine's faults are no reason to drop a sample
                trials.append((index, error))
                return
            if step.stage.skip is not None:
                trials.append((index, None))
            if step.stage.returns is Returns.ITEM:
                value = result
            elif step.stage.returns is Returns.ITEMS:
                for child_uid, child in enumerate(result, mix(uid)):
                    self._push(index + 1, key, child_uid, origin, child, outputs, trials)
                return
            elif not result:
                return
        outputs.append((uid, origin, None, value))
