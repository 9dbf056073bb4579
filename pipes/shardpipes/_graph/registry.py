"""The registry of stages, which makes each one a method of every pipe."""

from __future__ import annotations

import abc
import functools
import keyword
from collections.abc import Callable
from typing import Any, TypeVar, cast

from shardpipes._errors import GraphError
from shardpipes._graph.pipe import Pipe, Recipe

F = TypeVar("F", bound=Callable[..., Any])

_owners: dict[str, str] = {}


def definition(target: Any) -> str:
    """The qualified name of a function or class, which stays the same if a notebook defines it again."""
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__qualname__', type(target).__name__)}"


def register(name: str, method: Callable[..., Any], owner: str) -> None:
    """Add a method to `Pipe`, unless another `owner` has taken its name."""
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name[0] == "_":
        raise GraphError(f"{name!r} cannot name a stage: it must be able to name a public method.")
    if hasattr(Pipe, name) and _owners.get(name) != owner:
        raise GraphError(f"The name {name!r} is taken by {_owners.get(name, 'Pipe')}. Choose another.")
    _owners[name] = owner
    setattr(Pipe, name, method)


def builtin(stage: F) -> F:
    """Register a function of a pipe as a built-in method, which remembers how it was called."""

    @functools.wraps(stage)
    def method(pipe: Pipe, /, *args: Any, **kwargs: Any) -> Any:
        made = stage(pipe, *args, **kwargs)
        if isinstance(made, Pipe) and made._recipe is None:
            made._recipe = Recipe(stage.__name__, pipe, args, kwargs)
        return made

    register(stage.__name__, method, definition(stage))
    return cast(F, method)


def attach(name: str) -> Callable[[F], F]:
    """Make a function of a higher layer the method of `Pipe` that has this name, such as `__iter__`."""

    def decorate(method: F) -> F:
        setattr(Pipe, name, method)
        abc.update_abstractmethods(Pipe)
        return method

    return decorate
