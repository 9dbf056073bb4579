"""Making, handing on and dropping the placeholders of excluded samples. See `_plan/exclusions.py`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator

from shardpipes._graph.stage import ExcludeStage
from shardpipes._model.item import Excluded, Item, State, Stream
from shardpipes._model.packed_references import as_item, url_and_key
from shardpipes._plan.exclusions import DropStage
from shardpipes._stages.runtime.compaction import compacted
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._stages.runtime.node import Node, OneForOne


class Exclude(ExcludeStage, OneForOne):
    """Replaces each excluded sample with a placeholder, which has its identity and origin.

    The placeholder's data is the key as the user has written it.
    """

    def run(self, node: Node, context: Context, state: State) -> Stream:
        return compacted(node, self._marked(node, context, state))

    def _marked(self, node: Node, context: Context, state: State) -> Stream:
        find = self.key_set_of(context.excluded).find
        advice = "Every key is excluded."
        guard = EmptyStreamGuard(context.run, node.label, endless=node.info.endless, advice=lambda: advice)
        for pair in node.input.run(context, state):
            item = pair[0]
            key = find(*(url_and_key(item) if type(item) is bytes else item[1][:2]))  # type: ignore[comparison-overlap]
            if key is not None:
                guard.count_miss()
                yield (*as_item(item)[:2], Excluded, key), pair[1]
            else:
                guard.misses = 0
                yield pair


class DropPlaceholders(DropStage, OneForOne):
    def run(self, node: Node, context: Context, state: State) -> Stream:
        return (pair for pair in node.input.run(context, state) if pair[0][2] is not Excluded)


class Bypass:
    """Takes the placeholders out of a program's input, so that they can be put back among its results."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, tuple[Item, State]]] = deque()

    def without_placeholders(self, source: Stream) -> Stream:
        passed = 0
        for pair in source:
            if pair[0][2] is Excluded:
                self._waiting.append((passed, pair))
            else:
                passed += 1
                yield pair

    def ahead_of(self, number: float = math.inf) -> Iterator[tuple[Item, State]]:
        """Give the placeholders that came ahead of the input with this number, or else all that are left."""
        while self._waiting and self._waiting[0][0] <= number:
            yield self._waiting.popleft()[1]
