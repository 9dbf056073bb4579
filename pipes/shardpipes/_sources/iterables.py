"""The two stages behind `from_iterable`.

That function is in `_compat`, because it recognises the datasets of other libraries.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from shardpipes._errors import SampleError
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._io.urls import Shard, common_folder
from shardpipes._model.blocks import one_by_one
from shardpipes._model.digests import sequence_digest, text_identity, value_identity
from shardpipes._model.item import Copied, Item, Origin, State, Stream, locate
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.users_object import UsersObject
from shardpipes._sources.indexed_source import IndexedSource
from shardpipes._streams.user_iterator import UserCode, replay, with_snapshots

_MOST_ITEMS_IN_DIGEST = 4096


@dataclass
class SequenceSource(IndexedSource):
    """Gives the items of a sequence by index, so it resumes without reading the earlier ones."""

    items: Any
    name = "from_iterable"
    behaviour = Behaviour(Effect.LISTS)

    def item_maker(self, node: Node, context: Context) -> Callable[[int, Origin], Item]:
        return lambda index, origin: (index, origin, Copied, self.items[index])

    @property
    def files(self) -> Sequence[Shard]:
        names = self.items if isinstance(self.items, list | tuple) else ()
        return [Shard(os.fspath(name)) for name in names if isinstance(name, str | os.PathLike)]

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
        paths = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in sampled]
        folder = common_folder([item for item in paths if isinstance(item, str)])
        within = (
            text_identity(item, folder) if isinstance(item, str) else value_identity(item) for item in paths
        )
        by_name = (value_identity(item, with_folder=False) for item in sampled)  # as earlier formats have it
        return {
            "digest of the items": f"{sequence_digest(by_name):016x}",
            "digest of the items with their folders": f"{sequence_digest(within):016x}",
        }


class CopiedSequence(SequenceSource):
    """Gives deep copies of the items, so that a stream among them, for example, is unread in every pass."""

    gives_blocks = False

    def run(self, node: Node, context: Context, state: State) -> Stream:
        copies: dict[int, Any] = {}
        for (uid, origin, form, value), after in one_by_one(self.blocks(node, context, state)):
            try:
                value = copy.deepcopy(value, copies)
            except TypeError as error:
                problem = f"the item cannot be copied for each pass ({error}). Pass deepcopy=False."
                raise locate(SampleError(problem), node.label, origin) from None
            yield (uid, origin, form, value), after


@dataclass
class IterableSource(SequenceSource):
    """Gives the items of any iterable. It resumes by its own state, or else by reading it again."""

    start: Callable[[Any], Iterable[Any]]
    """This function is called on the items at the start of each pass, and returns the iterable to read."""
    behaviour: Behaviour = field()
    gives_blocks = False

    def __post_init__(self) -> None:
        self.users_object = UsersObject.of(self.items, self.start)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        user_code, shared = UserCode(node, context), self.users_object
        if context.is_one_of_several and not self.behaviour.can_run_twice and not shared.has_state:
            # It could take turns between the streams only by starting again each time.
            shared = user_code.users_object = UsersObject(copy.deepcopy(self.items), self.start)
        return with_snapshots(replay(lambda _: self.start(shared.target), user_code, state))

    def contents(self) -> dict[str, Any]:
        return {}  # `replay` checks the items as it reads them again

    survey = Operator.survey
    count_after = Operator.count_after
