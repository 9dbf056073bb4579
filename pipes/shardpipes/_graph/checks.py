"""Checks of a stage's arguments and input, which are made when the stage is added."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from shardpipes._errors import GraphError, plural
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._model.stream_info import Kind

_MISSING_STEPS = {
    Kind.SHARDS: "Put .load_tar().group_by_key() before it, or a reader such as .load_jsonl().",
    Kind.MEMBERS: "Put .group_by_key() before it.",
    Kind.BATCHES: "Move it before .batch().",
}


def whole_number(stage: str, name: str, value: Any, *, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise GraphError(f"{name} must be a whole number of at least {least}, not {value!r}.", stage=stage)
    return int(value)


def seconds(stage: str, name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not value > 0:
        raise GraphError(f"{name} must be a number of seconds above 0, not {value!r}.", stage=stage)
    return float(value)


def time_limit(stage: str, name: str, value: Any) -> float:
    return math.inf if value is None else seconds(stage, name, value)


def flag(stage: str, name: str, value: Any) -> bool:
    if value not in (True, False):  # "false" would count as true
        raise GraphError(f"{name} must be True or False, not {value!r}.", stage=stage)
    return bool(value)


def device(stage: str, value: Any) -> torch.device:
    """Return the device that `value` names. A GPU must exist, which is checked without starting CUDA."""
    try:
        named = torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise GraphError(f"{value!r} is not a device: {error}", stage=stage) from None
    if named.type == "cuda" and (named.index or 0) >= (count := torch.cuda.device_count()):
        found = f"sees {plural(count, 'CUDA GPU')}" if torch.version.cuda else "was built without CUDA"
        raise GraphError(
            f"the device {str(named)!r} was asked for, but this torch {found}. Check `nvidia-smi` and "
            'CUDA_VISIBLE_DEVICES, or use "cpu".',
            stage=stage,
        )
    return named


def function(stage: str, fn: Any) -> Callable[..., Any]:
    if not callable(fn):
        raise GraphError(f"expected a function, not {fn!r}.", stage=stage)
    return fn  # type: ignore[no-any-return]


def needs_samples(stage: str, pipe: Pipe) -> None:
    if (kind := info_of(pipe).kind) in _MISSING_STEPS:
        raise GraphError(f"it works on samples, but gets {kind.value}. {_MISSING_STEPS[kind]}", stage=stage)


def needs_an_end(stage: str, pipe: Pipe, advice: str) -> None:
    if info_of(pipe).endless:
        raise GraphError(f"it waits for the end of its input, which is endless. {advice}", stage=stage)
