"""The generators that users' functions draw from."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
import torch

GlobalStates: TypeAlias = tuple[Any, Any, torch.Tensor]

may_seed: ContextVar[bool] = ContextVar("may_seed", default=True)
"""It is false in a background thread, where seeding would disturb the trainer's own draws."""
_to_restore: ContextVar[list[GlobalStates] | None] = ContextVar("to_restore", default=None)
"""Within `globals_kept`, this list holds the caller's states as soon as they have been taken."""


def global_states() -> GlobalStates:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def seed_globals(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators from 64 bits."""
    if _take_over():
        random.seed(seed)
        # NumPy and torch run the same algorithm: one seed for both would correlate their draws.
        np.random.seed(seed >> 32)
        torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


def resume_globals(states: GlobalStates) -> None:
    """Let the generators go on from states that an earlier call of the user's code has left."""
    if _take_over():
        _set_states(states)


@contextmanager
def globals_kept(*, once_seeded: bool = False) -> Iterator[None]:
    """Leave the caller's global generators as they were.

    With `once_seeded`, they are left as they were when they were first seeded. That costs nothing if they
    never are, and code that is not seeded draws new numbers each time, as the caller's own code would.
    """
    token = _to_restore.set(saved := [] if once_seeded else [global_states()])
    try:
        yield
    finally:
        _to_restore.reset(token)
        if saved:
            _set_states(saved[0])


def _take_over() -> bool:
    """Return whether this thread may change the generators. If so, take the caller's states first."""
    if not may_seed.get():
        return False
    if (saved := _to_restore.get()) is not None and not saved:
        saved.append(global_states())
    return True


def _set_states(states: GlobalStates) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def takes_rng(fn: Callable[..., Any]) -> bool:
    """Whether `fn` has an `rng` parameter that its author has left for us to fill."""
    if isinstance(fn, functools.partial) and "rng" in fn.keywords:
        return False
    try:
        return "rng" in inspect.signature(fn).parameters
    except (TypeError, ValueError):  # some built-ins have no signature
        return False
