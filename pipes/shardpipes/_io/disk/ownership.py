"""Lets processes share a folder. Each process has a subfolder, which the others remove if it dies."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator

from filelock import FileLock, Timeout

_PREFIX = "process-"
_LOCK_SECONDS = 120
_ABANDONED_AFTER_SECONDS = 24 * 3600

# The keys are `(pid, root)`. Entries are never removed, because a forked child that garbage-collected its
# parent's lock would release the lock.
_owned_folders: dict[tuple[int, str], OwnedFolder] = {}


class OwnedFolder:
    """This process's subfolder of `root`. A lock on its file `alive` shows that the process is running."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = tempfile.mkdtemp(prefix=_host_prefix(), dir=root)
        self._pid = os.getpid()
        self._alive_lock = FileLock(os.path.join(self.folder, "alive"), thread_local=False)
        self._alive_lock.acquire()
        atexit.register(self._remove_at_exit)

    def _remove_at_exit(self) -> None:
        if os.getpid() == self._pid:
            shutil.rmtree(self.folder, ignore_errors=True)


def own_folder(root: str) -> OwnedFolder:
    """Return this process's subfolder of `root`. It is created on first use, and again if it was deleted.

    Other users cannot enter it, nor `root` if this call creates that.
    """
    os.makedirs(root, 0o700, exist_ok=True)
    key = os.getpid(), root
    with locked(root):
        if key not in _owned_folders or not os.path.isdir(_owned_folders[key].folder):
            remove_abandoned(root)
            _owned_folders[key] = OwnedFolder(root)
        return _owned_folders[key]


@contextlib.contextmanager
def locked(root: str) -> Iterator[None]:
    """Hold the lock of a shared folder, which excludes other processes and other threads."""
    with FileLock(os.path.join(root, "lock")).acquire(_LOCK_SECONDS, poll_interval=0.001):
        yield


def folders_of_this_host(root: str) -> list[str]:
    """Return the subfolders that belong to this host's processes."""
    return _subfolders(root, _host_prefix())


def folders_of_all_hosts(root: str) -> list[str]:
    return _subfolders(root, _PREFIX)


def remove_abandoned(root: str) -> None:
    """Remove the subfolders that dead processes have left. The caller must hold the lock of `root`.

    A free `alive` lock shows that a process of this host has died. It says nothing about other hosts, because
    Lustre with `localflock` and NFS with `nolock` keep each host's locks apart. Another host's folder is
    therefore removed only if, in addition, nothing in it has changed for a day.
    """
    for folder in folders_of_all_hosts(root):
        alive = os.path.join(folder, "alive")
        # A cache may be in a folder with other things, so the name alone is not enough.
        if os.path.exists(alive):
            with contextlib.suppress(Timeout, OSError):
                if os.path.basename(folder).startswith(_host_prefix()) or _is_long_unused(folder):
                    with FileLock(alive).acquire(0):
                        shutil.rmtree(folder, ignore_errors=True)


def _host_prefix() -> str:
    host = hashlib.blake2b(os.fsencode(socket.gethostname()), digest_size=6).hexdigest()
    return f"{_PREFIX}{host}-"


def _subfolders(root: str, prefix: str) -> list[str]:
    return [os.path.join(root, name) for name in os.listdir(root) if name.startswith(prefix)]


def _is_long_unused(folder: str) -> bool:
    paths = [folder, *(os.path.join(folder, name) for name in os.listdir(folder))]
    return all(time.time() - os.path.getmtime(path) > _ABANDONED_AFTER_SECONDS for path in paths)


def belongs_to_another_user(path: str) -> bool:
    return hasattr(os, "getuid") and os.path.lexists(path) and os.lstat(path).st_uid != os.getuid()


def open_privately(path: str, flags: int) -> int:
    """An `opener` for `open`, whose new files no other user can read."""
    return os.open(path, flags, 0o600)


def remove_quietly(path: str, owner_pid: int) -> None:
    """Remove a file and ignore any failure. In a forked child of the owner, do nothing."""
    if os.getpid() == owner_pid:
        with contextlib.suppress(OSError):
            os.remove(path)
