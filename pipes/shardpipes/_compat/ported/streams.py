"""The streams in the `(path, stream)` items of ported pipes."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from torch.utils.data.datapipes.utils.common import StreamWrapper

from shardpipes._errors import SampleError, shown

_BLOCK = 1 << 20


class LazyStream(StreamWrapper):
    """A stream that is opened when it is first used.

    An open file cannot go to another process. This stream goes there as the function that opens it, together
    with its position. A shuffle can also hold any number of these without using up file descriptors.
    """

    closed = close_on_last_child = False
    parent_stream = None
    child_counter = 0
    _file: Any = None

    def __init__(self, open_file: Callable[[], Any], name: str, position: int = 0) -> None:
        self._open_file = open_file
        self._position = position
        self.name = name

    @property
    def file_obj(self) -> Any:
        if self._file is None:
            if self.closed:
                raise ValueError("I/O operation on closed file.")
            self._file = self._open_file()
            if self._position:
                self._file.seek(self._position)
        return self._file

    @file_obj.setter
    def file_obj(self, file: Any) -> None:
        self._file = file

    def read(self, *size: int | None) -> Any:
        return self.file_obj.read(*size)

    def close(self) -> None:
        self.closed = True
        if self._file is not None:
            self._file.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "file_obj":  # a probe for a protocol must not open the file
            raise AttributeError(name)
        return getattr(self.file_obj, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"StreamWrapper<{shown(str(self.name))}>"

    def __reduce__(self) -> tuple[Any, ...]:
        position = self._file.tell() if hasattr(self._file, "tell") and not self.closed else self._position
        return LazyStream, (self._open_file, self.name, position), self.closed

    def __setstate__(self, closed: bool) -> None:
        self.closed = closed


def stream_of_bytes(data: bytes, name: str) -> LazyStream:
    return LazyStream(partial(io.BytesIO, data), name)


def path_and_data(item: Any) -> tuple[Any, Any]:
    """Return the two parts of an item, or raise an error that says how to get such items."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise SampleError(
            f"it works on pairs of a path and a stream, but gets {type(item).__name__}. Put an opener such "
            "as .open_files() before it."
        )
    return item[0], item[1]


def blocks_of(data: Any) -> Iterator[bytes]:
    """Give the bytes of a stream, of bytes or of text, without holding all of a stream in memory."""
    block = data.read(_BLOCK) if hasattr(data, "read") else data
    while len(block):
        yield block.encode() if isinstance(block, str) else block
        block = data.read(_BLOCK) if hasattr(data, "read") else b""
