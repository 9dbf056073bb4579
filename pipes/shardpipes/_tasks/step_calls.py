"""Calling the function of one step, on one value or on many."""

from __future__ import annotations

from collections import UserList
from typing import Any

import numpy as np

from shardpipes._errors import GraphError, PipeError, SampleError, ShardError, summary
from shardpipes._graph.item_stage import BatchItemError
from shardpipes._model.columns import Values
from shardpipes._model.encoded_images import StillEncodedError
from shardpipes._model.global_generators import seed_globals
from shardpipes._model.item import Origin, locate
from shardpipes._model.keyed_random import MASK, mix
from shardpipes._plan.program import Step


class CurrentCall:
    """What this process is working on, so that a planner can name the sample if its worker dies."""

    call = memoryview(bytearray(16)).cast("Q")
    """The item's seed, and its step's salt or 0 while it loads. Workers keep it in shared memory."""


class FastPathError(PipeError):
    """A stage's `on_all` has raised where its `fn` does not."""


def call_step(step: Step, seed: int, value: Any, seeds_globals: bool) -> Any:
    """Call a step's function on one value, with the random numbers that follow from the item's seed."""
    stage, salt, _ = step
    CurrentCall.call[0], CurrentCall.call[1] = seed & MASK, salt
    if seeds_globals:
        seed_globals(mix(seed + salt))
    if stage.takes_rng:
        result = stage.fn(value, rng=np.random.default_rng(mix(seed + salt)))
    elif stage.takes_seed:
        result = stage.fn(value, mix(seed + salt))
    else:
        result = stage.fn(value)
    return bool(result) if stage.only_filters else list(result) if stage.fans_out else result


def failure_of(step: Step, error: Exception, origin: Origin, value: Any) -> PipeError:
    """Return the error to report for what a step has raised. It names the stage and the sample."""
    if isinstance(error, BatchItemError):
        is_known = isinstance(origin, list | UserList) and len(origin) == len(value)
        blamed = origin[error.index] if is_known else origin
        return locate(SampleError(error.args[0], field=error.field), step.label, blamed)
    if isinstance(error, SampleError | ShardError | StillEncodedError):
        return locate(error, step.label, origin, value)
    if step.stage.list_size and isinstance(error, GraphError):
        return error  # the function has broken its contract, which is no fault of this item
    failure = locate(SampleError(summary(error)), step.label, origin, value)
    failure.__cause__ = error
    return failure


def may_skip(step: Step, error: BaseException) -> bool:
    """Whether the step drops the item on which it has failed. The machine's faults are no reason to."""
    is_machines_fault = isinstance(error.__cause__, MemoryError | ImportError)
    return step.stage.skip is not None and isinstance(error, SampleError) and not is_machines_fault


def call_on_all(step: Step, values: Values) -> tuple[Values | None, PipeError | None]:
    """Call the step's `on_all`, and return its results, or `None` if the values must go one by one.

    If it has raised, the second result is the error to raise should none of the values turn out to be bad.
    """
    stage = step.stage
    assert stage.on_all is not None
    try:
        return stage.on_all(values), None
    except (MemoryError, RecursionError):
        return None, None  # one value at a time may fit
    except Exception as error:
        if stage.list_size:
            return None, error if isinstance(error, GraphError) else None
        bug = FastPathError(
            f"its fast path failed on items that are in order ({summary(error)}). That is a bug in "
            "shardpipes: please report it. With batch(1) the stage takes its plain path.",
            stage=step.label,
        )
        bug.__cause__ = error
        return None, bug
