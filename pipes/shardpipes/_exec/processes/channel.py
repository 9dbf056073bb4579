"""Sends pickled messages between processes over a socket."""

from __future__ import annotations

import os
import pickle
import select
import socket
from array import array
from collections import deque
from typing import Any, Self

_HEADER_BYTES = 8
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # a trainer may have restored SIGPIPE's default, which kills


class Channel:
    """One end of a connection that carries pickled messages in order.

    Sending and receiving raise `EOFError` once the other end has gone. The socket never blocks, and all
    waiting is done in `poll`. A blocking socket with `MSG_DONTWAIT` would not do: macOS ignores that flag for
    sends, so two ends that both send would wait for each other.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._incoming = bytearray()
        self.unsent = bytearray()
        self.inbox: deque[Any] = deque()

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    @classmethod
    def from_fd(cls, fd: int) -> Self:
        return cls(socket.socket(fileno=fd))

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Any, *, wait: bool = True) -> None:
        """Send a message. Without `wait`, the bytes that do not fit stay in `unsent` for a later `flush`."""
        self.unsent += _framed(message)
        self.flush(wait=wait)

    def flush(self, *, wait: bool) -> None:
        while self.unsent:
            try:
                del self.unsent[: self._socket.send(self.unsent, _NO_SIGNAL)]
            except BlockingIOError:
                if not wait:
                    return
                self._wait_for_room()
            except ConnectionError:
                raise EOFError from None

    def receive(self) -> Any:
        while not self.inbox:
            self.fill()
        return self.inbox.popleft()

    def fill(self) -> None:
        """Wait for some bytes, and put the messages that they complete in the inbox."""
        data = None
        while data is None:
            try:
                data = self._read()
            except BlockingIOError:
                self._wait(select.POLLIN)
            except ConnectionError:
                raise EOFError from None
        if not data:
            raise EOFError
        incoming = self._incoming
        incoming += data
        while len(incoming) >= (end := _HEADER_BYTES + int.from_bytes(incoming[:_HEADER_BYTES])):
            self.inbox.append(pickle.loads(incoming[_HEADER_BYTES:end]))
            del incoming[:end]

    def _read(self) -> bytes:
        return self._socket.recv(1 << 16)

    def _wait_for_room(self) -> None:
        """Wait until the socket can take more bytes, or has some to read.

        Messages that arrive meanwhile go to the inbox, since the other end may be waiting to send too.
        """
        if self._wait(select.POLLIN | select.POLLOUT) & select.POLLIN:
            self.fill()

    def _wait(self, events: int) -> int:
        poll = select.poll()
        poll.register(self._socket, events)
        [(_, happened)] = poll.poll()
        return happened


class FileChannel(Channel):
    """A channel that can also pass open files."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self.files: deque[int] = deque()
        """The file descriptors that have arrived with messages and have not been taken yet."""

    def send_with_files(self, message: Any, files: list[int]) -> None:
        """Send a message with file descriptors, which the other end finds in its `files`."""
        self.flush(wait=True)
        data = _framed(message)
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", files)
        sent = 0
        while not sent:
            try:
                sent = self._socket.sendmsg([data], [rights], _NO_SIGNAL)
            except BlockingIOError:
                self._wait_for_room()
            except ConnectionError:
                raise EOFError from None
        self.unsent += data[sent:]  # the files have gone with the first bytes
        self.flush(wait=True)

    def _read(self) -> bytes:
        data, files, _, _ = socket.recv_fds(self._socket, 1 << 16, 8)
        for fd in files:
            os.set_inheritable(fd, False)
        self.files += files
        return data


def _framed(message: Any) -> bytes:
    """Return the message's pickle, after a header that gives its length."""
    data = pickle.dumps(message, 5)
    return len(data).to_bytes(_HEADER_BYTES) + data
