"""A cache of whole shards on a local disk, which evicts the least recently used shard first.

An entry is written in its process's own folder and renamed when it is complete, so a killed process leaves no
half-written entry. A process pins the entries that it reads, and pinned entries are not evicted. Only the
user who downloaded an entry can read it.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import secrets
import shutil
import threading
import time
import weakref
from collections import deque
from itertools import takewhile

from shardpipes._errors import ShardError
from shardpipes._io.disk import ownership
from shardpipes._io.remote.source import Chunks, Source
from shardpipes._io.urls import without_signature

_log = logging.getLogger("shardpipes")
_ENTRY = re.compile(r"[0-9a-f]{32}\.shard")


class Pin:
    """Protects a cache entry from eviction, with a marker file that lasts as long as this object does."""

    def __init__(self, path: str, marker: str) -> None:
        self.path = path
        open(marker, "wb").close()
        weakref.finalize(self, ownership.remove_quietly, marker, os.getpid())


class Cache:
    """A cache folder that processes may share. With no `size`, it uses half of the available space."""

    def __init__(self, folder: str, size: int | None) -> None:
        self._size = size
        self._warned = False
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            if ownership.belongs_to_another_user(os.path.realpath(folder)):  # such as /tmp, which all may use
                folder = os.path.join(folder, f"shardpipes-cache-{os.getuid()}")
            self.folder = folder
            self._own_folder = ownership.own_folder(folder).folder
        except OSError as error:
            raise ShardError(
                f"the cache folder {folder!r} cannot be used: {error.strerror or error}."
            ) from None

    def find(self, source: Source) -> Pin | None:
        """Pin a source's entry and mark it as recently used. Return `None` if there is no entry."""
        name = _file_name(source)
        path = os.path.join(self.folder, name)
        with contextlib.suppress(OSError), ownership.locked(self.folder):
            if source.stat.size in (None, os.stat(path).st_size):
                pin = Pin(path, self._private_path(name, "pin"))
                with contextlib.suppress(PermissionError):
                    os.chmod(path, 0o600)  # earlier releases left their entries open
                    os.utime(path, ns=(time.time_ns(),) * 2)
                return pin
        return None

    def begin(self, source: Source) -> Draft:
        """Start a new entry for a source."""
        name = _file_name(source)
        target = os.path.join(self.folder, name)
        return Draft(self, self._private_path(name, "draft"), target, source.stat.size)

    def fill(self, source: Source) -> None:
        """Download a whole source into the cache, unless it is there already or there is no room for it."""
        if self.find(source) is None:
            draft = self.begin(source)
            with contextlib.closing(draft.copy(source.chunks(), 0)) as chunks:
                deque(takewhile(lambda _: draft.is_wanted, chunks), maxlen=0)
            draft.commit()

    def reserve(self, draft: str, size: int) -> bool:
        """Evict entries until a draft of `size` bytes fits, and claim the space by extending its file.

        Return false if the draft should be given up, because it cannot fit or another reader is writing the
        same entry.
        """
        with ownership.locked(self.folder):
            ownership.remove_abandoned(self.folder)
            private = [
                file for folder in ownership.folders_of_all_hosts(self.folder) for file in _list_files(folder)
            ]
            drafts = [(path, stat) for path, stat in private if path.endswith(".draft") and path != draft]
            files = _list_files(self.folder)
            entries = [(path, stat) for path, stat in files if _ENTRY.fullmatch(os.path.basename(path))]
            if _entry_id(draft) in {_entry_id(path) for path, _ in drafts}:
                return False  # another reader is already writing it
            used = sum(stat.st_size for _, stat in (*entries, *drafts))
            excess = used + size - (self._size or (shutil.disk_usage(self.folder).free + used) // 2)
            pinned = {_entry_id(path) for path, _ in private}
            unused = [(path, stat) for path, stat in entries if _entry_id(path) not in pinned]
            if excess > sum(stat.st_size for _, stat in unused):
                return False
            for path, stat in sorted(unused, key=lambda entry: entry[1].st_mtime_ns):
                if excess > 0:
                    with contextlib.suppress(FileNotFoundError):  # the lock may not hold between hosts
                        os.remove(path)
                    excess -= stat.st_size
            with open(draft, "ab", opener=ownership.open_privately) as file:
                file.truncate(size)
            return True

    def warn(self, error: OSError) -> None:
        """Log that the cache cannot be written, the first time that it happens."""
        if not self._warned:
            self._warned = True
            _log.warning(
                "The cache in %r cannot be written, so reading goes on without it: %s. Lower cache_size.",
                self.folder,
                error.strerror or error,
            )

    def _private_path(self, name: str, kind: str) -> str:
        """Return a new path in this process's own folder for a pin or a draft of the entry `name`."""
        return os.path.join(self._own_folder, f"{name}.{secrets.token_hex(4)}.{kind}")


class Draft:
    """A cache entry that is being downloaded. If the cache has no room for it, it quietly stores nothing."""

    def __init__(self, cache: Cache, path: str, target: str, size: int | None) -> None:
        self._cache = cache
        self._path = path
        self._target = target
        self._expected_size = size
        self._capacity = self._written = 0
        self._lock = threading.Lock()
        self._remove = weakref.finalize(self, ownership.remove_quietly, path, os.getpid())

    @property
    def is_wanted(self) -> bool:
        """Whether it has not been given up."""
        return self._remove.alive

    def copy(self, chunks: Chunks, offset: int) -> Chunks:
        """Yield the chunks, and write them to the draft on the way, starting at `offset`."""
        with contextlib.closing(chunks):
            for chunk in chunks:
                self._write(offset, chunk)
                offset += len(chunk)
                yield chunk
        if self._expected_size is None:  # the end of a stream of unknown size
            self._expected_size = offset

    def commit(self) -> None:
        """Turn the draft into an entry if it is complete, and otherwise remove it."""
        try:
            if self._remove.alive and self._written and self._written == self._expected_size:
                with open(self._path, "r+b") as file:
                    file.truncate(self._written)
                    os.fsync(file.fileno())
                with ownership.locked(self._cache.folder):
                    os.utime(self._path, ns=(time.time_ns(),) * 2)
                    os.replace(self._path, self._target)
        except OSError as error:
            self._cache.warn(error)
        self._remove()

    def discard(self) -> None:
        with self._lock:
            self._remove()

    def _write(self, offset: int, chunk: bytes) -> None:
        end = offset + len(chunk)
        with self._lock:
            try:
                if self._remove.alive and end > self._capacity:
                    self._capacity = max(self._expected_size or end * 9 // 8, end)
                    if not self._cache.reserve(self._path, self._capacity):
                        self._remove()
                if self._remove.alive:
                    with open(self._path, "r+b") as file:
                        file.seek(offset)
                        self._written += file.write(chunk)
            except OSError as error:
                self._cache.warn(error)
                self._remove()


def _file_name(source: Source) -> str:
    """Return the file name of a source's entry.

    The name depends on the object's size and version, so the entry of a replaced object is never found.
    Where those may not tell two objects apart, it depends on their first bytes too.
    """
    unsigned = without_signature(source.url)
    parts: tuple[object, ...] = unsigned, source.stat.size, source.stat.version
    if not source.is_identified_by_version:
        parts += (source.digest_of_start(),)
    elif unsigned != source.url:  # the token may be all that differs, as shards often agree in size and time
        parts += (source.stat.head or source.url,)
    identity = ascii(parts).encode()
    return f"{hashlib.blake2b(identity, digest_size=16).hexdigest()}.shard"


def _entry_id(path: str) -> str:
    """Return the hash that starts the file names of an entry and of its pins and drafts."""
    return os.path.basename(path).partition(".")[0]


def _list_files(folder: str) -> list[tuple[str, os.stat_result]]:
    """Return the path and the status of each file in a folder, skipping any that vanish meanwhile."""
    files = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                files.append((entry.path, entry.stat()))
    return files
