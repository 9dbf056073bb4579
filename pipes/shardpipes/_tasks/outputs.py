"""Going through a finished task in the order of its input, with each skip, report and error in its place."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from shardpipes._model.blocks import Block, StateAfter, alone, one_by_one, with_states
from shardpipes._model.item import State
from shardpipes._model.state_notes import with_notes
from shardpipes._runtime.context import Run
from shardpipes._runtime.error_budget import ErrorBudget
from shardpipes._tasks.program_calls import Skipped
from shardpipes._tasks.tasks import Task

Budgets: TypeAlias = dict[int, ErrorBudget]
"""The error budget of each step that may skip, by the step's index."""
Notes: TypeAlias = dict[str, Any]


class Boundary(NamedTuple):
    """The place between two inputs of a program, as the input's state and the budgets' notes."""

    state: State
    notes: Notes


Stretch: TypeAlias = tuple[Iterable[Block], int, Callable[[], Boundary], bool]
"""The outputs of some neighbouring inputs, and how many of the last of those inputs have given none.

A function gives the place after the stretch. The last part is false if an error has cut the stretch short.
"""


def stretches(task: Task, budgets: Budgets, run: Run, *, singly: bool = False) -> Iterator[Stretch]:
    """Give the stretches within which nothing is reported, or with `singly` a stretch for each input."""
    outcome = task.outcome
    assert outcome is not None
    parents, tries, state_after = outcome.parents, outcome.tries, task.state_after
    outputs, earlier = task.output_cursor(), {index: budget.note[0] for index, budget in budgets.items()}
    # An input that has failed may have given some outputs first.
    end = max(outcome.finished, parents[-1] + 1 if parents else 0)
    events: list[tuple[int, Any]] = [*task.ahead, *((one.parent, one) for one in sorted(outcome.skips))]
    if outcome.error is not None:
        events = [*(event for event in events if event[0] <= outcome.finished), (end, outcome.error)]
    events = [*((position, None) for position in range(1, end) if singly), *events, (end, None)]
    start = given = 0
    for position, event in sorted(events, key=itemgetter(0)):
        if position > start:
            stop = bisect_left(parents, position)
            notes_after = partial(_notes, tries, earlier, [(*pair, pair[1].note) for pair in budgets.items()])
            states = partial(_noted_state, state_after, notes_after) if budgets else state_after
            blocks = with_states(outputs.first(stop - given), states)
            misses = position - (parents[stop - 1] + 1 if stop > given else start)
            ending = partial(_ending, state_after, notes_after, position - 1)
            yield blocks, misses, ending, position <= outcome.finished
            for index, budget in budgets.items():
                budget.pass_until(earlier[index] + bisect_left(tries.get(index, ()), position))
            start, given = position, stop
        if type(event) is Skipped:
            if budgets:
                budgets[event.step].pass_until(earlier[event.step] + event.earlier_tries)
                budgets[event.step].record(event.error)
        elif type(event) is tuple:
            yield from _placeholders(event, {budget.name: budget.note for budget in budgets.values()})
        elif isinstance(event, BaseException):
            raise event
        elif event is not None:
            run.report(event)


def _placeholders(block: Block, notes: Notes) -> Iterator[Stretch]:
    for item, state in one_by_one(iter([block])):
        yield [alone(item, with_notes(state, notes))], 0, partial(Boundary, state, notes), True


def _notes(tries: dict[int, list[int]], earlier: dict[int, int], budgets: list[Any], parent: int) -> Notes:
    """Return the budgets' notes after an input, from those at the start of its stretch."""
    return {
        budget.name: (earlier[index] + bisect_right(tries.get(index, ()), parent), *note[1:])
        for index, budget, note in budgets
    }


def _noted_state(state_after: StateAfter, notes_after: Callable[[int], Notes], parent: int) -> State:
    return with_notes(state_after(parent), notes_after(parent))


def _ending(state_after: StateAfter, notes_after: Callable[[int], Notes], parent: int) -> Boundary:
    return Boundary(state_after(parent), notes_after(parent))
