"""What storage has done for the pass that is being read. The layers that count and report share only this."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class Traffic:
    read: int = 0
    """Bytes of the members that were loaded."""
    downloaded: int = 0
    retries: int = 0
    waited: float = 0
    """Seconds in which the planning stood still for a shard to open or arrive."""
    fallbacks: frozenset[str] = frozenset()
    """A sentence for each store that was read in a slower way than it could be."""

    def add(self, other: Traffic) -> None:
        self.read += other.read
        self.downloaded += other.downloaded
        self.retries += other.retries
        self.waited += other.waited
        self.fallbacks |= other.fallbacks


traffic: ContextVar[Traffic] = ContextVar("traffic", default=Traffic())  # noqa: B039 (nobody reads that one)
