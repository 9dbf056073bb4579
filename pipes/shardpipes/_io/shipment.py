"""Stores for a machine that shares no disk with this one."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from shardpipes._errors import ShardError
from shardpipes._io.remote.source import Source
from shardpipes._io.remote_samples import Absent, RemoteSample, merged
from shardpipes._io.stores import Place, Store, read_members
from shardpipes._io.thread_pool import concurrently


class Shipment:
    """For the samples of one task. Indexed remote ones are fetched over there; the others are carried."""

    def __init__(self, *, carry: bool) -> None:
        """Without `carry`, a store that would hold bytes raises `Unfetched` when it is asked for them."""
        self.size = 0
        self._carry = carry
        self._order = _Order()
        self._numbers: dict[Source, int] = {}

    def add(self, store: Store, places: Iterable[Place]) -> Store:
        try:
            if type(store) is RemoteSample:
                return self._ordered(store)
            if not self._carry:
                return Absent()
            wanted = list(places)
            self.size += sum([place[1] for place in wanted])
            return _Carried(dict(zip(wanted, store.members(wanted), strict=True)))
        except ShardError as error:
            return _Carried({}, error.args[0])  # to be raised in its place

    def _ordered(self, sample: RemoteSample) -> Store:
        if sample.source not in self._numbers:
            self._order.wanted.append((sample.source.for_elsewhere(), []))
            self._numbers[sample.source] = len(self._numbers)
        number = self._numbers[sample.source]
        self._order.wanted[number][1].extend(sample.stretches)
        return _Ordered(self._order, number)


class _Carried:
    def __init__(self, members: dict[Place, bytes], problem: str | None = None) -> None:
        self._members = members
        self._problem = problem

    def members(self, places: Iterable[Place]) -> list[bytes]:
        if self._problem is not None:
            raise ShardError(self._problem)
        return [self._members[place] for place in places]


class _Order:
    """All of it is fetched, side by side, when the first bytes are asked for."""

    def __init__(self) -> None:
        self.wanted: list[tuple[Source, list[tuple[int, int]]]] = []

    def read(self, number: int, offset: int, size: int) -> bytes:
        starts, answers = self._arrived
        index = bisect_right(starts, (number, offset)) - 1
        if isinstance(answer := answers[index], ShardError):
            raise ShardError(answer.args[0])
        return answer[offset - starts[index][1] :][:size].tobytes()

    @cached_property
    def _arrived(self) -> tuple[list[tuple[int, int]], list[memoryview | ShardError]]:
        requests = [
            (number, start, stop)
            for number, (_, stretches) in enumerate(self.wanted)
            for start, stop in merged(sorted(stretches), [])
        ]
        return [request[:2] for request in requests], concurrently(self._fetch, requests)

    def _fetch(self, request: tuple[int, int, int]) -> memoryview | ShardError:
        try:
            return memoryview(self.wanted[request[0]][0].read(*request[1:]))
        except ShardError as error:
            return error


class _Ordered:
    def __init__(self, order: _Order, number: int) -> None:
        self._order = order
        self._number = number

    def members(self, places: Iterable[Any]) -> list[bytes]:
        return read_members(lambda offset, size: self._order.read(self._number, offset, size), places)
