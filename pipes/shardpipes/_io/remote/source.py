"""The base class for the sources of remote bytes, which resumes a download after a fault."""

from __future__ import annotations

import copy
import hashlib
import threading
import zlib
from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import closing
from typing import Any, NamedTuple, SupportsIndex

from shardpipes._errors import ShardError, shown
from shardpipes._io.remote import hosts
from shardpipes._io.remote.retries import Backoff, Transient, keeping_secrets, retrying
from shardpipes._io.urls import Options
from shardpipes._traffic import traffic

Chunks = Generator[bytes, None, None]


HEAD_BYTES = 512
"""This many bytes are fetched from the start of a file to see whether it is compressed."""
_DIGESTED_BYTES = 1 << 20


class Stat(NamedTuple):
    """What a store says about an object before it is read."""

    size: int | None = None
    version: str | None = None
    ranged: bool = False
    """Whether the object can be read from any offset."""
    head: bytes | None = None
    """The object's first bytes, if they came with the response."""


class Source:
    """One version of one remote object.

    A subclass implements `try_stat` and `try_read`. Each makes a single attempt, and raises `Transient` if
    another attempt may succeed. This class does the retrying. Setting `cancel` ends a read with
    `CancelledError`.
    """

    head_bytes = HEAD_BYTES
    """How many bytes `stat` asks for, where it makes a request for bytes at all."""

    def __init__(self, url: str, options: Options, cancel: threading.Event | None = None) -> None:
        self.url = url
        self.options = options
        self.cancel = cancel or threading.Event()
        self._stat: Stat | None = None
        self._digest: str | None = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Leave out `cancel`, so that a copy in any process is not cancelled with the original."""
        state = {name: value for name, value in vars(self).items() if name != "cancel"}
        return type(self), (self.url, self.options), state

    def for_another_machine(self) -> Source:
        """Return the source to send to another machine in place of this one."""
        return self

    @property
    def is_portable(self) -> bool:
        """Whether a pickled copy can be read from in another process, with nothing more to set up there."""
        return False

    @property
    def is_identified_by_version(self) -> bool:
        """Whether any other object with this URL, now or later, would have another size or version."""
        return self.stat.version is not None

    def digest_of_start(self) -> str:
        """Return a hash of the object's first megabyte, which is fetched on first use."""
        if self._digest is None:
            start = b""
            with closing(self.chunks(0, _DIGESTED_BYTES)) as chunks:
                while len(start) < _DIGESTED_BYTES and (chunk := next(chunks, b"")):
                    start += chunk
            self._digest = hashlib.sha256(start[:_DIGESTED_BYTES]).hexdigest()
        return self._digest

    def learn_from(self, other: Source) -> None:
        """Take over what a copy of this source has found out."""
        vars(self).update(vars(other) | {"cancel": self.cancel})

    def try_stat(self) -> Stat:
        """Make one attempt to describe the object."""
        raise NotImplementedError

    def try_read(self, start: int, stop: int | None) -> Chunks:
        """Make one attempt to read a range, and raise if the object no longer matches `stat`.

        An object that is not ranged, or whose size is unknown, is read whole with `try_read(0, None)`.
        """
        raise NotImplementedError

    @property
    def stat(self) -> Stat:
        """The description of the object, which is fetched on first use."""
        if self._stat is None:  # not a cached_property, which has one lock for all objects in Python 3.11
            self._stat = retrying(self.url, self.options, self.try_stat, self.cancel)
        return self._stat

    def note_fallback(self, how: str) -> None:
        """Tell `stats()` that this store is read in a slower way than it could be.

        `how` is the rest of a sentence that starts with the store's name.
        """
        traffic.get().fallbacks |= {f"{hosts.store_name(shown(self.url))} {how}"}

    def with_own_cancel(self) -> Source:
        """Return a copy that can be cancelled independently of this source."""
        return copy.copy(self)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        head, end = self.stat.head, self.stat.size if stop is None else stop
        if head is not None and end is not None and end <= len(head):
            return head[start:end]
        return b"".join(self.chunks(start, stop))

    def chunks(self, start: int = 0, stop: int | None = None) -> Chunks:
        """Yield the bytes from `start` to `stop`, resuming after faults.

        An object that is not ranged, or whose size is unknown, is yielded whole.
        """
        size, backoff = self.stat.size, Backoff(self.url, self.options, self.cancel)
        hosts.note_working(self.url, self.options)  # another process may have fetched `stat`
        with keeping_secrets(self.url, self.options):
            if self.stat.ranged and size is not None:
                yield from self._ranged_chunks(start, size if stop is None else min(stop, size), backoff)
            else:
                yield from self._sequential_chunks(backoff)

    def _ranged_chunks(self, start: int, stop: int, backoff: Backoff) -> Chunks:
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
        """Yield a whole object that can only be read from its start.

        A retry skips the bytes that were already yielded, and checks by their CRC that they are the same.
        """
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
