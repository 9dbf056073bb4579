"""Runs the ordered part of a plan inside `next()`, for services whose workers need no planner process."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeAlias

from shardpipes._exec.stand_in import StandIn
from shardpipes._graph.pipe import Pipe
from shardpipes._model.item import Item, State
from shardpipes._plan.nodes import Site
from shardpipes._plan.place import Target
from shardpipes._plan.planner import Plan
from shardpipes._runtime.context import Context, Pool
from shardpipes._runtime.node import Node

PoolFactory: TypeAlias = Callable[[Plan], AbstractContextManager[Pool]]


class RunOnPool(StandIn):
    """A stage that stands in for a whole graph, and runs its programs on a new pool in each pass."""

    def __init__(self, name: str, pipe: Pipe, pool: PoolFactory, *, workers_download: bool = False) -> None:
        super().__init__(pipe, Target(Site.TRAINER, Site.WORKER, workers_download))
        self.name = name
        self._pool = pool

    def run(self, node: Node, context: Context, state: State) -> Generator[tuple[Item, State], None, None]:
        with self._pool(self.plan) as pool:
            yield from self._root.run(replace(context, run=replace(context.run, pool=pool)), state)
