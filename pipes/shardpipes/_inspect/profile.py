"""Measuring how fast a pipe can be read, and what limits its speed."""

from __future__ import annotations

from collections import deque
from itertools import islice

from shardpipes._exec.services.distributed import (
    DistributedReadingService,
    SequentialReadingService,
    ranks_of,
)
from shardpipes._exec.services.in_process import InProcessReadingService
from shardpipes._exec.services.interface import ReadingServiceInterface
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, shared_epoch_of
from shardpipes._graph.registry import builtin
from shardpipes._loader.loader import temporary_loader
from shardpipes._loader.profile_view import Profile


@builtin
def profile(
    pipe: Pipe, n: int | None = 100, *, reading_service: ReadingServiceInterface | None = None
) -> Profile:
    """Read the first `n` items at full speed, or a whole epoch if `n` is `None`, and return the statistics.

    The result is what `loader.stats()` would give.

    >>> import time
    >>> sp.from_iterable(range(3)).map(lambda n: time.sleep(0.2)).profile()["bottleneck"]
    'map(<lambda>)'
    """
    if n is None:
        checks.needs_an_end("profile", pipe, "Give it an n.")
    else:
        n = checks.whole_number("profile", "n", n)
    service = reading_service or InProcessReadingService()
    if not ranks_of(service).named:  # this rank must not wait for the others
        rank, world_size = shared_epoch_of(pipe).place
        alone = DistributedReadingService(rank=rank, world_size=world_size, uneven="allow")
        service = SequentialReadingService(alone, service)
    with temporary_loader(pipe, service) as loader:
        deque(islice(loader.new_pass(), n), maxlen=0)
        return Profile(loader.statistics.summary())
