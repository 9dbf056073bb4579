"""What the loader asks of a reading service. The methods are those of torchdata 0.9."""

from __future__ import annotations

import abc
import secrets
from collections.abc import Callable

from shardpipes._core.keys import digest
from shardpipes._core.pipe import Pipe
from shardpipes._errors import GraphError


class SeedGenerator:
    """Seeds for a service's own use, a function of the loader's seed and epoch. Stages need none."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        self._shared = digest("shared", secrets.randbits(64) if seed is None else seed)
        self._own = digest("own", self._shared)

    def generate_shared_seed(self) -> int:
        """The next of a sequence that all generators spawned from this one share."""
        self._shared = digest(self._shared)
        return self._shared

    def generate_seed(self) -> int:
        """The next of a sequence that differs for each spawned generator."""
        self._own = digest(self._own)
        return self._own

    def spawn(self, worker_id: int, inplace: bool = False) -> SeedGenerator:
        child = self if inplace else SeedGenerator(0)
        child._shared, child._own = self._shared, digest(self._own, worker_id)
        return child


class ReadingServiceInterface(abc.ABC):
    """Decides where a graph runs. The loader works on a copy of the service that it is given."""

    @abc.abstractmethod
    def initialize(self, datapipe: Pipe) -> Pipe:
        """Called once, before the first item. Returns the pipe that the loader will read instead."""

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: Callable[[Pipe], Pipe] | None = None
    ) -> Callable[[Pipe], Pipe] | None:
        """Called before each pass. May return a function that changes the pipe for that pass."""
        return iter_reset_fn

    def finalize_iteration(self) -> None:  # noqa: B027
        """Called after each pass, however it ended."""

    def finalize(self) -> None:  # noqa: B027
        """Called at shutdown. It may be called again, and on a service that never started."""


class InProcessReadingService(ReadingServiceInterface):
    """Runs the graph inside `next()`, in the calling thread. The default, and the one for a debugger."""

    def initialize(self, datapipe: Pipe) -> Pipe:
        return datapipe


def check_service(service: ReadingServiceInterface) -> ReadingServiceInterface:
    if isinstance(service, type) or not hasattr(service, "initialize"):
        raise GraphError(f"{service!r} is no reading service, such as sp.MultiProcessingReadingService(4).")
    return service
