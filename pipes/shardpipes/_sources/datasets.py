"""The two stages behind `from_iterable` of a map-style dataset, which is shuffled and split by index."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from shardpipes._errors import PipeError, SampleError, summary
from shardpipes._graph.stage import Behaviour, Effect, LookUpStage
from shardpipes._model.digests import value_identity
from shardpipes._model.global_generators import seed_globals
from shardpipes._model.item import Copied, Item, Origin, State, Stream, load, locate, snapshot
from shardpipes._model.keyed_random import mix
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, OneForOne
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._sources.indexed_source import IndexedSource


@dataclass
class DatasetIndexes(IndexedSource):
    """Gives each index of a dataset, with the seed for the random numbers that its item may draw."""

    dataset: Any
    first_row: Callable[[], Any] | None = None
    """It reads the first item without running any of the user's code, if that can be done."""
    name = "from_iterable"
    behaviour = Behaviour(Effect.LISTS)

    def item_maker(self, node: Node, context: Context) -> Callable[[int, Origin], Item]:
        first_uid = context.order_seed(node.salt) + 1
        return lambda index, origin: (first_uid + index, origin, None, (index, mix(first_uid + index)))

    def size(self) -> int:
        return len(self.dataset)

    def signature(self) -> dict[str, Any]:
        return {"length": len(self.dataset)}

    def contents(self) -> dict[str, Any]:
        return self._contents

    @cached_property
    def _contents(self) -> dict[str, Any]:
        """Ranks notice by this that each has another part of a dataset, which they would split again."""
        if self.first_row is None or not len(self.dataset):
            return {}
        return {"digest of the items": f"{value_identity(self.first_row()):016x}"}


@dataclass
class DatasetItems(LookUpStage, OneForOne):
    """Replaces each index with the dataset's item. Its state is its input's, with a note of the last item.

    It runs in the planner, since a dataset may hold an open file that several processes could not share.
    """

    dataset: Any
    name = "dataset items"

    def run(self, node: Node, context: Context, state: State) -> Stream:
        check = ReplayCheck.of(node, context)
        identity = partial(value_identity, with_folder=not context.is_from_an_earlier_format)
        if check.saved is not None:  # the dataset may have the same length as before, but another order
            index, seed, _ = check.saved
            check.verify((None, None, identity(self._item(node, context, index, seed))))
        for item, after in node.input.run(context, state):
            index, seed = load(item)
            value = snapshot(self._item(node, context, index, seed))
            yield (*item[:2], Copied, value), check.record(after, (index, seed, identity(value)))

    def _item(self, node: Node, context: Context, index: int, seed: int) -> Any:
        seed_globals(seed)
        context.run.inside = node.label, (None, index)
        try:
            return self.dataset[index]
        except PipeError:
            raise
        except Exception as error:
            raise locate(SampleError(summary(error)), node.label, (None, index)) from error
        finally:
            context.run.inside = None

    def length(self, node: Node, context: Context) -> int | None:
        return node.input.length(context)

    def signature(self) -> None:
        return None
