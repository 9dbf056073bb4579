"""From a pipe to its plan. Each pass is a pure function that returns a new tree of nodes."""

from __future__ import annotations

from typing import NamedTuple

from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._model.stream_info import DeviceStage
from shardpipes._plan.choose import choose_fast_paths
from shardpipes._plan.fuse import fuse
from shardpipes._plan.nodes import PlanNode, nodes_of
from shardpipes._plan.place import IN_PROCESS, Target, place
from shardpipes._plan.program import Program
from shardpipes._plan.split import add_later_splits, choose_splits
from shardpipes._plan.validate import Problem, validate


class Plan(NamedTuple):
    root: PlanNode
    target: Target
    problems: tuple[Problem, ...]
    device_stages: tuple[DeviceStage, ...]
    """The stages that the trainer finishes on a device, after the root has given an item."""

    @property
    def programs(self) -> list[Program]:
        """The programs, in the order by which tasks number them."""
        return [node.program for node in self.root.walk() if node.program is not None]


def make_plan(pipe: Pipe, target: Target = IN_PROCESS) -> Plan:
    """The target decides where the stages run and which fast paths they take, but never which items come."""
    root = nodes_of(pipe)
    problems = tuple(validate(root))
    root = choose_splits(root)
    root = fuse(root)
    root = add_later_splits(root, takes_turns=target.takes_turns)
    root = place(root, target)
    root = choose_fast_paths(root, target)
    return Plan(root, target, problems, tuple(sorted(info_of(pipe).device_stages)))
