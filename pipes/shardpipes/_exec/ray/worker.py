"""The code that runs on the machines of a Ray cluster."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
import ray
from numpy.typing import NDArray

from shardpipes._exec import cores
from shardpipes._exec.serialisation import dump, rebuild
from shardpipes._exec.task_results import TaskResult, run_items
from shardpipes._plan.program import Program, ProgramKey
from shardpipes._tasks.step_calls import CurrentCall

SerialisedValue: TypeAlias = tuple[bytes, list[NDArray[np.uint8]]]
"""A pickle and its large buffers, which Ray moves as arrays without pickling them again."""


def pack(value: Any) -> SerialisedValue:
    data, buffers = dump(value)
    return data, [np.frombuffer(buffer, np.uint8) for buffer in buffers]


def unpack(serialised: SerialisedValue) -> Any:
    """Rebuild a value from copies of its buffers, since Ray's memory is read-only and scarce."""
    return rebuild(serialised[0], [buffer.copy() for buffer in serialised[1]])


def witness_class() -> Any:
    """Return the actor class that watches a task.

    The class is local so that it is pickled by value, and the actor's process need not import torch.
    """

    class Witness:
        """Remembers the last call of the task that it watches, even if that task's worker dies."""

        call: tuple[int, ...] | None = None

        def note(self, call: tuple[int, ...]) -> None:
            self.call = call

        def last(self) -> tuple[int, ...] | None:
            return self.call

    return ray.remote(Witness)


class _ReportedCall(list[int]):
    """A replacement for `CurrentCall.call` that tells the witness of each call before it begins.

    It holds the fields of a `Call`, and reports them whenever the salt, at index 1, is written.
    """

    def __init__(self, witness: Any) -> None:
        super().__init__([0, 0, 0, 0])
        self._witness = witness

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        if index == 1:
            with contextlib.suppress(ray.exceptions.RayError):  # the witness may have lost its node
                ray.get(self._witness.note.remote(tuple(self)))


def run_task(
    programs: list[Any], index: int, key: ProgramKey, items: SerialisedValue, witness: Any
) -> TaskResult:
    """Run one task as a Ray task.

    `programs` holds a single object reference. It is in a list so that Ray does not fetch it for every task.
    """
    usual = CurrentCall.call
    call: Any = usual if witness is None else _ReportedCall(witness)

    def begin(position: int) -> None:
        if witness is not None:
            call[0], call[2], call[1] = 0, position, 0  # the salt is written last

    CurrentCall.call = call
    try:
        program = _load_programs(programs[0])[index]
        return run_items("a Ray worker", program, key, functools.partial(unpack, items), pack, begin)
    finally:
        CurrentCall.call = usual


@functools.lru_cache(maxsize=8)
def _load_programs(programs: Any) -> list[Program]:
    """Fetch a graph's programs, which each worker process then keeps for later tasks."""
    loaded: list[Program] = cloudpickle.loads(ray.get(programs))
    cores.limit_library_threads()
    return loaded
