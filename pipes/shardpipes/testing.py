"""Checks for your own stages and graphs."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image

from shardpipes._compat.dataloader import DataLoader2
from shardpipes._errors import GraphError
from shardpipes._exec.services.interface import ReadingServiceInterface
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._loader.state import restore
from shardpipes._loader.users_objects import has_own_states
from shardpipes._model.state_notes import comparable

__all__ = ["assert_resumable", "assert_same"]


def assert_resumable(
    pipe: Pipe,
    *,
    reading_service: ReadingServiceInterface | None = None,
    resume_service: ReadingServiceInterface | None = None,
    seed: int = 0,
    epochs: int = 2,
) -> None:
    """Run `epochs` epochs, then restore the state of every step and compare the rest with that run.

    The rest is what remains of the step's epoch, and the epoch after it. The first run is on
    `reading_service`, and the restored runs are on `resume_service`, which by default is the same service.
    The work grows with the square of the length, so use a small pipe.

    >>> sp.testing.assert_resumable(sp.from_iterable(range(9)).detshuffle(4).batch(2))
    """
    if isinstance(pipe, Pipe) and info_of(pipe).endless:
        raise GraphError("An endless pipe has no rest to compare. Add .header(n).")
    with DataLoader2(pipe, reading_service=reading_service, seed=seed) as loader:
        runs = [list(_steps(loader)) for _ in range(epochs + 1)]
    with DataLoader2(pipe, reading_service=resume_service or reading_service, seed=seed + 1) as loader:
        for epoch in range(epochs):
            for start, (_, state) in enumerate(runs[epoch]):
                loader.load_state_dict(json.loads(json.dumps(state)))
                # After an epoch's end, the next pass is the next epoch.
                passes = [runs[epoch][start + 1 :]] if start < len(runs[epoch]) - 1 else []
                for number, expected in enumerate([*passes, runs[epoch + 1][1:]]):
                    where = f"Restored in epoch {epoch} at step {state['step']}, pass {number}"
                    found = islice(_steps(loader), 1, len(expected) + 2)
                    found_items, found_states = zip(*found, strict=True)
                    expected_items, expected_states = zip(*expected, strict=True)
                    assert_same(found_items[:-1], expected_items[:-1], f"{where}: items")
                    assert_same(_positions(found_states), _positions(expected_states), f"{where}: states")


def _positions(states: Iterable[dict[str, Any]]) -> list[Any]:
    """The states of the user's own objects are left out, since they may hold leftovers of earlier passes."""
    positions = [(state, restore(state).position.rank_positions) for state in states]
    return [comparable(list(at.values())) if has_own_states(at) else state for state, at in positions]


def _steps(loader: DataLoader2) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Give each item of a pass with the state after it, between the states at its start and at its end.

    Those two states come with `None` in place of an item.
    """
    loader.set_epoch(loader.epoch)
    yield None, loader.state_dict()
    for item in loader:
        yield item, loader.state_dict()
    yield None, loader.state_dict()


def assert_same(actual: Any, expected: Any, path: str = "value") -> None:
    """Compare nested dicts, lists, tuples, tensors, arrays and images exactly, and name the first difference.

    >>> sp.testing.assert_same([{"a": 1}], [{"a": 2}])
    Traceback (most recent call last):
    AssertionError: value[0]['a']: 1 is not 2
    """
    if isinstance(actual, Image.Image) and isinstance(expected, Image.Image):
        actual, expected = ((image.mode, np.asarray(image)) for image in (actual, expected))
    if type(actual).__qualname__ != type(expected).__qualname__:
        raise AssertionError(f"{path}: a {type(actual).__name__} is not a {type(expected).__name__}")
    if dataclasses.is_dataclass(actual):
        for field in dataclasses.fields(actual):
            assert_same(getattr(actual, field.name), getattr(expected, field.name), f"{path}.{field.name}")
    elif isinstance(actual, Mapping):
        if actual.keys() != expected.keys():
            raise AssertionError(f"{path}: the keys {list(actual)} are not {list(expected)}")
        for key in actual:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(actual, list | tuple):
        for index, (one, other) in enumerate(zip(actual, expected, strict=False)):
            assert_same(one, other, f"{path}[{index}]")
        if len(actual) != len(expected):
            raise AssertionError(f"{path}: {len(actual)} elements are not {len(expected)}")
    elif isinstance(actual, torch.Tensor | np.ndarray):
        layout, expected_layout = ((str(array.dtype), tuple(array.shape)) for array in (actual, expected))
        if layout != expected_layout:
            raise AssertionError(f"{path}: {layout} is not {expected_layout}")
        if count := int((~_equal(actual, expected)).sum()):
            raise AssertionError(f"{path}: {count} of the values differ")
    elif not _equal(actual, expected):
        raise AssertionError(f"{path}: {actual!r:.200} is not {expected!r:.200}")


def _equal(one: Any, other: Any) -> Any:
    return (one == other) | ((one != one) & (other != other))  # NaN equals NaN here
