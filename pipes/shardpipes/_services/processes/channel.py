"""Messages over a socket."""

from __future__ import annotations

import pickle
import socket
from collections import deque
from typing import Any

_LENGTH = 8


class Channel:
    """Pickled messages in order. Every method raises `EOFError` once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._socket = connection
        self._incoming = bytearray()
        self.unsent = bytearray()
        self.inbox: deque[Any] = deque()

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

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
        # A trainer may have restored SIGPIPE's default, which would kill it.
        flags = getattr(socket, "MSG_NOSIGNAL", 0) | (0 if wait else socket.MSG_DONTWAIT)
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
            data = self._socket.recv(1 << 16)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        incoming = self._incoming
        incoming += data
        while len(incoming) >= (end := _LENGTH + int.from_bytes(incoming[:_LENGTH])):
            self.inbox.append(pickle.loads(incoming[_LENGTH:end]))
            del incoming[:end]
