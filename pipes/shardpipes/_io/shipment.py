"""Replaces the stores of samples with stores that work on a machine which shares no disk with this one."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from shardpipes._errors import ShardError
from shardpipes._io.remote.source import Source
from shardpipes._io.remote_samples import RemoteSample, UnfetchedStore, merge_ranges
from shardpipes._io.stores import ByteRange, Store, read_ranges
from shardpipes._io.thread_pool import concurrently


class Shipment:
    """Prepares the samples of one task to be sent to another machine.

    The other machine downloads the samples of indexed remote shards itself. The bytes of all other samples
    are sent with the task, and `size` is their total.
    """

    def __init__(self, *, carry: bool) -> None:
        """If `carry` is false, no bytes are sent, and a store that would hold them raises `Unfetched`."""
        self.size = 0
        self._carry = carry
        self._downloads = _Downloads()
        self._source_numbers: dict[Source, int] = {}

    def add(self, store: Store, places: Iterable[ByteRange]) -> Store:
        """Return the store from which the other machine can read these places of `store`."""
        try:
            if type(store) is RemoteSample:
                return self._remote_store(store, list(places))
            if not self._carry:
                return UnfetchedStore()
            wanted = list(places)
            self.size += sum([place[1] for place in wanted])
            return _InlineStore(dict(zip(wanted, store.read_fields(wanted), strict=True)))
        except ShardError as error:
            return _InlineStore({}, error.args[0])  # raised when the sample is read

    def _remote_store(self, sample: RemoteSample, places: list[ByteRange]) -> Store:
        """Places that have no checksums are those of documents, many of which share one store."""
        if sample.source not in self._source_numbers:
            self._downloads.wanted.append((sample.source.for_another_machine(), []))
            self._source_numbers[sample.source] = len(self._source_numbers)
        number = self._source_numbers[sample.source]
        ranges = [(max(place[0] - 1, 0), max(sum(place), 1)) for place in places if len(place) == 2]
        self._downloads.wanted[number][1].extend(ranges or sample.ranges)
        return _RemoteStore(self._downloads, number)


class _InlineStore:
    """A store that holds its members in memory, or else the message of the error from reading them."""

    def __init__(self, members: dict[ByteRange, bytes], problem: str | None = None) -> None:
        self._members = members
        self._problem = problem

    def read_fields(self, places: Iterable[ByteRange]) -> list[bytes]:
        if self._problem is not None:
            raise ShardError(self._problem)
        return [self._members[place] for place in places]


class _Downloads:
    """The byte ranges that one task needs from remote shards.

    The first read downloads all of them concurrently. `wanted` lists each source with its ranges, and a
    source's `number` is its position in that list.
    """

    def __init__(self) -> None:
        self.wanted: list[tuple[Source, list[tuple[int, int]]]] = []

    def read(self, number: int, offset: int, size: int) -> bytes:
        starts, bodies = self._responses
        index = bisect_right(starts, (number, offset)) - 1
        if isinstance(body := bodies[index], ShardError):
            raise ShardError(body.args[0])
        _, start = starts[index]
        return body[offset - start :][:size].tobytes()

    @cached_property
    def _responses(self) -> tuple[list[tuple[int, int]], list[memoryview | ShardError]]:
        """The sorted `(number, start)` of each request, and the body or the error that each returned."""
        requests = [
            (number, start, stop)
            for number, (_, ranges) in enumerate(self.wanted)
            for start, stop in merge_ranges(sorted(ranges), [])
        ]
        return [request[:2] for request in requests], concurrently(self._fetch, requests)

    def _fetch(self, request: tuple[int, int, int]) -> memoryview | ShardError:
        number, start, stop = request
        source, _ = self.wanted[number]
        try:
            return memoryview(source.read(start, stop))
        except ShardError as error:
            return error


class _RemoteStore:
    """A store that reads one shard's members from the `_Downloads` of its task."""

    def __init__(self, downloads: _Downloads, number: int) -> None:
        self._downloads = downloads
        self._number = number

    def read_fields(self, places: Iterable[Any]) -> list[bytes]:
        return read_ranges(lambda offset, size: self._downloads.read(self._number, offset, size), places)
