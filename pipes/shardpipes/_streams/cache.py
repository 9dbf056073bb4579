"""The stage that keeps a small dataset in memory."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._model.digests import extend_digest, item_identity
from shardpipes._model.item import Deferred, Excluded, Item, Origin, State, Stream, copied, load
from shardpipes._model.keyed_random import digest
from shardpipes._model.state_notes import comparable
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import with_downloads
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.replay_check import ReplayCheck

_MOST_STREAMS = 4


@builtin
def in_memory_cache(pipe: Pipe) -> Pipe:
    """Keep this rank's items in memory, with no limit, and give them from there in later epochs.

    The stages ahead of the cache always run as in epoch 0, whether or not the cache is filled, so shuffle and
    augment after it.

    >>> list(sp.from_iterable("ab").in_memory_cache())
    ['a', 'b']
    """
    checks.needs_an_end("in_memory_cache", pipe, "Put it ahead of the stage that repeats.")
    return add_stage(pipe, _Cache(), decoded=False)


class _CachedValue(Deferred):
    """The form of a cached item. Each load gives a deep copy of the stored value."""

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        return copied(data, copy.deepcopy)  # later stages may edit the value


@dataclass
class _CachedStream:
    """The items that have been read so far from one stream of the cache's input."""

    items: list[Item] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)
    """For each item, this has a digest of all the items up to and including it."""
    last_state: State = None
    """The input's state after the last cached item, from which reading goes on."""
    is_complete: bool = False

    def add(self, item: Item, after: State, *, is_from_iterator: bool) -> None:
        """Load an item and keep its value.

        The items of a user's iterator are only numbered, so their digest includes the iterator's state, which
        tells them apart.
        """
        self.items.append(item if item[2] is Excluded else (*item[:2], _CachedValue, load(item)))
        identity = item_identity(item) + (digest(comparable(after)) if is_from_iterator else 0)
        self.digests.append(extend_digest(self.digests[-1] if self.digests else 0, identity))
        self.last_state = after


class _Cache(Operator):
    """Gives items from memory, and reads more of its input when it runs out of them.

    Its state is the number of items that it has given. A pickled copy starts empty.
    """

    name = "in_memory_cache"
    behaviour = Behaviour(Effect.WRAPS)
    keeps_placeholders = keeps_first_epoch = True

    def __init__(self) -> None:
        self._streams: dict[object, _CachedStream] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()

    def run(self, node: Node, context: Context, state: State) -> Stream:
        first_epoch = _first_epoch(context)
        cached = self._stream_for(first_epoch)
        check, given = ReplayCheck.of(node, context), node.load_state(state, 0)
        is_from_iterator = node.upstream.has_users_iterator
        position, source, source_position = max(given - 1, 0), None, 0
        while position < len(cached.items) or not cached.is_complete:
            if position < len(cached.items):
                position += 1
                if position == given:
                    check.verify(cached.digests[position - 1])
                else:
                    yield cached.items[position - 1], check.record(position, cached.digests[position - 1])
                continue
            # Another reader of the cache may have added items, and the input must then be opened after those.
            if source is None or source_position != len(cached.items):
                source = with_downloads(node.input, first_epoch, cached.last_state)
                source_position = len(cached.items)
            if (pair := next(source, None)) is None:
                cached.is_complete = True
            else:
                cached.add(*pair, is_from_iterator=is_from_iterator)
                source_position += 1
        if position < given:
            raise check.failure()

    def _stream_for(self, context: Context) -> _CachedStream:
        """Return the cached stream for this context, such as one seed and rank, or start a new one.

        Only the most recently used streams are kept.
        """
        key = replace(context, run=None), context.excluded  # type: ignore[arg-type]
        cached = self._streams[key] = self._streams.pop(key, _CachedStream())
        if len(self._streams) > _MOST_STREAMS:
            del self._streams[next(iter(self._streams))]
        return cached

    def length_varies_by_lap(self, node: Node, context: Context) -> bool:
        return False

    def length(self, node: Node, context: Context) -> int | None:
        return node.input.length(_first_epoch(context))


def _first_epoch(context: Context) -> Context:
    return replace(context, epoch=0, laps=(), resizes=(), passes_before=None)
