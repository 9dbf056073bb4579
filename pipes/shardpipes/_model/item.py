"""What travels between stages.

An item is a plain tuple, because the planner makes and pickles one for every sample:

- `uid`: its identity in this epoch, from which its seeds derive.
- `origin`: where it came from, for error messages. `(url, key)`; `(None, position)` for an item of no
  shard; a list of origins for a batch. A shard's has a third element, the piece of it to read, and so has
  a sample's that comes from a mixture: the name of its source.
- `form`: `None` if `data` is the value itself, else the `Form` that turns `data` into the value.
- `data`.
"""

from __future__ import annotations

from collections import UserList
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from PIL import Image

from shardpipes._errors import PipeError

Origin: TypeAlias = Any
Item: TypeAlias = "tuple[int, Origin, Form | None, Any]"

State: TypeAlias = Any
"""Where a stream stands: nested tuples of numbers (lists, after JSON). `None` is the start."""

Stream: TypeAlias = "Iterator[tuple[Item, State]]"
"""Items, each with the state that continues after it."""


Move: TypeAlias = Callable[[Any, Iterable[Any]], Any]
"""From a store and the places wanted in it, to a store that another machine can read."""


class Download(Protocol):
    """Bytes of an item that must arrive before it can be loaded."""

    size: int

    def request(self, needed: bool) -> bool:
        """Start it, if there is room or it is `needed` now."""

    def wait(self) -> None: ...


class Form(Protocol):
    """A way to get a value from a cheap stand-in."""

    def load(self, origin: Origin, data: Any) -> Any: ...

    def load_all(self, items: list[Item]) -> list[Any]:
        """The values of items, of which the first has this form."""

    def view(self, origin: Origin, data: Any) -> Any:
        """The value for a predicate, which may need only a part of it."""

    def downloads(self, origin: Origin, data: Any) -> list[tuple[Download, Origin]]: ...

    def detached(self, data: Any, move: Move) -> tuple[Form, Any]:
        """The form and data for another machine, with `move` applied to whatever points at this one."""


class Deferred:
    """A subclass is a `Form` as it is, and is never instantiated."""

    may_be_spooled = False
    """Its data may point at segments of the spool."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def load_all(items: list[Item]) -> list[Any]:
        return list(map(load, items))

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Any:
        return cls.load(origin, data)

    @staticmethod
    def downloads(origin: Origin, data: Any) -> list[tuple[Download, Origin]]:
        return []

    @classmethod
    def detached(cls, data: Any, move: Move) -> tuple[Form, Any]:
        return cls, data


class Composite(Deferred):
    """Its data is a sequence of items."""

    @classmethod
    def detached(cls, data: Any, move: Move) -> tuple[Form, Any]:
        return cls, [detached(item, move) for item in data]

    @staticmethod
    def downloads(origin: Origin, data: Any) -> list[tuple[Download, Origin]]:
        return [download for item in data for download in downloads(item)]


class Copied(Deferred):
    """For a value that is given more than once. A worker's function edits a copy, so here it must too."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        return snapshot(data)


def copied(data: Any, other: Callable[[Any], Any]) -> Any:
    """`other` is for objects that are no plain container, array or tensor."""
    kind = type(data)
    if kind is dict:
        return {name: copied(part, other) for name, part in data.items()}
    if kind is list or kind is tuple or (isinstance(data, tuple) and hasattr(kind, "_make")):
        return getattr(kind, "_make", kind)([p if type(p) is int else copied(p, other) for p in data])
    if kind is torch.Tensor:
        return data.clone()
    if kind is np.ndarray:
        return data.copy("K")
    return other(data)


def snapshot(value: Any) -> Any:
    """A copy of a value that a user's code has produced, and may go on to change or to give again."""
    return copied(value, lambda other: other.copy() if isinstance(other, Image.Image) else other)


def reusable(item: Item) -> Item:
    """The item in a form that can be loaded several times, even if a function edits the value."""
    uid, origin, form, data = item
    if form is None:
        return uid, origin, Copied, data
    if isinstance(form, type) and issubclass(form, Composite):
        return uid, origin, form, [reusable(part) for part in data]
    return item


def load(item: Item) -> Any:
    _, origin, form, data = item
    return data if form is None else form.load(origin, data)


def load_all(items: list[Item]) -> list[Any]:
    return (items[0][2] or Deferred).load_all(items)


def downloads(item: Item) -> list[tuple[Download, Origin]]:
    return [] if item[2] is None else item[2].downloads(item[1], item[3])


def detached(item: Item, move: Move) -> Item:
    uid, origin, form, data = item
    return item if form is None else (uid, origin, *form.detached(data, move))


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
    if isinstance(origin, list | UserList):
        error.args = (f"{error.args[0]} (in a batch of {len(origin)} that starts with this item)",)
    while isinstance(origin, list | UserList):
        origin = origin[0]
    error.url = origin[0]
    error.key = None if origin[1] is None else str(origin[1])
    return error
