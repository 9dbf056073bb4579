"""Reads a graph in the calling thread. A service that has workers appears in the graph as a single stage."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from shardpipes._build.tree import build
from shardpipes._graph.pipe import Pipe
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.item import State, load
from shardpipes._plan.place import Target
from shardpipes._plan.planner import make_plan
from shardpipes._plan.validate import raise_problems
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import with_downloads
from shardpipes._traffic import traffic


def read(pipe: Pipe, context: Context, state: State = None) -> Generator[tuple[Any, State], None, None]:
    """Yield each of the pipe's values together with the state that continues after it."""
    plan = make_plan(pipe, Target(takes_turns=context.turn[1] > 1))
    raise_problems(
        plan.problems,
        world_size=context.world_size,
        is_resized=bool(context.resizes),
        is_earlier=context.is_from_an_earlier_format,
    )
    stream = with_downloads(build(plan.root), context, state)
    counts = traffic.get() if context.run.meter is None else context.run.meter.traffic
    while True:
        token = traffic.set(counts)  # set for each item, as another loader may be read between two items
        try:
            with globals_kept(once_seeded=True):
                pair = next(stream, None)
            if pair is None:
                return
            value, context.run.latest_origin = load(pair[0]), pair[0][1]
        finally:
            traffic.reset(token)
        yield value, pair[1]
