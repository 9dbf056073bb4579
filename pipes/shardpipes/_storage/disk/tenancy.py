"""A folder that processes share. Each has a subfolder, which the others remove if it dies."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

from filelock import FileLock, Timeout

_PREFIX = "process-"
_LOCK_SECONDS = 120

# Kept for good, by pid: a fork that collected its parent's lock would release it.
_tenancies: dict[tuple[int, str], Tenancy] = {}


class Tenancy:
    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = tempfile.mkdtemp(prefix=_PREFIX, dir=root)
        os.chmod(self.folder, os.stat(root).st_mode & 0o7777)
        self._pid = os.getpid()
        self._alive = FileLock(os.path.join(self.folder, "alive"), thread_local=False)
        self._alive.acquire()
        atexit.register(self._leave)

    def _leave(self) -> None:
        if os.getpid() == self._pid:
            shutil.rmtree(self.folder, ignore_errors=True)


def tenancy(root: str, mode: int = 0o777) -> Tenancy:
    """This process's own, made on first use, and again if the folder has been cleared."""
    os.makedirs(root, mode, exist_ok=True)
    key = os.getpid(), root
    with locked(root):
        if key not in _tenancies or not os.path.isdir(_tenancies[key].folder):
            sweep(root)
            _tenancies[key] = Tenancy(root)
        return _tenancies[key]


@contextlib.contextmanager
def locked(root: str) -> Iterator[None]:
    """Excludes other processes and other threads."""
    with FileLock(os.path.join(root, "lock")).acquire(_LOCK_SECONDS, poll_interval=0.001):
        yield


def folders(root: str) -> list[str]:
    return [os.path.join(root, name) for name in os.listdir(root) if name.startswith(_PREFIX)]


def sweep(root: str) -> None:
    """Remove what dead processes have left. The caller holds the lock."""
    for folder in folders(root):
        alive = os.path.join(folder, "alive")
        # A cache may be in a folder with other things, so the name alone is not enough.
        if os.path.exists(alive):
            with contextlib.suppress(Timeout, OSError), FileLock(alive).acquire(0):
                shutil.rmtree(folder, ignore_errors=True)


def remove_quietly(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.remove(path)
