"""What a service's processes are started with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from shardpipes._exec.services.interface import Hooks
from shardpipes._graph.pipe import Pipe


@dataclass(frozen=True)
class Job:
    pipe: Pipe
    workers: int
    worker_prefetch: int
    main_prefetch: int
    prefetch_bytes: int
    stall_timeout: float
    planner_cpus: set[int]
    worker_cpus: list[set[int]]
    hooks: Hooks


class PassName(NamedTuple):
    """What a worker knows of the pass that a task belongs to."""

    number: int
    seed: int
    rank: int
