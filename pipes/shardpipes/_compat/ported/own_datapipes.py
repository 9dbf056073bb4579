"""Making a pipe of a user's own datapipe, whose attributes hold the pipes that it reads."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import IterDataPipe

from shardpipes._compat.iterables import as_one_stream, from_iterable
from shardpipes._compat.ported.over_inputs import over_inputs
from shardpipes._compat.torchdata.datapipe_graph import with_replacements
from shardpipes._graph.pipe import Pipe


def pipe_of(source: Any) -> Pipe:
    """Return a pipe that gives the items of a pipe, a datapipe or any other iterable."""
    if isinstance(source, Pipe):
        return source
    if not isinstance(source, IterDataPipe):
        return from_iterable(source)
    inputs = list({id(one): one for one in _inputs_in(vars(source))}.values())
    passes = _Passes(source, inputs)
    return over_inputs(type(source).__name__, list(map(pipe_of, inputs)), passes.values, passes.length)


def _inputs_in(value: Any) -> Iterator[Any]:
    """Give the pipes within a datapipe's attributes, and the datapipes that read any."""
    if isinstance(value, Pipe):
        yield value
    elif isinstance(value, IterDataPipe):
        is_torchs = type(value).__module__.startswith(("torch.", "torchdata."))
        if not is_torchs and any(True for _ in _inputs_in(vars(value))):
            yield value
    elif type(value) in (dict, list, tuple):
        for part in value.values() if isinstance(value, dict) else value:
            if isinstance(part, IterDataPipe | Pipe | dict | list | tuple):
                yield from _inputs_in(part)


class _Slot:
    """It takes the place of an input in a datapipe's attributes, and reads that input in the current pass."""

    values: Any = None

    def __iter__(self) -> Iterator[Any]:
        values: Iterable[Any] = self.values
        return iter(values)

    def __len__(self) -> int:
        return len(self.values)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, ()


class _Passes:
    """It runs a copy of a datapipe that has a slot for each input.

    One copy serves pass after pass, so that it keeps what it learns, as it would in torchdata. A pass that
    begins while another is under way, as one does after `fork`, gets a deep copy.
    """

    def __init__(self, datapipe: IterDataPipe[Any], inputs: list[Any]) -> None:
        slots = {id(one): _Slot() for one in inputs}
        self._slots = list(slots.values())
        self._datapipe = object.__new__(type(datapipe))
        vars(self._datapipe).update(with_replacements(vars(datapipe), slots))
        self._is_in_use = False

    def __getstate__(self) -> dict[str, Any]:
        # torch's own way to pickle a datapipe would pickle its attributes apart from the slots.
        return {"kind": type(self._datapipe), "attributes": vars(self._datapipe), "slots": self._slots}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._datapipe, self._slots, self._is_in_use = object.__new__(state["kind"]), state["slots"], False
        vars(self._datapipe).update(state["attributes"])

    def values(self, *inputs: Iterable[Any]) -> Iterator[Any]:
        passes = copy.deepcopy(self) if self._is_in_use else self
        with passes._filled(inputs) as datapipe:
            if hasattr(type(datapipe), "set_seed"):  # the global generator has been seeded for this epoch
                datapipe.set_seed(int(torch.randint(2**62, (), device="cpu")))
            yield from as_one_stream(datapipe)

    def length(self, *inputs: Iterable[Any]) -> int | None:
        with self._filled(inputs) as datapipe:
            try:
                return len(datapipe)
            except (TypeError, NotImplementedError):
                return None

    @contextmanager
    def _filled(self, inputs: Sequence[Any]) -> Iterator[Any]:
        was_in_use, before = self._is_in_use, [slot.values for slot in self._slots]
        self._fill(inputs, is_in_use=True)
        try:
            yield self._datapipe
        finally:
            self._fill(before, is_in_use=was_in_use)

    def _fill(self, inputs: Sequence[Any], *, is_in_use: bool) -> None:
        self._is_in_use = is_in_use
        for slot, values in zip(self._slots, inputs, strict=True):
            slot.values = values
