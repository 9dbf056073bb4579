"""Checks for your own stages and graphs."""

from __future__ import annotations

import dataclasses
import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any

import cloudpickle
import numpy as np
import torch
from PIL import Image

from shardpipes._errors import GraphError
from shardpipes._exec.services.interface import ReadingServiceInterface
from shardpipes._graph.pipe import Pipe, info_of, objects_of
from shardpipes._loader.dataloader import DataLoader2
from shardpipes._loader.state import restore
from shardpipes._loader.users_objects import has_own_states
from shardpipes._model.state_notes import without_notes
from shardpipes._runtime.noted_objects import PLACES
from shardpipes._streams.user_iterator import OWN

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
    If the graph has objects of yours with a `state_dict`, each run gets new copies of them, made by pickle.
    The work grows with the square of the length, so use a small pipe.

    >>> sp.testing.assert_resumable(sp.from_iterable(range(9)).detshuffle(4).batch(2))
    """
    if isinstance(pipe, Pipe) and info_of(pipe).endless:
        raise GraphError("An endless pipe has no rest to compare. Add .header(n).")
    new_pipe = _maker_of_copies(pipe)
    with DataLoader2(new_pipe(), reading_service=reading_service, seed=seed) as loader:
        runs = [list(_steps(loader)) for _ in range(epochs + 1)]
    with ExitStack() as stack:
        latest = None
        for epoch in range(epochs):
            for start, (_, state) in enumerate(runs[epoch]):
                if (restored := new_pipe()) is not latest:
                    stack.close()
                    latest, service = restored, resume_service or reading_service
                    loader = stack.enter_context(
                        DataLoader2(restored, reading_service=service, seed=seed + 1)
                    )
                loader.load_state_dict(json.loads(json.dumps(state)))
                # After an epoch's end, the next pass is the next epoch.
                passes = [runs[epoch][start + 1 :]] if start < len(runs[epoch]) - 1 else []
                for number, expected in enumerate([*passes, runs[epoch + 1][1:]]):
                    where = f"Restored in epoch {epoch} at step {state['step']}, pass {number}"
                    _assert_same_pass(loader, expected, where)


def _maker_of_copies(pipe: Pipe) -> Callable[[], Pipe]:
    """A restarted program has new objects, which know only what their states tell them."""
    if isinstance(pipe, Pipe) and objects_of(pipe):
        with suppress(TypeError, pickle.PicklingError):
            return partial(pickle.loads, cloudpickle.dumps(pipe))
    return lambda: pipe


def _assert_same_pass(loader: DataLoader2, expected: list[tuple[Any, dict[str, Any]]], where: str) -> None:
    found_items, found_states = zip(*islice(_steps(loader), 1, len(expected) + 2), strict=True)
    expected_items, expected_states = zip(*expected, strict=True)
    assert_same(found_items[:-1], expected_items[:-1], f"{where}: items")
    assert_same(
        list(map(_exact_part, found_states)), list(map(_exact_part, expected_states)), f"{where}: states"
    )


def _exact_part(state: dict[str, Any]) -> Any:
    """Leave out the states of the user's objects, which may hold leftovers of their earlier passes."""
    position, graph, _, tables, _ = restore(state)
    if not has_own_states(position.rank_positions):
        return state
    at = {rank: without_notes(own, (PLACES, OWN)) for rank, own in position.rank_positions.items()}
    return position._replace(rank_positions=at), graph, tables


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
