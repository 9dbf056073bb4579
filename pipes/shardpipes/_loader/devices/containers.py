"""Replacing the tensors within a batch, while its containers keep their types and attributes."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardpipes._errors import GraphError, summary

_HOLD_NO_TENSORS = (str, bytes, int, float, type(None), np.ndarray, np.generic, type, ModuleType)
_BUILT_IN_BASES = (OrderedDict, defaultdict, dict, list, tuple, deque, SimpleNamespace, object)


def map_tensors(
    batch: Any,
    change: Callable[[torch.Tensor], torch.Tensor],
    method_name: str,
    call_method: Callable[[Callable[..., Any]], Any] = operator.call,
) -> Any:
    """Return the batch with `change` applied to each tensor, and leave the original as it is.

    An object whose class has a method named `method_name` knows best which of its tensors to change. Such an
    object is not searched for tensors. Instead, `call_method` is called with that method.
    """
    return _TensorMapper(change, method_name, call_method).visit(batch)


def map_all_tensors(batch: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Do the same, but search the attributes of every object, whatever its class and its methods."""
    return _TensorMapper(change, "", operator.call, opens_any_object=True).visit(batch)


@dataclasses.dataclass
class _TensorMapper:
    """The walk over one batch that `map_tensors` makes."""

    change: Callable[[torch.Tensor], torch.Tensor]
    method_name: str
    call_method: Callable[[Callable[..., Any]], Any]
    opens_any_object: bool = False
    seen: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    """Each visited value and its result, by `id`, so that a value that occurs twice is changed once."""

    def visit(self, value: Any) -> Any:
        if isinstance(value, _HOLD_NO_TENSORS):
            return value
        if id(value) not in self.seen:
            self.seen[id(value)] = value, value  # this ends the walk if the value refers to itself
            self.seen[id(value)] = value, self._changed(value)
        return self.seen[id(value)][1]

    def _changed(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.change(value)
        if callable(getattr(type(value), self.method_name, None)):
            try:
                return self._by_own_method(value)
            except RuntimeError:  # such as a device that is out of memory
                raise
            except Exception as error:
                raise GraphError(
                    f"the loader calls {type(value).__name__}.{self.method_name}() to place that part of a "
                    f"batch, and it failed with {summary(error)}. If the method means something else, turn "
                    "the object into tensors in the pipe, or move the batch in your own loop."
                ) from error
        is_container = isinstance(value, Mapping | Sequence | SimpleNamespace) or dataclasses.is_dataclass(
            value
        )
        if is_container or self.opens_any_object:
            return self._changed_container(value)
        return value

    def _by_own_method(self, value: Any) -> Any:
        """Call the method on a copy of the value, since some methods work in place and return nothing."""
        duplicate = copy.copy(value)
        result = self.call_method(getattr(duplicate, self.method_name))
        return duplicate if result is None else result

    def _changed_container(self, value: Any) -> Any:
        """Return a copy of the container with its parts changed, or the container itself if none changes."""
        base: Any = next(kind for kind in _BUILT_IN_BASES if isinstance(value, kind))
        attributes = _attributes(value)
        contents = [] if base in (object, SimpleNamespace) else _contents(base, value)
        before = [*attributes.values(), *contents]
        after = [self.visit(part) for part in before]
        if any(new is not old for new, old in zip(after, before, strict=True)):
            duplicate = _rebuilt(base, value, after[len(attributes) :])
            for name, part in zip(attributes, after, strict=False):
                object.__setattr__(duplicate, name, part)
            return duplicate
        if base is object and isinstance(value, Mapping):  # its values may not be among its attributes
            plain = dict(value)
            return value if (changed := self.visit(plain)) is plain else changed
        return value


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes, from both its `__dict__` and its slots."""
    if type(value) in (dict, list, tuple):
        return {}
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {name: part for name, part in {**(in_dict or {}), **(in_slots or {})}.items() if type(name) is str}


def _contents(base: Any, value: Any) -> list[Any]:
    return list(base.values(value) if isinstance(value, dict) else base.__iter__(value))


def _rebuilt(base: Any, value: Any, contents: list[Any]) -> Any:
    """Return a new container of the type of `value` that holds `contents`.

    Only the methods of the built-in `base` are used, since a subclass may take other arguments or refuse
    changes.
    """
    kind = type(value)
    if base is tuple:
        is_struct = hasattr(kind, "n_sequence_fields")  # such as the result of torch.max
        return kind(contents) if is_struct else tuple.__new__(kind, contents)
    duplicate = base.__new__(kind)
    if isinstance(value, dict):
        for key, part in zip(base.keys(value), contents, strict=True):
            base.__setitem__(duplicate, key, part)
        if base is defaultdict:
            defaultdict.__init__(duplicate, value.default_factory)  # type: ignore[attr-defined]
    elif base is deque:
        deque.__init__(duplicate, contents, value.maxlen)
    elif base is list:
        list.extend(duplicate, contents)
    return duplicate
