"""What torchdata's class names stand for, and the base class and decorator for users' own datapipes."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from typing import Any, TypeVar

import torch.utils.data
from PIL.Image import Image

from shardpipes._compat.iterables import from_iterable
from shardpipes._compat.ported.names import STAGES, advice_on
from shardpipes._compat.ported.pipe import PortedPipe, ported, ported_result
from shardpipes._errors import GraphError
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.registry import definition
from shardpipes._model.item import copied
from shardpipes._model.stream_info import StreamInfo
from shardpipes._order.mux import mux
from shardpipes._sources.iterables import CopiedSequence

T_co = TypeVar("T_co", covariant=True)
C = TypeVar("C", bound=type)

_ITEMS_LOOKED_AT = 8
_owners: dict[str, str] = {}


class IterDataPipe(torch.utils.data.IterDataPipe[T_co]):
    """The base class of your own datapipes, on which all the ported stages can be called.

    Keep each input in an attribute, or in a list, tuple or dict there. Your `__iter__` runs in the planner,
    and a resume runs it again from the start of the epoch.
    """

    def __getattr__(self, name: str) -> Any:
        is_stage = name[0] != "_" and (hasattr(PortedPipe, name) or name in self.functions or advice_on(name))
        if not is_stage or name in ("set_seed", "set_shuffle", "set_epoch"):  # loaders probe for these
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._as_ported_pipe(), name)

    def _as_ported_pipe(self) -> PortedPipe:
        return ported(self)

    def __add__(self, other: Any) -> Any:
        return self._as_ported_pipe() + other


IterDataPipe.register(PortedPipe)


def functional_datapipe(name: str, enable_df_api_tracing: bool = False) -> Callable[[C], C]:
    """Make `datapipe.name(...)` call this class, with the datapipe as its first argument."""

    def decorate(kind: C) -> C:
        if issubclass(kind, torch.utils.data.MapDataPipe):
            return torch.utils.data.functional_datapipe(name)(kind)  # type: ignore[no-any-return]
        owner = "shardpipes" if name in STAGES else _owners.get(name, definition(kind))
        if owner != definition(kind):
            raise GraphError(f"The name {name!r} is taken by {owner}. Choose another.")

        @functools.wraps(kind, updated=())
        def method(pipe: PortedPipe, /, *args: Any, **kwargs: Any) -> Any:
            make: Callable[..., Any] = kind
            return ported_result(make(pipe, *args, **kwargs))

        _owners[name] = owner
        setattr(PortedPipe, name, method)
        return kind

    return decorate


def constructor(name: str) -> Callable[..., Any]:
    """Return the function that stands for the class of the stage with this functional name."""
    first = next(iter(inspect.signature(STAGES[name]).parameters))

    @functools.wraps(STAGES[name])
    def construct(*args: Any, **kwargs: Any) -> Any:
        if not args and first not in kwargs and name != "list_files":
            raise TypeError(f"The class of {name} needs the argument {first!r}.")
        source = args[0] if args else kwargs.pop(first, ".")
        source = [source] if isinstance(source, str | os.PathLike) else source
        return getattr(PortedPipe, name)(ported(source), *args[1:], **kwargs)

    vars(construct)["functional_name"] = name
    return construct


def IterableWrapper(iterable: Iterable[Any], deepcopy: bool = True) -> PortedPipe:
    """Make a datapipe of anything that can be iterated again. With `deepcopy`, each pass gets new items."""
    if deepcopy and isinstance(iterable, list | tuple) and _holds_objects(iterable[:_ITEMS_LOOKED_AT]):
        return ported(Pipe(CopiedSequence(iterable), (), StreamInfo()))
    return ported(iterable)


def _holds_objects(items: Any) -> bool:
    """Whether there is anything that could be changed in place, and that functions get no copy of anyway."""
    others: list[Any] = []
    copied(items, others.append)
    return not all(isinstance(other, str | bytes | Number | os.PathLike | Image | None) for other in others)


def SampleMultiplexer(pipes_to_weights_dict: Mapping[Any, float], seed: int | None = None) -> PortedPipe:
    """Interleave datapipes in the proportions of their weights until all have ended, as `mux` does."""
    if not pipes_to_weights_dict or min(pipes_to_weights_dict.values()) <= 0:
        raise GraphError("it needs at least one datapipe, and weights above 0.", stage="SampleMultiplexer")
    return ported(mux(*map(ported, pipes_to_weights_dict), weights=list(pipes_to_weights_dict.values())))


def MapToIterConverter(datapipe: Any, indices: Iterable[Any] | None = None) -> PortedPipe:
    """Make a datapipe of the items that a map-style datapipe has under `indices`, by default of all."""
    keys = from_iterable(list(indices) if indices else range(len(datapipe)))
    return ported(keys.map(datapipe.__getitem__))
