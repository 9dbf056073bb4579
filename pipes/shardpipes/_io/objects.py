"""Reads small files whole, and writes files that appear complete or not at all. Files may be remote."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import io
import os
import secrets
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

from shardpipes._errors import ShardError
from shardpipes._io.disk.ownership import open_privately, remove_quietly
from shardpipes._io.remote import filesystems
from shardpipes._io.remote.retries import Denied, Missing
from shardpipes._io.remote.routes import source_of
from shardpipes._io.urls import Options, Shard, is_http, protocol

_SMALL_FILE = 256 << 10
"""A file of up to this size, such as an index, is read with a single request."""
_UPLOAD_BYTES_PER_TIMEOUT = 8 << 20
"""An upload's deadline grows by one timeout for every this many bytes."""


def read_if_exists(url: str, options: Options) -> bytes | None:
    """Return the contents of a file, or `None` if it is missing or access to it is denied.

    The two cases are treated alike because S3 answers "denied" for a missing object when the caller may not
    list the bucket.
    """
    try:
        if protocol(url):
            source = source_of(Shard(url, options=options))
            source.head_bytes = _SMALL_FILE
            return source.read()
        with open(url, "rb") as file:
            return file.read()
    except (Missing, Denied, FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except OSError as error:
        raise ShardError(f"cannot be read: {error.strerror}.", url=url) from None


def exists(url: str, options: Options) -> bool:
    if not protocol(url):
        return os.path.lexists(url)
    try:
        filesystems.call(url, options, lambda filesystem, path: filesystem.info(path))
    except Missing:
        return False
    return True


def remove(url: str, options: Options) -> None:
    try:
        if protocol(url):
            filesystems.call(url, options, lambda filesystem, path: filesystem.rm_file(path))
        else:
            os.remove(url)
    except OSError as error:
        raise ShardError(f"cannot be deleted: {error.strerror}.", url=url) from None


def write(url: str, options: Options, data: bytes | Iterable[bytes]) -> None:
    """Write a whole file, replacing any file that has the same name."""
    file = NewFile(url, options, overwrite=True)
    try:
        for piece in [data] if isinstance(data, bytes) else data:
            file.write(piece)
        file.publish()
    finally:
        file.discard()


def remove_drafts(url: str) -> None:
    """Remove the hidden files that killed processes have left of their attempts to write this file."""
    for path in glob.glob(f"{glob.escape(_start_of_drafts(url))}*.partial"):
        with contextlib.suppress(OSError):
            os.remove(path)


def _start_of_drafts(url: str) -> str:
    folder = tempfile.gettempdir() if protocol(url) else os.path.dirname(url)
    name = hashlib.blake2b(ascii(url).encode(), digest_size=8).hexdigest()
    return os.path.join(folder, f".shardpipes-{name}")


class _OwnFile(io.FileIO):
    """A forked child flushes its copy of a buffer when it ends, which would write those bytes twice."""

    writer_pid = 0

    def write(self, data: Any) -> int:
        return super().write(data) if self.writer_pid == os.getpid() else len(data)


class NewFile:
    """A new file, written to a hidden local file that `publish` then renames or uploads."""

    def __init__(self, url: str, options: Options, *, overwrite: bool) -> None:
        if protocol(url) == "pipe" or is_http(url):
            raise ShardError("only files and fsspec stores can be written to, not commands or HTTP.", url=url)
        self._url = url
        self._options = options
        self._overwrite = overwrite
        self._check_overwrite()
        self._path = f"{_start_of_drafts(url)}{secrets.token_hex(8)}.partial"
        try:
            os.makedirs(os.path.dirname(self._path) or ".", exist_ok=True)
            opener = open_privately if protocol(url) else None  # a local file keeps this file's permissions
            self._file = io.BufferedWriter(_OwnFile(self._path, "x", opener=opener), 1 << 20)
        except OSError as error:
            raise self._unwritable(error) from None
        self._remove = weakref.finalize(self, remove_quietly, self._path, os.getpid())
        self.size = 0

    def write(self, data: bytes) -> None:
        self._file.raw.writer_pid = os.getpid()
        try:
            self.size += self._file.write(data)
        except OSError as error:
            raise self._unwritable(error) from None

    def publish(self) -> None:
        """Make the file appear under its own name."""
        try:
            self._file.flush()
            if not protocol(self._url):
                os.fsync(self._file.fileno())
            self._file.close()
            self._check_overwrite()
            if protocol(self._url):
                timeouts = 1 + self.size / _UPLOAD_BYTES_PER_TIMEOUT
                filesystems.call(self._url, self._options, self._upload, timeouts=timeouts)
            else:
                os.replace(self._path, self._url)
        except OSError as error:
            raise self._unwritable(error) from None
        except Missing:
            raise ShardError("cannot be written: its bucket does not exist.", url=self._url) from None
        finally:
            self.discard()

    def discard(self) -> None:
        """Remove the hidden file. This is safe to call after `publish`."""
        with contextlib.suppress(OSError):
            self._file.close()
        self._remove()

    def _upload(self, filesystem: Any, path: str) -> None:
        if filesystem.async_impl:  # object stores show an upload only when it is complete
            filesystem.put_file(self._path, path)
            return
        folder = path.rpartition("/")[0]
        hidden = f"{folder}/{os.path.basename(self._path)}"
        filesystem.makedirs(folder, exist_ok=True)
        filesystem.put_file(self._path, hidden)
        filesystem.mv(hidden, path)

    def _check_overwrite(self) -> None:
        if not self._overwrite and exists(self._url, self._options):
            raise ShardError(
                "it exists. Choose another name, or pass overwrite=True or --overwrite.", url=self._url
            )

    def _unwritable(self, error: OSError) -> ShardError:
        where = f" (its temporary copy in {os.path.dirname(self._path)!r})" if protocol(self._url) else ""
        return ShardError(f"cannot be written{where}: {error.strerror or error}.", url=self._url)
