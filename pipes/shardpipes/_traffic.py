"""Counters of the storage activity of the current pass.

The layers that count and the layers that report share only this module.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class Traffic:
    """The bytes, retries and waits that reading has cost so far."""

    read: int = 0
    """The total size in bytes of the members that were loaded."""
    downloaded: int = 0
    retries: int = 0
    waited: float = 0
    """The seconds for which planning was blocked, waiting for a shard to open or arrive."""
    fallbacks: frozenset[str] = frozenset()
    """This holds one sentence for each store that was read in a slower way than it could be."""

    def add(self, other: Traffic) -> None:
        self.read += other.read
        self.downloaded += other.downloaded
        self.retries += other.retries
        self.waited += other.waited
        self.fallbacks |= other.fallbacks


traffic: ContextVar[Traffic] = ContextVar("traffic", default=Traffic())  # noqa: B039 (the default is unread)
"""The counters that the current context adds to."""
