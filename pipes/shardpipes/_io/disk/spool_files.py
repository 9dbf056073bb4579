"""Writing downloads into the files of the spool. Any process can do this, not only the spool's owner."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardpipes._errors import ShardError
from shardpipes._io.compression import ChunkReader
from shardpipes._io.remote.source import Chunks


class Written(NamedTuple):
    """The number of bytes in a file, and the error that ended the writing there, if any."""

    size: int
    error: Exception | None


def write_file(path: str, capacity: int, chunks: Iterable[bytes | memoryview]) -> Written:
    """Write the chunks, which have at most `capacity` bytes, over what the file may hold already."""
    size = 0
    try:
        with open(path, "r+b" if os.path.exists(path) else "wb", buffering=0) as file:
            for chunk in chunks:
                rest = memoryview(chunk)
                while rest:
                    rest = rest[file.write(rest) :]
                size += len(chunk)
            if size < capacity:
                file.truncate()
    except OSError as error:
        return Written(size, unwritable(os.path.dirname(os.path.dirname(path)), error))
    except Exception as error:
        return Written(size, error.with_traceback(None) if isinstance(error, ShardError) else error)
    return Written(size, None)


def write_files(files: Iterable[tuple[str, int]], chunks: Chunks) -> Iterator[Written]:
    """Fill files, each given by its path and its capacity, one after another from one download.

    After a failure, the later files get the same error.
    """
    stream, error = ChunkReader(chunks), None
    with contextlib.closing(stream):
        for path, capacity in files:
            size, own_error = write_file(path, capacity, stream.take(capacity))
            error = own_error or error
            yield Written(size, error)
        with contextlib.suppress(Exception):
            list(stream.take(1))  # reading to the end lets the connection be reused


def unwritable(root: str, error: OSError) -> ShardError:
    return ShardError(
        f"the spool in {root!r} cannot be written: {error.strerror or error}. Make room, lower "
        "SHARDPIPES_SPOOL_SIZE to what the disk has, or point SHARDPIPES_SPOOL_DIR at another disk."
    )
