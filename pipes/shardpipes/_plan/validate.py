"""The pass that finds what cannot be right about a graph as a whole.

A mistake that shows in a single stage, such as a wrong argument, has been refused when that stage was added.
"""

from __future__ import annotations

import enum
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardpipes._errors import GraphError, PipeError, StateError
from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.stage import Drops, Effect, SplitStage, Stage
from shardpipes._model.keyed_random import digest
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
    error: type[PipeError] | None = None
    """What to raise. Without it the problem is a warning, because the graph may be meant as it is."""


def validate(root: PlanNode) -> Iterator[Problem]:
    yield from _unsplit_branches(root)
    yield from _stages_after_the_workers(root)
    yield from _state_after_carrying(root)
    for node in root.walk():
        yield from _second_split(node)
        yield from _equal_draws(node)
        if node.stage.stands_for is not None:
            yield from validate(nodes_of(node.stage.stands_for))


def report_problems(problems: Iterable[Problem], *, world_size: int, is_resized: bool) -> None:
    """Raise or warn for each problem that arises in this run."""
    arises = {When.ALWAYS: True, When.ON_SEVERAL_RANKS: world_size > 1, When.AFTER_A_RESIZE: is_resized}
    for when, stage, message, error in problems:
        if arises[when] and error is not None:
            raise error(message, stage=stage)
        if arises[when]:
            warnings.warn(f"stage {stage}: {message}", stacklevel=2)


def _unsplit_branches(root: PlanNode) -> Iterator[Problem]:
    """Find each place where a branch that is split among the ranks meets one that is not."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if not node.info.differs_by_rank or node.stage.name in ("sharding_filter", "resample"):
            continue  # all ranks are meant to see the same stream ahead of these two
        waiting += node.inputs
        for number, source in enumerate(node.inputs, 1):
            # An endless input of `zip` supplies something for each item of the others, such as a constant.
            is_companion = node.stage.name == "zip" and source.info.endless
            is_companion |= node.stage.name == "zip_with_iter" and number == 2  # it is a table to look in
            if len(node.inputs) > 1 and not source.info.differs_by_rank and not is_companion:
                message = (
                    f"its input number {number} is not split among the ranks, though another is, so every "
                    "rank reads all of it. Add .sharding_filter() to that input, or split once, after "
                    f"{node.stage.name}."
                )
                yield Problem(When.ON_SEVERAL_RANKS, node.label, message)


def _second_split(node: PlanNode) -> Iterator[Problem]:
    if isinstance(node.stage, SplitStage) and any(Drops.BY_RANK in part.drops for part in node.input.walk()):
        message = (
            "the dataset ahead of it splits itself among the ranks, and a second split would lose data. Pass "
            "nodesplitter=None to a webdataset, and leave out split_dataset_by_node for Hugging Face's."
        )
        yield Problem(When.ON_SEVERAL_RANKS, node.label, message, GraphError)


def _state_after_carrying(node: PlanNode) -> Iterator[Problem]:
    """An epoch starts from the last state of the one before it, so that must be the state of `with_epoch`."""
    while not (node.stage.returns is Returns.ITEMS if isinstance(node.stage, ItemStage) else node.has_state):
        node = node.input
    if any(part.stage.carries for source in node.inputs for part in source.walk()):
        message = (
            "it follows with_epoch(carry=True), as only stages such as map and batch may. Move it ahead."
        )
        yield Problem(When.ALWAYS, node.label, message, GraphError)


def _equal_draws(node: PlanNode) -> Iterator[Problem]:
    """The draws of `resample` do not depend on its branch, and saved states rest on that."""
    earlier: dict[int, Stage] = {}
    for branch in node.inputs if len(node.inputs) > 1 and node.info.resampled else ():
        resamples = [part for part in branch.walk() if part.stage.name == "resample"]
        own = {digest(part.salt, (part.stage.signature() or {})["seed"]): part.stage for part in resamples}
        # `p.zip(p)` is meant to pair equal items.
        if any(
            own[key] is not earlier[key] or node.stage.name != "zip" for key in own.keys() & earlier.keys()
        ):
            message = (
                "two of its inputs resample with the same seed, so they draw the same places in their data. "
                "Give each its own, as in resample(seed=1)."
            )
            yield Problem(When.ALWAYS, node.label, message)
            return
        earlier |= own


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
