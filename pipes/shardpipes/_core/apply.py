"""The stage that runs a program. It owns the state and the failure counts of all item stages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardpipes._core.context import Context
from shardpipes._core.item import State, Stream
from shardpipes._core.program import Program
from shardpipes._core.skipping import Drought, Tally
from shardpipes._core.stage import Stage
from shardpipes._errors import SampleError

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

    def run(self, node: Node, context: Context, state: State) -> Stream:
        program, run, key = self.program, context.run, context.item_key()
        before, given = state if program.fans_out and state is not None else (state, 0)
        source = node.input.run(context, before)
        results = program.results(key, source) if run.pool is None else run.pool.results(program, key, source)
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
                    "of the data. Check what is being dropped.",
                    stage=program.label,
                )
        if state is None:
            for tally in tallies.values():
                tally.check_some_passed()
