"""Finds the sample that a worker was working on when it died or stalled, so that the error can name it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shardpipes._errors import WorkerError
from shardpipes._exec.failures import MAX_DEATHS
from shardpipes._model.item import Composite, Item, locate
from shardpipes._model.keyed_random import MASK
from shardpipes._plan.program import Program, Step
from shardpipes._tasks.tasks import Task

_ADVICE = "To go on without a sample, add .exclude([its key]) to the pipe, and resume from your last state."


class Call(NamedTuple):
    """The call of a stage's function that a worker began most recently."""

    seed: int
    """The item's seed, which is the task's seed plus the item's uid."""
    salt: int
    """The salt of the step, which is 0 while the item is being loaded."""
    position: int
    """The position in its task of the first item of its group."""
    groups_begun: int
    """How many groups the worker has begun. It tells a new call from an equal one that has stalled."""

    def blame(self, task: Task, problem: str) -> WorkerError:
        """Remove this call's item and all later ones from the task, and return the error to raise for it.

        The error names the stage and the sample, even if that sample is a member of a batch.
        """
        start = min(self.position, len(task.items) - 1)
        label = next((step.label for step in _all_steps(task.program) if step.salt == self.salt), "load_tar")
        matches = (
            (index, origin)
            for index, item in enumerate(task.items[start:], start)
            for uid, origin, _, _ in _item_and_members(item)
            if task.key.seed + uid & MASK == self.seed
        )
        index, origin = next(matches, (start, task.items[start][1]))
        task.items = task.items[:index]
        locate(error := WorkerError(problem), label, origin)
        return error


def stall_message(seconds: float) -> str:
    return f"it has stalled for more than stall_timeout={seconds:g} seconds."


def crash_message(last_death: str) -> str:
    return f"{MAX_DEATHS} workers have died on this item. The last time, {last_death}. {_ADVICE}"


def _all_steps(program: Program) -> list[Step]:
    return [*program.steps, *(_all_steps(program.each) if program.each else ())]


def _item_and_members(item: Item) -> Iterator[Item]:
    yield item
    if isinstance(item[2], type) and issubclass(item[2], Composite):
        for member in item[3]:
            yield from _item_and_members(member)
