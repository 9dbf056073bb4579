"""Where a remote shard's bytes come from, and getting them all in spite of faults."""

from __future__ import annotations

import copy
import threading
import zlib
from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import closing
from typing import Any, NamedTuple, SupportsIndex

from shardpipes._errors import ShardError, shown
from shardpipes._io.remote import stores
from shardpipes._io.remote.retries import Backoff, Transient, retrying
from shardpipes._io.urls import Options
from shardpipes._traffic import traffic

Chunks = Generator[bytes, None, None]


HEAD_BYTES = 512
"""How much of a file's start is fetched to see whether it is compressed."""


class Stat(NamedTuple):
    size: int | None = None
    version: str | None = None
    ranged: bool = False
    """Can be read from any offset."""
    head: bytes | None = None
    """The first block, where it came with the answer."""


class Source:
    """One version of one object. A subclass makes single tries, and raises `Transient` for another."""

    def __init__(self, url: str, options: Options, cancel: threading.Event | None = None) -> None:
        self.url = url
        self.options = options
        self.cancel = cancel or threading.Event()
        self._stat: Stat | None = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A copy, here or in another process, is not cancelled with this one."""
        state = {name: value for name, value in vars(self).items() if name != "cancel"}
        return type(self), (self.url, self.options), state

    def for_another_machine(self) -> Source:
        """The one to send to another machine."""
        return self

    def try_stat(self) -> Stat:
        raise NotImplementedError

    def try_read(self, start: int, stop: int | None) -> Chunks:
        """Raises if the object no longer fits `stat`. One that is not ranged is asked for all its bytes."""
        raise NotImplementedError

    @property
    def stat(self) -> Stat:
        if self._stat is None:  # not a cached_property, which has one lock for all objects in Python 3.11
            self._stat = retrying(self.url, self.options, self.try_stat, self.cancel)
        return self._stat

    def note_fallback(self, how: str) -> None:
        """Tell `stats()` that this store is read in a slower way than it could be. `how` follows its name."""
        traffic.get().fallbacks |= {f"{shown(stores.store_name(self.url))} {how}"}

    def with_own_cancel(self) -> Source:
        return copy.copy(self)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        return b"".join(self.chunks(start, stop))

    def chunks(self, start: int = 0, stop: int | None = None) -> Chunks:
        size, backoff = self.stat.size, Backoff(self.url, self.options, self.cancel)
        stores.note_working(self.url, self.options)  # `stat` may have come from another process
        if not self.stat.ranged or size is None:
            yield from self._sequential_chunks(backoff)
            return
        stop = size if stop is None else min(stop, size)
        while start < stop:
            if self.cancel.is_set():
                raise CancelledError
            try:
                with closing(self.try_read(start, stop)) as chunks:
                    for chunk in chunks:
                        start += len(chunk)
                        traffic.get().downloaded += len(chunk)
                        yield from backoff.deliver(chunk)
                if start < stop:
                    raise Transient("the answer ended early.")
            except Transient as failure:
                backoff.pause(failure)

    def _sequential_chunks(self, backoff: Backoff) -> Chunks:
        """After a fault, passes over what it has given, and checks that it came the same again."""
        yielded = yielded_crc = 0
        while True:
            seen = seen_crc = 0
            try:
                with closing(self.try_read(0, None)) as chunks:
                    for chunk in chunks:
                        traffic.get().downloaded += len(chunk)
                        if seen < yielded:
                            old, chunk = chunk[: yielded - seen], chunk[yielded - seen :]
                            seen, seen_crc = seen + len(old), zlib.crc32(old, seen_crc)
                            if seen == yielded and seen_crc != yielded_crc:
                                raise _retry_differs()
                        if chunk:
                            seen = yielded = yielded + len(chunk)
                            yielded_crc = zlib.crc32(chunk, yielded_crc)
                            yield from backoff.deliver(chunk)
                if seen < yielded:
                    raise _retry_differs()
                return
            except Transient as failure:
                backoff.pause(failure)


def _retry_differs() -> ShardError:
    return ShardError("it changed: the read failed part way, and a second try gave other bytes.")
