"""What a service's processes are started with."""

from __future__ import annotations

from dataclasses import dataclass

from shardpipes._core.pipe import Pipe
from shardpipes._core.plan import Node, plan
from shardpipes._core.program import Program
from shardpipes._core.resizing import resizable


@dataclass(frozen=True)
class Job:
    pipe: Pipe
    workers: int
    worker_prefetch: int
    main_prefetch: int
    prefetch_bytes: int

    def compile(self) -> tuple[Node, list[Program]]:
        """The plan, and its programs in the order by which tasks name them."""
        root = resizable(plan(self.pipe))
        if root.defers:  # reading payloads is work for the workers too
            root = root.then(Program())
        return root, [node.program for node in root.walk() if node.program is not None]
