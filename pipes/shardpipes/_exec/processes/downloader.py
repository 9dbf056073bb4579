"""The downloader process, which moves the bytes of remote shards into the planner's spool.

Receiving and writing a large sample takes twice the CPU time of planning it, and it would compete with the
planning for the GIL. The planner still decides what is downloaded, and when. For each request, one of its
threads sends a `_Request` with a new socket, on which it then gets a `_Reply` for each file. To cancel a
request, it sends that request's number.

If the downloader dies, the planner downloads by itself. One that stalls is killed by the supervisor, because
it might otherwise wake up and write to a file that holds another shard by then.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import select
import threading
from collections.abc import Iterator
from typing import NamedTuple

from shardpipes._exec.processes.channel import Channel, FileChannel
from shardpipes._io.disk.spool_files import Written, write_files
from shardpipes._io.remote.source import Source
from shardpipes._traffic import Traffic, traffic

_CANCEL_CHECK_MS = 100
_BEAT_MS = 100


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


class Pulse:
    """A byte of shared memory, which the downloader sets while it runs and the supervisor clears."""

    def __init__(self, checks: float) -> None:
        """The downloader has stalled once more than `checks` checks in a row have found no beat."""
        self._memory = mmap.mmap(-1, 1)
        self._checks = checks
        self._missed = 0

    def beat(self) -> None:
        self._memory[0] = 1

    def has_stopped(self) -> bool:
        """Make a check. Counting checks, and not seconds, leaves out time in which the job was suspended."""
        self._missed = 0 if self._memory[0] else self._missed + 1
        self._memory[0] = 0
        return self._missed > self._checks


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
            source.note_fallback(
                "is downloaded by the planner, since the downloader process has failed or stalled."
            )


def serve(planner: FileChannel, pulse: Pulse) -> None:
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

    poll = select.poll()
    poll.register(planner, select.POLLIN)
    while True:
        while not planner.inbox:
            pulse.beat()
            if poll.poll(_BEAT_MS):
                planner.fill()
        message = planner.receive()
        if isinstance(message, _Request):
            running[message.number] = message.source
            arguments = message, Channel.from_fd(planner.files.popleft())
            threading.Thread(target=download, args=arguments, name="shardpipes", daemon=True).start()
        elif (source := running.get(message)) is not None:
            source.cancel.set()
