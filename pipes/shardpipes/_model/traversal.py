"""Walking a graph without recursion, so that a long chain of stages cannot exhaust the stack."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def inputs_first(root: T, inputs_of: Callable[[T], Sequence[T]]) -> Iterator[T]:
    """Each part after all of its inputs, which come from left to right. A shared part comes for each use."""
    outputs_first, waiting = [], [root]
    while waiting:
        outputs_first.append(waiting.pop())
        waiting += inputs_of(outputs_first[-1])
    return reversed(outputs_first)


def fold(root: T, inputs_of: Callable[[T], Sequence[T]], make: Callable[[T, tuple[R, ...]], R]) -> R:
    """Call `make` on each part and on what it has made of that part's inputs. Return the last result."""
    made: list[R] = []
    for part in inputs_first(root, inputs_of):
        first_input = len(made) - len(inputs_of(part))
        made[first_input:] = [make(part, tuple(made[first_input:]))]
    return made[0]
