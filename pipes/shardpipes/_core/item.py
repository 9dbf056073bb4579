"""What travels between stages.

An item is a plain tuple, because the planner makes and pickles one for every sample:

- `uid`: its identity in this epoch, from which its seeds derive.
- `origin`: where it came from, for error messages. `(url, key)`; `(None, position)` for an item of no
  shard; `(url, None, part)` for a shard that ranks share; a list of origins for a batch.
- `form`: `None` if `data` is the value itself, else the `Deferred` that turns `data` into the value.
- `data`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

from shardpipes._errors import PipeError

Origin: TypeAlias = Any
Item: TypeAlias = "tuple[int, Origin, type[Deferred] | None, Any]"

State: TypeAlias = Any
"""Where a stream stands: nested tuples of numbers (lists, after JSON). `None` is the start."""

Stream: TypeAlias = "Iterator[tuple[Item, State]]"
"""Items, each with the state that continues after it."""


class Deferred:
    """A way to get a value from a cheap stand-in. Subclasses are used as they are, never instantiated."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Any:
        """The value for a predicate, which may need only a part of it."""
        return cls.load(origin, data)


def load(item: Item) -> Any:
    _, origin, form, data = item
    if form is not None:
        return form.load(origin, data)
    # Functions often edit their sample. In a worker that touches a copy, so it must here too.
    return dict(data) if type(data) is dict else data


def view(item: Item) -> Any:
    _, origin, form, data = item
    return load(item) if form is None else form.view(origin, data)


def locate(error: PipeError, stage: str, origin: Origin, value: Any = None) -> PipeError:
    """Fill in what the error does not yet say about where it happened."""
    error.stage = error.stage or stage
    if error.url is not None or error.key is not None:
        return error
    if type(value) is dict and isinstance(value.get("__key__"), str):
        origin = value.get("__url__"), value["__key__"]
    if isinstance(origin, list):
        error.args = (f"{error.args[0]} (in a batch of {len(origin)} that starts with this item)",)
    while isinstance(origin, list):
        origin = origin[0]
    error.url = origin[0]
    error.key = None if origin[1] is None else str(origin[1])
    return error
