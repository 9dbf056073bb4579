"""Messages over a socket."""

from __future__ import annotations

import os
import pickle
import socket
from array import array
from collections import deque
from typing import Any, Self

_LENGTH = 8
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # a trainer may have restored SIGPIPE's default, which kills


class Channel:
    """Pickled messages in order. Every method raises `EOFError` once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._socket = connection
        self._incoming = bytearray()
        self.unsent = bytearray()
        self.inbox: deque[Any] = deque()

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    @classmethod
    def of(cls, fd: int) -> Self:
        return cls(socket.socket(fileno=fd))

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Any, *, wait: bool = True) -> None:
        """Without `wait`, what does not fit stays in `unsent` for a later `flush`."""
        data = pickle.dumps(message, 5)
        self.unsent += len(data).to_bytes(_LENGTH) + data
        self.flush(wait=wait)

    def flush(self, *, wait: bool) -> None:
        flags = _NO_SIGNAL | (0 if wait else socket.MSG_DONTWAIT)
        try:
            while self.unsent:
                del self.unsent[: self._socket.send(self.unsent, flags)]
        except BlockingIOError:
            pass
        except ConnectionError:
            raise EOFError from None

    def receive(self) -> Any:
        while not self.inbox:
            self.fill()
        return self.inbox.popleft()

    def fill(self) -> None:
        """Wait for some bytes, and put the messages that they complete in the inbox."""
        try:
            data = self._read()
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        incoming = self._incoming
        incoming += data
        while len(incoming) >= (end := _LENGTH + int.from_bytes(incoming[:_LENGTH])):
            self.inbox.append(pickle.loads(incoming[_LENGTH:end]))
            del incoming[:end]

    def _read(self) -> bytes:
        return self._socket.recv(1 << 16)


class Control(Channel):
    """A channel that can also pass open files."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self.files: deque[int] = deque()
        """Those that have come with the messages so far."""

    def send_with(self, message: Any, files: list[int]) -> None:
        data = pickle.dumps(message, 5)
        try:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", files)
            self._socket.sendmsg([len(data).to_bytes(_LENGTH), data], [rights], _NO_SIGNAL)
        except ConnectionError:
            raise EOFError from None

    def _read(self) -> bytes:
        data, files, _, _ = socket.recv_fds(self._socket, 1 << 16, 8)
        for fd in files:
            os.set_inheritable(fd, False)
        self.files += files
        return data
