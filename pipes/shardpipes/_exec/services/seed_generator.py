"""A seed generator with the interface of torchdata's."""

from __future__ import annotations

import secrets

from shardpipes._model.keyed_random import digest


class SeedGenerator:
    """Gives a service seeds that depend on the loader's seed and epoch. Stages do not need it."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Start both sequences anew. `None` draws a seed."""
        self._shared = digest("shared", secrets.randbits(64) if seed is None else seed)
        self._own = digest("own", self._shared)

    def generate_shared_seed(self) -> int:
        """Return the next seed of a sequence that all generators spawned from this one share."""
        self._shared = digest(self._shared)
        return self._shared

    def generate_seed(self) -> int:
        """Return the next seed of a sequence that differs for each spawned generator."""
        self._own = digest(self._own)
        return self._own

    def spawn(self, worker_id: int, inplace: bool = False) -> SeedGenerator:
        """Return a generator for one worker."""
        child = self if inplace else SeedGenerator(0)
        child._shared, child._own = self._shared, digest(self._own, worker_id)
        return child
