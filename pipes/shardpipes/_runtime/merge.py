"""Merging several streams, by always taking the next item from the one that is furthest behind its weight."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardpipes._model.blocks import Block, Blocks, Cursor, StateAfter, woven
from shardpipes._model.item import Item, State
from shardpipes._runtime.survey import ALL

Numbers: TypeAlias = NDArray[np.intp]
_LAST = 1e30
"""When an input with no weight is due, which is after all others."""
_MOST_AT_ONCE = 4096


class Standing(NamedTuple):
    """Where a merge stands. Each stage that merges makes its own kind of state from this."""

    given: tuple[int, ...]
    """How many items each input has given."""
    states: tuple[State, ...]
    ended: tuple[int, ...] = ()
    tokens: tuple[int, ...] = ()
    """How many tokens each has given, if they are counted."""
    latest: int = -1
    """The input that has given the last item."""


@dataclass
class Merge:
    weights: Sequence[float]
    phase: float
    """The part of an item, from 0 to 1, that each input counts as having given before it begins."""
    shortest: bool = False
    count_tokens: Callable[[Item], int] | None = None
    usual_tokens: Callable[[Standing], float] | None = None
    """If this is set, the weights are of tokens, and it gives those of a usual item."""

    def blocks(self, inputs: Sequence[Blocks], at: Standing, unread: Iterable[int] = ()) -> Blocks:
        """Give the items that follow a standing, with the standing after each as its state."""
        return self.first(ALL, list(map(Cursor, inputs)), at, unread)

    def first(
        self, most: int, sources: list[Cursor], at: Standing, unread: Iterable[int]
    ) -> Generator[Block, None, Standing | None]:
        """Give so many of them. Return the standing then, or `None` if the shortest input has ended all."""
        left_out = {*at.ended, *unread}
        queue = sorted(self._due(at, one) for one in range(len(sources)) if one not in left_out)
        while queue and most > 0:
            if not sources[first := queue[0][1]].has_more():
                if self.shortest:
                    return None
                at = at._replace(ended=(*at.ended, heapq.heappop(queue)[1]))
                continue
            is_alone = sources[first].at_hand == 1 or self.count_tokens is not None
            owners = [first] if is_alone else self._at_hand(at, sources, [one for _, one in queue])[:most]
            most -= len(owners)
            counts = {first: 1} if is_alone else Counter(owners)
            parts: dict[int, Any] = {one: sources[one].take(count) for one, count in counts.items()}
            places = [np.equal(owners, one).nonzero()[0] for one in parts] if len(parts) > 1 else []
            items = woven([items for items, _ in parts.values()], places, len(owners))
            if self.count_tokens is not None:
                tokens = list(at.tokens)
                tokens[first] += self.count_tokens(items[0])
                at = at._replace(tokens=tuple(tokens))
            standings = _Standings(at, owners, {one: part[1] for one, part in parts.items()})
            yield items, standings
            del items, parts  # their bytes may leave the spool
            at = standings(len(owners) - 1)
            if is_alone and self.usual_tokens is None:
                heapq.heapreplace(queue, self._due(at, first))
            else:
                usual = 1.0 if self.usual_tokens is None else self.usual_tokens(at)
                queue = sorted(self._due(at, one, usual) for _, one in queue)
        return at

    def order(self, given: ArrayLike, counts: ArrayLike) -> Numbers:
        """Return the input of each of the next items, where each input has so many more to give."""
        given, counts = np.asarray(given, np.intp), np.asarray(counts, np.intp)
        owners = np.arange(len(counts)).repeat(counts)
        numbers = np.arange(len(owners)) + (given - counts.cumsum() + counts)[owners]
        weights = np.array(self.weights, float)[owners]
        due = np.divide(numbers + self.phase, weights, out=np.full(len(owners), _LAST), where=weights > 0)
        return owners[np.argsort(due, kind="stable")]

    def _due(self, at: Standing, one: int, usual: float | None = None) -> tuple[float, int]:
        if self.usual_tokens is None:
            amount = at.given[one] + self.phase
        else:
            amount = at.tokens[one] + self.phase * (usual or self.usual_tokens(at))
        return amount / self.weights[one] if self.weights[one] else _LAST, one

    def _at_hand(self, at: Standing, sources: list[Cursor], live: list[int]) -> list[int]:
        """Return the inputs of the next items, up to the first item that is not at hand."""
        weights, counts = self.weights, [0] * len(sources)
        # That item is due by this time, so no input need offer any that are due later.
        until = min((at.given[one] + sources[one].at_hand + 1) / (weights[one] or 1 / _LAST) for one in live)
        for one in live:
            in_time = (
                min(until * weights[one] - at.given[one], _MOST_AT_ONCE) if weights[one] else _MOST_AT_ONCE
            )
            counts[one] = (
                min(sources[one].at_hand, max(int(in_time), 0) + 1) + 1
            )  # and one that may not be there
        owners = self.order(at.given, counts)
        lasts = owners.argsort(kind="stable")[np.cumsum(counts)[live] - 1]
        return owners[: lasts.min()].tolist()  # type: ignore[no-any-return]


class _Standings:
    """The standings within a block. Each is worked out from the one that was asked for before it."""

    def __init__(self, before: Standing, owners: list[int], of_inputs: dict[int, StateAfter]) -> None:
        self._before, self._owners, self._of_inputs = before, owners, of_inputs
        self._passed, self._at = 0, before

    def __call__(self, position: int) -> Standing:
        if position + 1 < self._passed:
            self._passed, self._at = 0, self._before
        if owners := self._owners[self._passed : position + 1]:
            given, states, before = list(self._at.given), list(self._at.states), self._before
            for one in owners:
                given[one] += 1
            for one in set(owners):
                states[one] = self._of_inputs[one](given[one] - before.given[one] - 1)
            self._at = Standing(tuple(given), tuple(states), before.ended, before.tokens, owners[-1])
            self._passed = position + 1
        return self._at


def phase_of_rank(rank: int, world_size: int) -> float:
    """The phase differs by rank, so that a rare source does not reach all ranks at the same step."""
    return (rank + 0.5) / world_size
