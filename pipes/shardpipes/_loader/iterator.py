"""The loader's iterator."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import Any

from shardpipes._graph.checks import whole_number


class DataLoader2Iterator(Iterator[Any]):
    """The iterator of one pass, which `limit` and `resume` can cut into parts.

    Each part ends with `StopIteration`, as a whole pass does.
    """

    def __init__(self, items: Generator[Any, None, None], notify_service: Callable[..., None]) -> None:
        self._items = items
        self._notify_service = notify_service
        self._why_ended: str | None = None
        self._limit: int | None = None
        self._given = 0
        self._paused = False

    def __next__(self) -> Any:
        if self._why_ended is not None:
            raise RuntimeError(f"This iterator has ended: {self._why_ended}.")
        if self._paused or self._limit == 0:
            raise StopIteration
        try:
            item = next(self._items)
        except StopIteration:
            raise
        except BaseException as error:
            # Later calls must raise too, since a StopIteration would be taken for the end of the epoch.
            name = type(error).__name__
            self._why_ended = f"it raised {name}. To go on from there, load loader.state_dict()"
            raise
        if self._limit is not None:
            self._given += 1
            if self._given >= self._limit:
                self._pause()
        return item

    def limit(self, num_batches: int | None) -> None:
        """From now on, pause after every `num_batches` items until `resume` is called, or never if `None`."""
        self._limit = None if num_batches is None else whole_number("limit", "num_batches", num_batches)
        self._given = 0
        self._notify_service("_limit", num_batches)

    def resume(self) -> None:
        """Continue after a pause."""
        if self._paused:
            self._paused = False
            self._notify_service("_resume")

    def _pause(self) -> None:
        self._paused, self._given = True, 0
        self._notify_service("_pause")

    def _end(self, reason: str) -> None:
        """Close the pass if it has not finished, so that `next` raises an error that gives this reason."""
        if self._items.gi_frame is not None:  # type: ignore[attr-defined]
            self._why_ended = reason
            self._items.close()
