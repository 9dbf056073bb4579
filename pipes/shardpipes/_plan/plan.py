"""From a graph to the tree that runs. Every service runs the same plan."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from shardpipes._graph.stage import Stage, StreamInfo
from shardpipes._model.item import State, Stream
from shardpipes._model.state_notes import take_notes
from shardpipes._model.traversal import inputs_first
from shardpipes._plan.program import ItemStage, Program, Returns, Step
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.run_program import RunProgram

if TYPE_CHECKING:
    from shardpipes._graph.pipe import Pipe


class Gather(Stage):
    """A stage whose items hold lists of input items, untouched: work on them may wait until after it."""

    size: int
    stateless = True
    merges = True
    defers = True


@dataclass(frozen=True, eq=False)
class Node:
    stage: Stage
    inputs: tuple[Node, ...]
    info: StreamInfo
    salt: int = 0
    label: str = ""

    @property
    def input(self) -> Node:
        return self.inputs[0]

    @property
    def defers(self) -> bool:
        own = self.stage.defers
        return any(node.defers for node in self.inputs) if own is None else own

    @property
    def program(self) -> Program | None:
        return self.stage.program if isinstance(self.stage, RunProgram) else None

    @property
    def can_run_twice(self) -> bool:
        return all(node.stage.can_run_twice and not node.stage.is_graph for node in self.walk())

    @cached_property
    def depends_on_functions(self) -> bool:
        return self.stage.depends_on_functions(self)

    def run(self, context: Context, state: State = None) -> Stream:
        context, state = take_notes(context, state)
        if self.stage.merges and context.may_cut:
            context = replace(context, may_cut=False)
        if context.tickets and not self.stage.moves:
            context = replace(context, tickets=False)
        stream, meter = self.stage.run(self, context, state), context.run.meter
        shown = self.program or (self.label and not self.stage.measures)
        return meter.gauged(self, stream) if meter is not None and shown else stream

    def length(self, context: Context) -> int | None:
        return self.stage.length(self, context)

    def length_varies_by_lap(self, context: Context) -> bool:
        return self.stage.length_varies_by_lap(self, context)

    def walk(self) -> Iterator[Node]:
        return inputs_first(self, lambda node: node.inputs)

    def programs(self) -> list[Program]:
        """In the order by which tasks name them."""
        return [node.program for node in self.walk() if node.program is not None]

    def then(self, program: Program) -> Node:
        return Node(RunProgram(program), (self,), self.info)


def plan(pipe: Pipe) -> Node:
    """Fuse neighbouring item stages, and a `batch` between them where no item can be dropped."""
    planned: list[Node] = []
    for part in pipe._walk():
        first_input = len(planned) - len(part._inputs)
        planned[first_input:] = [_planned(part, tuple(planned[first_input:]))]
    return planned[0]


def _planned(pipe: Pipe, inputs: tuple[Node, ...]) -> Node:
    stage = pipe._stage
    node = Node(stage, inputs, pipe._info, pipe._salt, pipe._label)
    program = inputs[0].program if inputs else None
    if isinstance(stage, ItemStage):
        step = Step(stage, pipe._salt, pipe._label)
        # Leading filters stay apart, so that what passes them is still a reference.
        if program is None or (program.selects and stage.returns is not Returns.VERDICT):
            return node.input.then(Program((step,)))
        return node.input.input.then(Program((*program.steps, step), program.each))
    if isinstance(stage, Gather) and program is not None:
        if program.one_to_one:
            return replace(node, inputs=node.input.inputs).then(Program(each=program))
        program.gathered = True
    return node
