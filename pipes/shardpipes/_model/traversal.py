"""Walking a graph without recursion, so that a long chain of stages cannot exhaust the stack."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def inputs_first(root: T, inputs_of: Callable[[T], Sequence[T]]) -> Iterator[T]:
    """Each part after all of its inputs, which come from left to right. A shared part comes for each use."""
    outputs_first, waiting = [], [root]
    while waiting:
        outputs_first.append(waiting.pop())
        waiting += inputs_of(outputs_first[-1])
    return reversed(outputs_first)
