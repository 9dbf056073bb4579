"""Naming the sample that a worker was at when it died or stalled."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shardpipes._errors import WorkerError
from shardpipes._exec.failures import MOST_DEATHS
from shardpipes._exec.tasks import Task
from shardpipes._model.item import Composite, Item, locate
from shardpipes._model.keyed_random import MASK
from shardpipes._plan.program import Program, Step


class Call(NamedTuple):
    key: int
    salt: int
    position: int
    """Of the item in its task."""
    begun: int
    """How many items the worker has begun."""

    def blame(self, task: Task, problem: str) -> WorkerError:
        """Cut the task short ahead of this call's item. The error names the sample, even one of a batch."""
        index = min(self.position, len(task.items) - 1)
        label = next((step.label for step in _steps(task.program) if step.salt == self.salt), "load_tar")
        parts = (part for part in _parts(task.items[index]) if task.key + part[0] & MASK == self.key)
        error = WorkerError(problem)
        locate(error, label, next(parts, task.items[index])[1])
        del task.items[index:]
        return error


def stalled(seconds: float) -> str:
    return f"it has stalled for more than stall_timeout={seconds:g} seconds."


def deadly(ending: str) -> str:
    return f"it has ended {MOST_DEATHS} workers, and the last time {ending}."


def _steps(program: Program) -> list[Step]:
    return [*program.steps, *(_steps(program.each) if program.each else ())]


def _parts(item: Item) -> Iterator[Item]:
    yield item
    if isinstance(item[2], type) and issubclass(item[2], Composite):
        for member in item[3]:
            yield from _parts(member)
