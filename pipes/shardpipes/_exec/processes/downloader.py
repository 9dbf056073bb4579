"""The downloader process, which moves the bytes of remote shards into the planner's spool.

Receiving and writing a large sample takes twice the CPU time of planning it, and it would compete with the
planning for the GIL. The planner still decides what is downloaded, and when. For each request, one of its
threads sends a `_Request` with a new socket, on which it then gets a `_Reply` for each file. To cancel a
request, it sends that request's number.
"""

from __future__ import annotations

import contextlib
import itertools
import select
import threading
from collections.abc import Iterator
from typing import NamedTuple

from shardpipes._exec.processes.channel import Channel, FileChannel
from shardpipes._io.disk.spool_files import Written, write_files
from shardpipes._io.remote.source import Source
from shardpipes._traffic import Traffic, traffic

_CANCEL_CHECK_MS = 100


class _Request(NamedTuple):
    number: int
    source: Source
    start: int
    files: list[tuple[str, int]]
    """The path and the capacity of each file."""


class _Reply(NamedTuple):
    written: Written
    traffic: Traffic
    source: Source
    """The downloader's copy, which may have followed a new redirect or signed its URL again."""


class DownloaderClient:
    """The planner's `Delegate`. If the downloader has died, it gives nothing, and the planner downloads."""

    def __init__(self, control: FileChannel) -> None:
        self._control = control
        self._lock = threading.Lock()
        self._numbers = itertools.count()

    def __call__(self, source: Source, start: int, files: list[tuple[str, int]]) -> Iterator[Written]:
        if source.cancel.is_set():
            return
        number, is_cancelled = next(self._numbers), False
        try:
            replies, theirs = Channel.pair()
            with contextlib.closing(replies):
                with contextlib.closing(theirs), self._lock:
                    self._control.send_with_files(_Request(number, source, start, files), [theirs.fileno()])
                poll = select.poll()
                poll.register(replies, select.POLLIN)
                # Even a cancelled request is waited for, since its files must not be reused while it writes.
                for _ in files:
                    while not replies.inbox:
                        if source.cancel.is_set() and not is_cancelled:
                            with self._lock:
                                self._control.send(number)
                            is_cancelled = True
                        if poll.poll(_CANCEL_CHECK_MS):
                            replies.fill()
                    reply: _Reply = replies.receive()
                    traffic.get().add(reply.traffic)
                    source.learn_from(reply.source)
                    yield reply.written
        except Exception:  # it has died, or the options of the source cannot be pickled
            source.note_fallback("is downloaded by the planner, since the downloader process has failed.")


def serve(planner: FileChannel) -> None:
    """Start a thread for each request, until the process is ended. The planner limits their number."""
    running: dict[int, Source] = {}

    def download(request: _Request, replies: Channel) -> None:
        number, source, start, files = request
        chunks = source.chunks(start, start + sum(capacity for _, capacity in files))
        with contextlib.closing(replies), contextlib.suppress(EOFError):
            traffic.set(Traffic())
            for written in write_files(files, chunks):
                replies.send(_Reply(written, traffic.get(), source))
                traffic.set(Traffic())
        del running[number]

    while True:
        message = planner.receive()
        if isinstance(message, _Request):
            running[message.number] = message.source
            arguments = message, Channel.from_fd(planner.files.popleft())
            threading.Thread(target=download, args=arguments, name="shardpipes", daemon=True).start()
        elif (source := running.get(message)) is not None:
            source.cancel.set()
