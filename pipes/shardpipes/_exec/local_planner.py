"""Planning inside `next()`, for services whose workers need no planner process."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import replace

from shardpipes._exec.stand_in import StandIn
from shardpipes._graph.pipe import Pipe
from shardpipes._model.item import Item, State
from shardpipes._plan.plan import Node
from shardpipes._plan.program import ItemStage
from shardpipes._stages.runtime.context import Context, Pool


class RunOnPool(StandIn):
    """Stands in for a whole graph, whose programs run on a pool that is made for each pass."""

    def __init__(self, name: str, pipe: Pipe, pool: Callable[[Node], AbstractContextManager[Pool]]) -> None:
        super().__init__(pipe)
        self.name = name
        self._pool = pool
        # Users' iterators run in the calling thread, and are seeded there.
        self.seeded = any(
            part._stage.seeded and not isinstance(part._stage, ItemStage) for part in pipe._walk()
        )

    def run(self, node: Node, context: Context, state: State) -> Generator[tuple[Item, State], None, None]:
        with self._pool(self._root) as pool:
            yield from self._root.run(replace(context, run=replace(context.run, pool=pool)), state)
