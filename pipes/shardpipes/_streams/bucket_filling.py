"""Filling the buckets of a `bucket` that has boundaries, and counting how many items fit into a list."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from shardpipes._model.digests import extend_digest, item_identity
from shardpipes._model.item import Item, State
from shardpipes._model.keyed_random import digest, mix
from shardpipes._model.state import Count
from shardpipes._model.state_notes import comparable
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._streams.regroup import Groups, Inputs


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


class NextList:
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


def fill_buckets(
    node: Node,
    context: Context,
    state: State,
    inputs: Inputs[float],
    boundaries: list[float],
    longest_wait: int,
    next_list: Callable[..., NextList],
) -> Groups:
    """Put each item into the bucket for its key, and give a bucket once it is full or overdue."""
    position, before, seen, starts = node.load_state(state, BucketState(0, None, 0, ()))
    first_positions, buckets = dict(starts), dict[int, list[_WaitingItem]]()
    ended = False
    check, is_rebuilding = ReplayCheck.of(node, context), position < seen
    next_lists: defaultdict[int, NextList] = defaultdict(next_list)
    waiting_identities, next_due = 0, 0  # no bucket can be due before the position `next_due`
    while buckets or not ended:
        if is_rebuilding and position >= seen:
            check.verify(digest(waiting_identities, position, comparable(before)))
            is_rebuilding = False
        due = None
        if not is_rebuilding and (ended or position >= next_due):
            due = _due_bucket(buckets, next_lists, math.inf if ended else position, longest_wait)
            oldest_position = min([waiting[0].position for waiting in buckets.values()], default=position)
            next_due = oldest_position + longest_wait if due is None else position
        if due is not None:
            number, count = due, next_lists[due].count
            taken, buckets[number] = buckets[number][:count], buckets[number][count:]
            next_lists[number] = next_list(entry.key for entry in buckets[number])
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
    buckets: dict[int, list[_WaitingItem]],
    next_lists: dict[int, NextList],
    position: float,
    longest_wait: int,
) -> int | None:
    """The number of the oldest bucket that is full or has waited too long, if there is one."""
    for number, waiting in sorted(buckets.items(), key=lambda pair: pair[1][0].position):
        if next_lists[number].is_full or position - waiting[0].position >= longest_wait:
            return number
    return None
