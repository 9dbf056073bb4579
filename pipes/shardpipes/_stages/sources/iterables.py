"""The two stages behind `from_iterable`.

That function is in `_compat`, because it recognises the datasets of other libraries.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._model.digests import sequence_digest, value_identity
from shardpipes._model.item import Copied, State, Stream
from shardpipes._stages.runtime.context import Context, Trial
from shardpipes._stages.runtime.node import Node, Operator
from shardpipes._stages.runtime.noted_objects import RunsAnObject
from shardpipes._stages.runtime.own_state import ObjectMemory, OwnState, Place, if_stateful
from shardpipes._stages.runtime.user_iterator import (
    UserCode,
    opening_of_a_pass,
    replay,
    run_to_place,
    with_snapshots,
)
from shardpipes._stages.sources.indexed_source import IndexedSource

_MOST_ITEMS_IN_DIGEST = 4096


@dataclass
class SequenceSource(IndexedSource):
    """Gives the items of a sequence by index, so it resumes without reading the earlier ones."""

    items: Any
    name = "from_iterable"
    behaviour = Behaviour(Effect.LISTS)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        for index, origin in self.indexes(node, context, state):
            yield (index, origin, Copied, self.items[index]), index + 1

    def size(self) -> int:
        return len(self.items)

    def length(self, node: Node, context: Context) -> int | None:
        return None if self.signature()["length"] is None else super().length(node, context)

    def signature(self) -> dict[str, Any]:
        try:
            return {"length": len(self.items)}
        except (TypeError, NotImplementedError):
            return {"length": None}

    def contents(self) -> dict[str, Any]:
        return self._contents

    @cached_property
    def _contents(self) -> dict[str, Any]:
        """A digest of evenly spaced items of the sequence.

        The length alone is not enough, because an unsorted listing or an unseeded shuffle gives a list of the
        same length in another order.
        """
        if not isinstance(self.items, list | tuple | range | str | np.ndarray | torch.Tensor):
            return {}  # getting an item of any other dataset may be costly
        sampled = self.items[:: len(self.items) // _MOST_ITEMS_IN_DIGEST + 1]
        return {"digest of the items": f"{sequence_digest(map(value_identity, sampled)):016x}"}


@dataclass
class IterableSource(SequenceSource, RunsAnObject):
    """Gives the items of any iterable. It resumes by its own state, or else by reading it again."""

    start: Callable[[Any], Iterable[Any]]
    """This function is called on the items at the start of each pass, and returns the iterable to read."""
    behaviour: Behaviour = field()
    memory: ObjectMemory = field(default_factory=ObjectMemory)

    def __post_init__(self) -> None:
        self.stateful_object = if_stateful(self.items)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        source = self
        if context.is_one_of_several and not self.behaviour.can_run_twice and self.stateful_object is None:
            # It could take turns between the streams only by starting again each time.
            source = replace(self, items=copy.deepcopy(self.items), memory=ObjectMemory())
        source.prepare_object(node, context, state)
        yield from with_snapshots(replay(source._started, UserCode(node, context), state, source.memory))

    def move_object(self, node: Node, context: Context, place: Place) -> None:
        run_to_place(self._started, _silent_user_code(node, context), self.memory, place)

    def try_a_pass(self, node: Node, context: Context, seed: int) -> int | None:
        user_code = _silent_user_code(node, context)
        user_code.seed = seed
        return opening_of_a_pass(self._started, user_code, self.memory)

    def _started(self, own_state: OwnState) -> Iterable[Any]:
        own_state.attach(self.items)
        return self.start(self.items)

    def contents(self) -> dict[str, Any]:
        return {}  # `replay` checks the items as it reads them again

    survey = Operator.survey
    count_after = Operator.count_after


def _silent_user_code(node: Node, context: Context) -> UserCode:
    return UserCode(node, replace(context, run=replace(context.run, trial=Trial("", 0), report_to=None)))
