"""The pass that finds what cannot be right about a graph as a whole.

A mistake that shows in a single stage, such as a wrong argument, has been refused when that stage was added.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from shardpipes._errors import GraphError, PipeError, StateError
from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.stage import Drops, Effect, ExcludeStage, ReplicateStage, SplitStage
from shardpipes._model.keys import Files
from shardpipes._plan.lanes import lane_counts, stage_after_last_batch
from shardpipes._plan.nodes import PlanNode, nodes_of


class When(enum.Enum):
    """The runs in which a problem arises. The values are for `explain`."""

    ALWAYS = "In every run"
    ON_SEVERAL_RANKS = "On several ranks"
    AFTER_A_RESIZE = "When an epoch is resumed on another number of ranks"


class Problem(NamedTuple):
    when: When
    stage: str
    message: str
    error: type[PipeError] = GraphError
    was_allowed: bool = False
    """Whether an earlier release ran such a graph. An epoch that it began may still be finished."""


def validate(root: PlanNode) -> Iterator[Problem]:
    yield from _unsplit_branches(root)
    yield from _stages_after_the_workers(root)
    yield from _state_after_carrying(root)
    yield from _frozen_shuffles(root)
    yield from _keys_that_cannot_match(root)
    if len(counts := lane_counts(root)) > 1:
        message = f"a graph has one number of lanes, and its splits name {sorted(counts)}."
        yield Problem(When.ALWAYS, "sharding_filter", message)
    for node in root.walk():
        yield from _second_split(node)
        yield from _schedule_that_restarts(node)
        yield from _parts_that_overlap(node)
        if node.stage.stands_for is not None:
            yield from validate(nodes_of(node.stage.stands_for))


def batches_within_lanes(plan: PlanNode) -> Iterator[Problem]:
    if lane_counts(plan) and (stage := stage_after_last_batch(plan)) is not None:
        message = (
            "it follows the last batch, so each lane would make batches of its own, and the global batches "
            "would depend on the number of ranks. Put it ahead of the batch, or leave out lanes."
        )
        yield Problem(When.ALWAYS, stage.label, message)


def raise_problems(
    problems: Iterable[Problem], *, world_size: int, is_resized: bool, is_earlier: bool
) -> None:
    """Raise for the first problem that arises in this run. `is_earlier` is for an earlier release's epoch."""
    arises = {When.ALWAYS: True, When.ON_SEVERAL_RANKS: world_size > 1, When.AFTER_A_RESIZE: is_resized}
    for problem in problems:
        if arises[problem.when] and not (is_earlier and problem.was_allowed):
            raise problem.error(problem.message, stage=problem.stage)


def refuse_unsplit(pipe: Pipe) -> None:
    """Raise if all ranks would get the same items. A loop of the user's may do that, but no loader."""
    if not is_divided(nodes_of(pipe)):
        raise GraphError(
            "The graph has no sharding_filter, so every rank would read all the data. Add "
            ".sharding_filter(). If that is meant, or you have divided the data yourself, add .replicate()."
        )


def is_divided(root: PlanNode) -> bool:
    """Whether some part of a graph differs between the ranks, or says that it should not."""
    return root.info.differs_by_rank or any(
        _ends_the_search(node)
        or (node.stage.stands_for is not None and is_divided(nodes_of(node.stage.stands_for)))
        for node in root.walk()
    )


def _ends_the_search(node: PlanNode) -> bool:
    stage = node.stage
    return (
        isinstance(stage, SplitStage | ReplicateStage)
        or stage.seed_of_draws is not None
        or Drops.BY_RANK in node.drops
    )


def _unsplit_branches(root: PlanNode) -> Iterator[Problem]:
    """Find each place where a branch that is split among the ranks meets one that is not."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if _ends_the_search(node):
            continue
        waiting += node.inputs
        streams = node.inputs[: node.stage.streamed_inputs]
        divided = list(map(is_divided, streams)) if len(streams) > 1 else []
        if any(divided) and not all(divided):
            message = (
                f"its input number {divided.index(False) + 1} is not split among the ranks, so every rank "
                "would read all of it. Add .sharding_filter() to that input, or split once, after "
                f"{node.stage.name}. If that is meant, add .replicate() to it."
            )
            yield Problem(When.ON_SEVERAL_RANKS, node.label, message, was_allowed=True)


def _keys_that_cannot_match(root: PlanNode) -> Iterator[Problem]:
    """Several branches may exclude the same keys, of which each must then name a sample in just one."""
    by_keys: defaultdict[int, dict[ExcludeStage, str]] = defaultdict(dict)
    for node in root.walk():
        if isinstance(node.stage, ExcludeStage):
            by_keys[node.stage.digest][node.stage] = node.label
    for stages in by_keys.values():
        (first, label), *others = stages.items()
        objections = first.objections if not others else _objections_in_all(first.keys, tuple(stages))
        if objections:
            key = min(objections)
            more = (
                f" Such keys are {len(objections):,} of {len(first.keys):,}." if len(objections) > 1 else ""
            )
            yield Problem(When.ALWAYS, label, f"the key {key!r} {objections[key]}.{more}", was_allowed=True)


@lru_cache(maxsize=4)
def _objections_in_all(keys: frozenset[str], stages: tuple[ExcludeStage, ...]) -> dict[str, str]:
    return Files.together(stage.read for stage in stages).objections_to(keys)


def _frozen_shuffles(root: PlanNode) -> Iterator[Problem]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node.stage.keeps_first_epoch and node.info.shuffled:
            message = (
                "it keeps the order that the shuffle ahead of it has in epoch 0, so all epochs would be the "
                "same. Shuffle after it, or build a named graph with train=False."
            )
            yield Problem(When.ALWAYS, node.label, message, was_allowed=True)
        elif not node.stage.reorders:
            waiting += node.inputs


def _parts_that_overlap(node: PlanNode) -> Iterator[Problem]:
    if not node.stage.divides_by_position:
        return
    message = "it goes by position, and {}, so its parts would overlap. Put it ahead of that stage."
    if node.info.shuffled:
        cause = "a shuffle ahead of it moves the items in every epoch"
        yield Problem(When.ALWAYS, node.label, message.format(cause), was_allowed=True)
    elif node.info.split:
        cause = "a sharding_filter ahead of it moves the items when the number of ranks changes"
        yield Problem(When.ON_SEVERAL_RANKS, node.label, message.format(cause), was_allowed=True)


def _schedule_that_restarts(node: PlanNode) -> Iterator[Problem]:
    if (
        node.stage.cuts_epochs
        and not node.stage.carries
        and any(n.stage.follows_a_schedule for n in node.walk())
    ):
        message = "it starts each epoch afresh, and so would the Schedule ahead of it. Pass carry=True."
        yield Problem(When.ALWAYS, node.label, message)


def _second_split(node: PlanNode) -> Iterator[Problem]:
    if isinstance(node.stage, SplitStage) and any(Drops.BY_RANK in part.drops for part in node.input.walk()):
        message = (
            "the dataset ahead of it splits itself among the ranks, and a second split would lose data. Pass "
            "nodesplitter=None to a webdataset, and leave out split_dataset_by_node for Hugging Face's."
        )
        yield Problem(When.ON_SEVERAL_RANKS, node.label, message)


def _state_after_carrying(node: PlanNode) -> Iterator[Problem]:
    """An epoch starts from the last state of the one before it, so that must be the state of `with_epoch`."""
    while not (node.stage.returns is Returns.ITEMS if isinstance(node.stage, ItemStage) else node.has_state):
        node = node.input
    if any(part.stage.carries for source in node.inputs for part in source.walk()):
        message = (
            "it follows with_epoch(carry=True), as only stages such as map and batch may. Move it ahead."
        )
        yield Problem(When.ALWAYS, node.label, message)


def _stages_after_the_workers(node: PlanNode) -> Iterator[Problem]:
    """A graph that runs elsewhere is dealt anew there, so later stages must keep its steps and states."""
    if not any(part.is_whole_graph for part in node.walk()):
        return
    while not node.is_whole_graph and node.effect in (Effect.NONE, Effect.COMPUTES) and not node.drops:
        node = node.input
    if not node.is_whole_graph:
        message = (
            "a reading service adds it after the service that has the workers, and such a graph cannot "
            "finish an epoch on another number of ranks. Put that service ahead of the one with the "
            'workers, or load the state with on_resize="restart_epoch".'
        )
        yield Problem(When.AFTER_A_RESIZE, node.label, message, StateError)
