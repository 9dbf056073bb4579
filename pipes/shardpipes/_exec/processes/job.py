"""The settings that a service's processes start with, and the descriptions of a pass that they are sent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from shardpipes._exec.services.interface import Hooks
from shardpipes._graph.pipe import Pipe
from shardpipes._model.item import State
from shardpipes._plan.nodes import Site
from shardpipes._plan.place import Target
from shardpipes._runtime.context import Context

IN_PROCESSES = Target(Site.PLANNER, Site.WORKER)


@dataclass(frozen=True)
class Job:
    """The graph, and the checked options of the `MultiProcessingReadingService` that runs it."""

    pipe: Pipe
    workers: int
    worker_prefetch: int
    main_prefetch: int
    prefetch_bytes: int
    stall_timeout: float
    planner_cpus: set[int]
    worker_cpus: list[set[int]]
    hooks: Hooks


class PassRequest(NamedTuple):
    """The trainer's request to start a pass or, if it has no context, to end the present one."""

    number: int
    context: Context | None = None
    state: State = None
    needs_origins: bool = False


class PassInfo(NamedTuple):
    """What a worker is told about the pass that a task belongs to."""

    number: int
    seed: int
    rank: int
