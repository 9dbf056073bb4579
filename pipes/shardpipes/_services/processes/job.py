"""What a service's processes are started with."""

from __future__ import annotations

from dataclasses import dataclass

from shardpipes._core.pipe import Pipe
from shardpipes._core.plan import Node
from shardpipes._core.program import Program
from shardpipes._services.tasks import pooled_plan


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

    def compile(self) -> tuple[Node, list[Program]]:
        """The plan, and its programs in the order by which tasks name them."""
        root = pooled_plan(self.pipe)
        return root, [node.program for node in root.walk() if node.program is not None]
