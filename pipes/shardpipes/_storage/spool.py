"""Compressed shards, unpacked to temporary files so that they read like plain ones."""

from __future__ import annotations

import contextlib
import gzip
import os
import tempfile
import weakref
import zlib
from collections.abc import Callable

from shardpipes._errors import ShardError
from shardpipes._storage.files import Descriptor, unreadable
from shardpipes._storage.tar import Damage

GZIP_MAGIC = b"\x1f\x8b\x08"


class SpoolFile:
    """Opened for each read: a cached descriptor would keep the disk space of a deleted file."""

    def __init__(self, path: str) -> None:
        self.path = path

    def read(self, offset: int, size: int) -> bytes:
        try:
            return Descriptor(self.path).read(offset, size)
        except OSError as error:
            raise unreadable(error) from error


def unpack(path: str, folder: str | None, check: Callable[[], None]) -> tuple[SpoolFile, Damage | None]:
    """The file goes with the last reference to the result, and holds what came before any damage."""
    if folder is not None:
        os.makedirs(folder, mode=0o700, exist_ok=True)
    fd, name = tempfile.mkstemp(prefix="shardpipes-", suffix=".tar", dir=folder)
    spooled = SpoolFile(name)
    weakref.finalize(spooled, _remove, name, os.getpid())
    with open(fd, "wb", buffering=0) as out, gzip.open(path) as source:
        while True:
            check()
            try:
                chunk = source.read1(1 << 20)
            except EOFError:
                return spooled, Damage(f"the gzip data is cut short after {out.tell()} unpacked bytes.")
            except (gzip.BadGzipFile, zlib.error) as error:
                # A checksum covers the whole stream, so no part of it can be trusted.
                out.truncate(0)
                return spooled, Damage(f"the gzip data is damaged ({error}).")
            if not chunk:
                return spooled, None
            try:
                while chunk:
                    chunk = chunk[out.write(chunk) :]
            except OSError as error:
                raise ShardError(
                    f"cannot be unpacked to {os.path.dirname(name)!r}: {error.strerror}. Make room, lower "
                    "`interleave`, or set TMPDIR to a larger disk."
                ) from error


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
