"""Giving the epoch to a user's function that asks for it, with a required parameter named `epoch`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

current_epoch: ContextVar[int] = ContextVar("current_epoch")
"""The epoch of the item that a program is running on, in whichever process that is."""


def takes_epoch(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Whether a call of `fn` with these arguments would leave a required parameter `epoch` unfilled."""
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        filled = signature.bind_partial(*args, **kwargs).arguments
    except (TypeError, ValueError):  # some built-ins have no signature
        return False
    parameter = signature.parameters.get("epoch")
    return (
        parameter is not None
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and parameter.default is parameter.empty
        and "epoch" not in filled
    )


def with_current_epoch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of one item that also passes the epoch to `fn`, if `fn` asks for it."""
    return partial(_call_with_epoch, fn) if takes_epoch(fn, "item") else fn


def _call_with_epoch(fn: Callable[..., Any], item: Any, **options: Any) -> Any:
    return fn(item, epoch=current_epoch.get(), **options)
