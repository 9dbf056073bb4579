"""The stage that runs a program. It owns the state and the failure counts of all item stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardpipes._core.context import Context
from shardpipes._core.fetching import fetched
from shardpipes._core.item import State, Stream, view
from shardpipes._core.metering import Meter
from shardpipes._core.program import Program, Results
from shardpipes._core.skipping import Drought, Tally
from shardpipes._core.stage import Stage
from shardpipes._errors import SampleError, Unfetched

if TYPE_CHECKING:
    from shardpipes._core.plan import Node


@dataclass
class Apply(Stage):
    """Its state is its input's. Where one input gives several items, it adds how many are out.

    So a state does not show how stages were fused, nor how a service cut the work into tasks.
    """

    program: Program
    name = "apply"

    def __post_init__(self) -> None:
        self.defers = None if self.program.selects else False
        self.stateless = not self.program.fans_out

    def run(self, node: Node, context: Context, state: State) -> Stream:
        program, run = self.program, context.run
        before, given = state if program.fans_out and state is not None else (state, 0)
        lazy = program.selects and node.flow.remote
        results = (self._lazily if lazy else self._results)(node, context, before)
        tallies = {
            index: Tally(step.stage.skip, run) for index, step in enumerate(program.steps) if step.stage.skip
        }
        drought = Drought(run, patience=20_000)
        for outputs, trials, error, after in results:
            for index, failure in trials:
                tallies[index].record(failure)
            if program.fans_out:
                for count, item in enumerate(outputs[given:], given + 1):
                    yield item, (after, 0) if count == len(outputs) and error is None else (before, count)
                before, given = after, 0
            elif outputs:
                yield outputs[0], after
            if error is not None:
                raise error
            if outputs:
                drought.misses = 0
            elif node.flow.endless and drought.hopeless():
                raise SampleError(
                    f"nothing passed in {drought.misses} items of an endless stream, which is many laps "
                    f"of the data. Check what is being dropped.{_fields_seen(node.input, context)}",
                    stage=program.label,
                )
        if state is None:
            for tally in tallies.values():
                tally.check_some_passed()

    def length(self, node: Node, context: Context) -> int | None:
        return node.input.length(context) if self.program.one_to_one else None

    def _results(self, node: Node, context: Context, state: State, *, fetch: bool = True) -> Results:
        pool, key = context.run.pool, context.item_key()
        fetch = fetch and not (pool is not None and pool.downloads)
        source = fetched(node.input, context, state) if fetch else node.input.run(context, state)
        meter = context.run.meter or Meter()
        if pool is None:
            return self.program.results(key, source, meter.clock(self.program))
        return pool.results(self.program, key, source, meter)

    def _lazily(self, node: Node, context: Context, state: State) -> Results:
        """A filter of keys needs no download. One that asks for bytes goes on from there with them."""
        for result in self._results(node, context, state, fetch=False):
            if isinstance(result[2], Unfetched):
                break
            state = result[3]
            yield result
        else:
            return
        yield from self._results(node, context, state)


def _fields_seen(source: Node, context: Context) -> str:
    first = view(next(source.run(context))[0])
    return f" The first item has the fields {list(first)}." if isinstance(first, Mapping) else ""
