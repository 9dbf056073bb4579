"""What travels between stages.

An item is a plain tuple of four parts. Where it can, the planner keeps many as columns (see `blocks.py`).

- `uid` is its identity in this epoch, from which its seeds are derived.
- `origin` says where it came from, for error messages. It is `(url, key)` for a sample, `(None, position)`
  for an item of no shard, and a list of origins for a batch. A shard's origin has a third element, its
  `ShardSlice`. So has that of a sample from a mixture, namely the name of its source, and that of a
  packed row, which is described in `origins.py`.
- `form` is `None` if `data` is the value itself. Otherwise it is the `Form` that turns `data` into the value.
- `data` is the value, or a cheap reference to it.
"""

from __future__ import annotations

from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np
import torch
from PIL import Image

from shardpipes._errors import PipeError, SampleError, summary
from shardpipes._model.columns import Values

Origin: TypeAlias = Any
Item: TypeAlias = "tuple[int, Origin, Form | None, Any]"

State: TypeAlias = Any
"""Where a stream stands. `None` is the start, and anything else is described in `state.py`."""

Stream: TypeAlias = "Iterator[tuple[Item, State]]"
"""Items, each paired with the state from which the stream continues after it."""

NO_VALUE: Item = 0, (None, None), None, None
"""It takes the place of an item that the reader is going to drop, and that has therefore not been made."""


Move: TypeAlias = Callable[[Any, Iterable[Any]], Any]
"""It is given a store and the byte ranges that are wanted of it, and returns a store to use instead."""


class Download(Protocol):
    """Bytes of an item that must arrive before it can be loaded."""

    @property
    def size(self) -> int: ...

    def request(self, needed: bool) -> bool:
        """Start the download if the spool has room or it is `needed` now. Return whether it has started."""

    def wait(self) -> None: ...


class Form(Protocol):
    """A way to get an item's value from a cheap reference."""

    def load(self, origin: Origin, data: Any) -> Any: ...

    def load_all(self, items: Sequence[Item]) -> Values:
        """The values of several items, of which at least the first has this form."""

    def view(self, origin: Origin, data: Any) -> Any:
        """The value for a filter, which may read only the parts that the filter looks at."""

    def downloads(self, origin: Origin, data: Any) -> list[tuple[Download, Origin]]:
        """The downloads that must finish before the item can be loaded."""

    def detached(self, data: Any, move: Move) -> tuple[Form, Any]:
        """The form and the data after `move` has been applied to each store that the data points at."""


class Deferred:
    """The base of the forms that need no instance: a subclass is itself a `Form`."""

    may_be_spooled = False
    """Whether its data may point at segments of the spool."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def load_all(items: Sequence[Item]) -> Values:
        return list(map(load, items))

    @classmethod
    def borrow(cls, origin: Origin, data: Any) -> Any:
        """The value, for a caller that only copies out of it, and is done before it lets go of the item."""
        return cls.load(origin, data)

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
    """The base of the forms whose data is a sequence of other items."""

    @classmethod
    def detached(cls, data: Any, move: Move) -> tuple[Form, Any]:
        return cls, [detached(item, move) for item in data]

    @staticmethod
    def downloads(origin: Origin, data: Any) -> list[tuple[Download, Origin]]:
        return [download for item in data for download in downloads(item)]


class Excluded(Deferred):
    """The form of the placeholder for a sample that `exclude` drops. It has no value."""


class Copied(Deferred):
    """The form of a value that may be given twice. A worker's function edits a copy, so here it must too."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        return snapshot(data)


_IMMUTABLE = frozenset({int, str})


def copied(data: Any, other: Callable[[Any], Any]) -> Any:
    """Copy plain containers, arrays and tensors, and apply `other` to any other object within them."""
    kind = type(data)
    if kind is dict:
        return {name: copied(part, other) for name, part in data.items()}
    if kind is list or kind is tuple or (isinstance(data, tuple) and hasattr(kind, "_make")):
        return getattr(kind, "_make", kind)([p if type(p) in _IMMUTABLE else copied(p, other) for p in data])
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
    """The value of an item, for which its bytes are read if it is a reference."""
    _, origin, form, data = item
    return data if form is None else form.load(origin, data)


def load_all(items: Sequence[Item]) -> Values:
    return (items[0][2] or Deferred).load_all(items)


def downloads(item: Item) -> list[tuple[Download, Origin]]:
    return [] if item[2] is None else item[2].downloads(item[1], item[3])


def detached(item: Item, move: Move) -> Item:
    uid, origin, form, data = item
    return item if form is None else (uid, origin, *form.detached(data, move))


def view(item: Item) -> Any:
    _, origin, form, data = item
    return load(item) if form is None else form.view(origin, data)


def view_all(items: Sequence[Item]) -> list[Any]:
    """A form that reads the whole value for a filter anyway may have a quicker way for many."""
    return getattr(items[0][2], "view_all", lambda _: None)(items) or list(map(view, items))


def raise_located(error: Exception, stage: str, origin: Origin) -> NoReturn:
    """Raise what a user's code has raised on an item, as an error that names the stage and the item."""
    if isinstance(error, PipeError):
        raise locate(error, stage, origin)
    raise locate(SampleError(summary(error)), stage, origin) from error


def locate(error: PipeError, stage: str, origin: Origin, value: Any = None) -> PipeError:
    """Fill in whatever an error does not yet say about its stage, shard and key, and return the error."""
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
