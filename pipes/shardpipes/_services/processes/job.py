"""What a service's processes are started with."""

from __future__ import annotations

from dataclasses import dataclass

from shardpipes._core.pipe import Pipe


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
