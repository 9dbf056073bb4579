"""`bucket`, which makes batches of items that are alike."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.registry import builtin
from shardpipes._model.digests import extend_digest, item_identity
from shardpipes._model.epoch_argument import with_current_epoch
from shardpipes._model.item import Item, State
from shardpipes._model.keyed_random import digest, mix, permuted
from shardpipes._model.lists import list_item
from shardpipes._model.state import Count, PartlyGiven
from shardpipes._model.state_notes import comparable
from shardpipes._model.stream_info import Kind
from shardpipes._stages.batch.best_fit import BINS_IN_A_WINDOW, best_fit, filling
from shardpipes._stages.batch.regroup import Group, Groups, Inputs, Regrouper
from shardpipes._stages.batch.windows import windows
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node
from shardpipes._stages.runtime.replay_check import ReplayCheck


@builtin
def bucket(
    pipe: Pipe,
    key: Callable[[Any], float],
    *,
    batch_size: int | None = None,
    max_tokens: float | None = None,
    boundaries: Sequence[float] | None = None,
    buffer_size: int | None = None,
    max_total: float | None = None,
) -> Pipe:
    """Group items for which `key` gives similar numbers, such as lengths or aspect ratios, into lists.

    `key` runs in the planner, so keep it cheap. Before `decode` it gets a read-only mapping, which reads only
    the fields that `key` asks for.

    Args:
        batch_size: The largest number of items in a list.
        max_tokens: A limit on a list's length times its largest key. An item whose key is above the limit
            gets a list of its own.
        boundaries: Ascending numbers, each of which is the largest key of one bucket. A list never mixes
            buckets. Without boundaries, every `buffer_size` items are sorted by key and cut into lists, and
            those lists are shuffled.
        buffer_size: With `boundaries`, a list that is not full is given once it has waited for this many
            items of the input. The default is 1,024, or with `max_total` the items of 256 lists.
        max_total: A limit on the sum of a list's keys. The lists are then filled as `pack` fills rows, with
            whole items of any size, and a decoding stage after them works on each item. An item whose key is
            above the limit is an error.

    >>> list(sp.from_iterable(["a", "bbb", "c", "ddd"]).bucket(len, batch_size=2, boundaries=[2]))
    [['a', 'c'], ['bbb', 'ddd']]
    """
    name = _Bucket.name
    checks.needs_samples(name, pipe)
    if batch_size is None and max_tokens is None and max_total is None:
        raise GraphError("give it a batch_size, or max_tokens, or both, or else max_total.", stage=name)
    if max_total is not None and (max_tokens, boundaries) != (None, None):
        raise GraphError(
            "max_total mixes items of all sizes, so leave out max_tokens and boundaries.", stage=name
        )
    if max_total is None or buffer_size is not None:
        buffer_size = 1024 if buffer_size is None else buffer_size
        buffer_size = checks.whole_number(name, "buffer_size", buffer_size, least=batch_size or 1)
    edges = None if boundaries is None else list(boundaries)
    are_numbers = all(isinstance(edge, Real) for edge in edges or ())
    if edges and not (are_numbers and all(low < high for low, high in pairwise(edges))):
        raise GraphError(f"boundaries must be ascending numbers, not {boundaries!r}.", stage=name)
    stage = _Bucket(
        with_current_epoch(checks.function(name, key)),
        None if batch_size is None else checks.whole_number(name, "batch_size", batch_size, least=1),
        _limit("max_tokens", max_tokens),
        None if edges is None else [float(edge) for edge in edges],
        buffer_size or 0,
        _limit("max_total", max_total),
    )
    return add_stage(pipe, stage, kind=Kind.BATCHES, batched=True, decodes_each=max_total is not None)


def _limit(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and float(value) > 0):
        raise GraphError(f"{name} must be a number above 0, not {value!r}.", stage=_Bucket.name)
    return None if value is None else float(value)


class BucketState(NamedTuple):
    """The state of a `bucket` with boundaries.

    A resume fills the buckets again by reading the input from position `oldest` up to position `seen`.
    """

    oldest: Count
    """The position in the input of the item that has waited longest."""
    input_state: State
    """The state ahead of that item."""
    seen: Count
    """How many items have been taken from the input."""
    first_positions: tuple[tuple[Count, Count], ...]
    """The number of each bucket that is not empty, with the position of its first item."""


class _WaitingItem(NamedTuple):
    """An item in a bucket, with its position in the input and the input's state ahead of it."""

    position: int
    before: State
    item: Item
    key: float
    identity: int
    """A digest of the item, its position and its bucket, which a resume checks."""


class _NextList:
    """It counts how many items, in the order in which they are offered, fit into one list."""

    def __init__(self, batch_size: int | None, max_tokens: float | None) -> None:
        self.count = 0
        self.is_full = False
        self._batch_size = batch_size
        self._max_tokens = max_tokens
        self._largest = 0.0

    def offer(self, key: float) -> None:
        self._largest = max(self._largest, key)
        if self.count and self._max_tokens and self._largest * (self.count + 1) > self._max_tokens:
            self.is_full = True
        elif not self.is_full:
            self.count += 1
            self.is_full = self.count == self._batch_size


@dataclass
class _Bucket(Regrouper[float]):
    """Fills buckets if it has boundaries, and otherwise groups one window of its input at a time."""

    key: Callable[[Any], float]
    batch_size: int | None
    max_tokens: float | None
    boundaries: list[float] | None
    buffer_size: int
    """It is 0 if a window is measured in lists of `max_total`."""
    max_total: float | None
    name = "bucket"
    changeable: ClassVar = {
        name: name for name in ("batch_size", "max_tokens", "boundaries", "buffer_size", "max_total")
    }

    def groups(self, node: Node, context: Context, state: State, inputs: Inputs[float]) -> Groups:
        if self.boundaries is not None:
            return self._fill_buckets(node, context, self.boundaries, state, inputs)
        start, check = node.load_state(state, PartlyGiven(None, 0)), ReplayCheck.of(node, context)
        work = partial(self._sort_into_batches if self.max_total is None else self._fit_into_lists, node.salt)
        return windows(partial(self._next_window, inputs), work, start, check, float)

    def assemble(self, group: Group) -> Item:
        return list_item(group)

    def input_state(self, node: Node, state: State) -> State:
        return self._load_state(node, state).input_state

    def held(self, node: Node, state: State, inputs: Inputs[float]) -> Inputs[float]:
        if isinstance(saved := self._load_state(node, state), BucketState):
            return islice(inputs, saved.seen - saved.oldest)
        return self._next_window(inputs) if saved.given else iter(())

    def _load_state(self, node: Node, state: State) -> PartlyGiven | BucketState:
        if self.boundaries is None:
            return node.load_state(state, PartlyGiven(None, 0))
        return node.load_state(state, BucketState(0, None, 0, ()))

    def _next_window(self, inputs: Inputs[float]) -> Inputs[float]:
        if not self.buffer_size:  # even an item with the key 0 takes some room, so that every window ends
            total = self.max_total or 0
            return filling(BINS_IN_A_WINDOW * total, inputs, partial(max, total / 1024))
        return islice(inputs, self.buffer_size - self.buffer_size % (self.batch_size or 1))

    def length(self, node: Node, context: Context) -> int | None:
        if (self.boundaries, self.max_tokens, self.max_total) != (None,) * 3 or self.batch_size is None:
            return None
        return None if (items := node.input.length(context)) is None else -(-items // self.batch_size)

    def signature(self) -> dict[str, Any]:
        """The names of this class's fields are part of saved states, so they must not change."""
        return {name: value for name, value in vars(self).items() if name != "key"}

    def measure(self, value: Any) -> float:
        """Call the user's `key` on a value, and check that the result is a number."""
        found = self.key(value)
        if isinstance(found, str | bytes) or math.isnan(found := float(found)):
            raise SampleError(f"key must give a number, not {found!r:.40}.")
        if self.max_total is not None and not 0 <= found <= self.max_total:
            raise SampleError(
                f"its key is {found:g}, and a list holds from 0 to {self.max_total:g}. Shorten such items or "
                "filter them out ahead of this stage."
            )
        return found

    def _fit_into_lists(self, salt: int, window: list[tuple[Item, float]]) -> list[Group]:
        (first_uid, _, _, _), _ = window[0]
        return best_fit(window, self.max_total or 0, mix(salt + first_uid), self.batch_size)

    def _next_list(self, keys: Iterable[float] = ()) -> _NextList:
        """Offer keys to a new list until it is full."""
        next_list = _NextList(self.batch_size, self.max_tokens)
        for key in keys:
            next_list.offer(key)
            if next_list.is_full:
                break
        return next_list

    def _sort_into_batches(self, salt: int, window: list[tuple[Item, float]]) -> list[Group]:
        """Sort a window of items by key, cut it into lists, and shuffle those lists."""
        items, keys = zip(*sorted(window, key=lambda pair: pair[1]), strict=True)
        batches, start = [], 0
        while count := self._next_list(map(keys.__getitem__, range(start, len(keys)))).count:
            batches.append(list(items[start : start + count]))
            start += count
        # The seed comes from the first item and not from the epoch, so that an input that is not shuffled
        # gives the same batches in the same order in every epoch.
        (first_uid, _, _, _), _ = window[0]
        return permuted(batches, mix(salt + first_uid))

    def _fill_buckets(
        self, node: Node, context: Context, boundaries: list[float], state: State, inputs: Inputs[float]
    ) -> Groups:
        """Put each item into the bucket for its key, and give a bucket once it is full or overdue."""
        position, before, seen, starts = node.load_state(state, BucketState(0, None, 0, ()))
        first_positions, buckets = dict(starts), dict[int, list[_WaitingItem]]()
        ended = False
        check, is_rebuilding = ReplayCheck.of(node, context), position < seen
        next_lists: defaultdict[int, _NextList] = defaultdict(self._next_list)
        waiting_identities, next_due = 0, 0  # no bucket can be due before the position `next_due`
        while buckets or not ended:
            if is_rebuilding and position >= seen:
                check.verify(digest(waiting_identities, position, comparable(before)))
                is_rebuilding = False
            due = None
            if not is_rebuilding and (ended or position >= next_due):
                due = self._due_bucket(buckets, next_lists, math.inf if ended else position)
                oldest_position = min([waiting[0].position for waiting in buckets.values()], default=position)
                next_due = oldest_position + self.buffer_size if due is None else position
            if due is not None:
                number, count = due, next_lists[due].count
                taken, buckets[number] = buckets[number][:count], buckets[number][count:]
                next_lists[number] = self._next_list(entry.key for entry in buckets[number])
                if not buckets[number]:
                    del buckets[number]
                waiting_identities -= sum(entry.identity for entry in taken)
                # The first two fields of a waiting item are its position and the input's state ahead of it.
                oldest = min([waiting[0][:2] for waiting in buckets.values()], default=(position, before))
                starts = tuple(sorted((number, waiting[0].position) for number, waiting in buckets.items()))
                contents = digest(waiting_identities, position, comparable(before))
                state = check.record(BucketState(*oldest, position, starts), contents)
                yield [entry.item for entry in taken], state
            elif (found := next(inputs, None)) is None:
                if is_rebuilding:
                    raise check.failure()
                ended = True
            else:
                item, key, after = found
                number = bisect_left(boundaries, key)
                # While the buckets are rebuilt, this leaves out the items that had already been given.
                if position >= first_positions.get(number, seen):
                    identity = mix(extend_digest(extend_digest(item_identity(item), position), number))
                    buckets.setdefault(number, []).append(_WaitingItem(position, before, item, key, identity))
                    waiting_identities += identity
                    next_lists[number].offer(key)
                    next_due = position if next_lists[number].is_full else next_due
                position, before = position + 1, after

    def _due_bucket(
        self, buckets: dict[int, list[_WaitingItem]], next_lists: dict[int, _NextList], position: float
    ) -> int | None:
        """The number of the oldest bucket that is full or has waited too long, if there is one."""
        for number, waiting in sorted(buckets.items(), key=lambda pair: pair[1][0].position):
            if next_lists[number].is_full or position - waiting[0].position >= self.buffer_size:
                return number
        return None
