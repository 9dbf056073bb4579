"""The generators that users' functions draw from."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

may_seed: ContextVar[bool] = ContextVar("may_seed", default=True)
"""It is false in a background thread, where seeding would disturb the trainer's own draws."""


def seed_globals(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators from 64 bits."""
    if not may_seed.get():
        return
    random.seed(seed)
    # NumPy and torch run the same algorithm: one seed for both would correlate their draws.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


@contextmanager
def globals_kept() -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    saved = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])


def takes_rng(fn: Callable[..., Any]) -> bool:
    """Whether `fn` has an `rng` parameter that its author has left for us to fill."""
    if isinstance(fn, functools.partial) and "rng" in fn.keywords:
        return False
    try:
        return "rng" in inspect.signature(fn).parameters
    except (TypeError, ValueError):  # some built-ins have no signature
        return False
