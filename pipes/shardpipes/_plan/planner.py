"""From a pipe to its plan. Each pass is a pure function that returns a new tree of nodes."""

from __future__ import annotations

from typing import NamedTuple

from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.stage import Effect
from shardpipes._model.stream_info import DeviceStage
from shardpipes._plan.choose import choose_fast_paths
from shardpipes._plan.defer import defer_conversions, defer_look_ups, defer_row_checks
from shardpipes._plan.draws import choose_draws
from shardpipes._plan.exclusions import drop_placeholders_late, exclude_early
from shardpipes._plan.fuse import fuse
from shardpipes._plan.nodes import PlanNode, Site, nodes_of
from shardpipes._plan.place import IN_PROCESS, Target, place
from shardpipes._plan.program import Program
from shardpipes._plan.sections import cut_into_sections
from shardpipes._plan.split import add_later_splits, choose_splits
from shardpipes._plan.upstream import sum_up
from shardpipes._plan.users_objects import note_users_objects
from shardpipes._plan.validate import Problem, batches_within_lanes, validate

_WORK_ON_VALUES = Effect.COMPUTES, Effect.REGROUPS, Effect.ITERATES, Effect.OPAQUE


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

    @property
    def skips_without_decoding(self) -> bool:
        """Whether the stream can be taken to any step by moving and filtering references alone."""
        ordering = self.root.input if self.root.program and not self.root.drops else self.root
        return not any(
            node.effect in _WORK_ON_VALUES and not (node.program and node.program.only_filters)
            for node in ordering.walk()
        )


def make_plan(pipe: Pipe, target: Target = IN_PROCESS) -> Plan:
    """The target decides where the stages run and which fast paths they take, but never which items come."""
    root = nodes_of(pipe)
    problems = tuple(validate(root))
    root = planned(root, target)
    return Plan(
        root, target, (*problems, *batches_within_lanes(root)), tuple(sorted(info_of(pipe).device_stages))
    )


def planned(root: PlanNode, target: Target = IN_PROCESS) -> PlanNode:
    """Take a graph as the user wrote it through the passes."""
    root = choose_draws(root)
    root = exclude_early(root)
    root = choose_splits(root)
    root = defer_row_checks(root)
    root = defer_conversions(root)
    root = fuse(root, has_workers=target.programs is Site.WORKER)
    root = cut_into_sections(root)
    root = add_later_splits(root, takes_turns=target.takes_turns)
    root = drop_placeholders_late(root)
    root = defer_look_ups(root)
    root = note_users_objects(root)
    root = place(root, target)
    return sum_up(choose_fast_paths(root))
