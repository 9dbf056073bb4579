"""What each worker is doing, in memory that outlives it."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import NamedTuple

from shardpipes._core.item import Composite, Item, Origin
from shardpipes._core.keys import MASK
from shardpipes._core.program import Current, Program, Step
from shardpipes._services.tasks import Task

_WORDS = 8  # a cache line each


class Call(NamedTuple):
    key: int
    salt: int
    position: int
    """Of the item in its task."""
    begun: int
    """How many items the worker has begun."""

    def place(self, task: Task) -> tuple[int, str, Origin]:
        """The item of the task, the stage, and the sample, which may be one of a batch."""
        index = min(self.position, len(task.items) - 1)
        label = next((step.label for step in _steps(task.program) if step.salt == self.salt), "load_tar")
        parts = (part for part in _parts(task.items[index]) if task.key + part[0] & MASK == self.key)
        return index, label, next(parts, task.items[index])[1]


class Watch:
    """Made before the processes are forked."""

    def __init__(self, workers: int) -> None:
        self._words = memoryview(mmap.mmap(-1, workers * _WORDS * 8)).cast("Q")

    def begin(self, worker: int, index: int) -> None:
        Current.call = own = self._words[worker * _WORDS : (worker + 1) * _WORDS]
        own[0], own[1], own[2], own[3] = 0, 0, index, own[3] + 1

    def call(self, worker: int) -> Call:
        return Call(*self._words[worker * _WORDS : worker * _WORDS + 4])


def _steps(program: Program) -> list[Step]:
    return [*program.steps, *(_steps(program.each) if program.each else ())]


def _parts(item: Item) -> Iterator[Item]:
    yield item
    if item[2] is not None and issubclass(item[2], Composite):
        for member in item[3]:
            yield from _parts(member)
