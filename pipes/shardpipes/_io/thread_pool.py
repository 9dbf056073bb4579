"""A pool of daemon threads for work that mostly waits on I/O."""

from __future__ import annotations

import contextvars
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class ThreadPool:
    """Runs jobs in order of arrival on at most `size` threads, which end when there is nothing to do.

    The threads of a `ThreadPoolExecutor` are joined at exit, so one stalled read would hold up the process.
    """

    def __init__(self, size: int) -> None:
        self._free_slots = size
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.RLock()  # reentrant, because a finalizer may submit a job

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queue a job. It runs in a copy of the caller's context, so it adds to the caller's `traffic`."""
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((future, partial(contextvars.copy_context().run, job)))
        self._start_threads(1)
        return future

    def grow(self, count: int) -> None:
        """Allow `count` more threads."""
        with self._lock:
            self._free_slots += count
        self._start_threads(count)

    def _start_threads(self, limit: int) -> None:
        if sys.is_finalizing():
            return  # an unfinished stream is being collected at exit, when a new thread would never start
        with self._lock:
            starting = min(limit, self._free_slots, len(self._jobs))
            self._free_slots -= starting
        for _ in range(starting):
            threading.Thread(target=self._work, name="shardpipes", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._free_slots += 1
                    return
                job = self._jobs.popleft()
            _run(*job)
            del job


def _run(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


def concurrently(fn: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Call `fn` on each item on a pool of threads, and return the results in order.

    If a call raises, the calls that have not started are cancelled.
    """
    threads = ThreadPool(32)
    futures = [threads.submit(partial(fn, item)) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()
