"""Bringing the state of one lane up to date after a change, without looking at any other lane's data.

A change goes through the saved graph and today's side by side, from the output to the sources. A branch that
has not changed keeps its state. Some stages can go on from their old state with new options. Any other branch
is *restarted*: a survey works out what the lane has left of its own shards, and the branch begins again on
those. Where that would not do, `CannotAdapt` calls for a ledger of all the lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from shardpipes._graph.stage import Effect
from shardpipes._model.item import State
from shardpipes._model.ledger import Ledger
from shardpipes._plan.nodes import SplitMethod
from shardpipes._runtime.context import Context
from shardpipes._runtime.survey import Progress, Survey

if TYPE_CHECKING:
    from shardpipes._runtime.node import Node

Adapter: TypeAlias = Callable[[Progress, Survey], State]
"""From where a lane stood in a saved node's stream, it gives the state from which today's node goes on."""


class CannotAdapt(Exception):
    """The lanes cannot go on by themselves. All ranks find that alike, since no data is read for it."""


@dataclass(frozen=True)
class Change:
    ledger: Ledger
    """What all lanes must agree on. It starts as a copy of the run's ledger."""
    context: Context
    """That of any one lane, as it was saved."""
    states: Sequence[State]
    """The saved state of each lane, which may be some steps old if `is_behind`."""
    is_behind: bool
    is_endless: bool = False
    """Whether the stream is part of an endless one, so that lanes may have unequal shares of it."""
    may_restart: bool = True
    removed_shares: list[float] = field(default_factory=list)
    """For each restarted branch of a stream that ends, the share of its bytes that has been removed."""

    def adapter(self, earlier: Node, node: Node) -> Adapter:
        if not differs(earlier, node):
            return lambda progress, _: progress.state
        return node.stage.adapter(node, earlier, self)

    def restart(self, earlier: Node, node: Node) -> Adapter:
        """Return an adapter that notes in the survey what a lane has left, and gives no state."""
        if not self.may_restart:
            raise CannotAdapt
        earlier_split, split = _split_of(earlier), _split_of(node)
        earlier.stage.check_surveyable(earlier)
        stage: Any = split.stage
        note_added_shards = stage.shards_added_since(earlier_split, split, self)

        def restarted(progress: Progress, survey: Survey) -> None:
            earlier.survey([progress], survey)
            note_added_shards(progress.context, survey)

        return restarted


def differs(earlier: Node, node: Node) -> bool:
    return list(map(_options, earlier.walk())) != list(map(_options, node.walk()))


def has_same_options(earlier: Node, node: Node) -> bool:
    return _options(earlier) == _options(node)


def _options(node: Node) -> object:
    """A source that has not changed is the same object in both graphs."""
    if not node.inputs:
        return id(node.stage)
    return node.stage.successors, [part.stage.signature() for part in node.fused or (node,)]


def _split_of(branch: Node) -> Node:
    """Return the split of a branch that reads one plain list of shards once."""
    path = [branch]
    while path[-1].inputs:
        path.append(path[-1].input)
    splits = [node for node in path if node.split is SplitMethod.CUT_SHARDS]
    if not splits or not path[-1].stage.datasets or any(node.effect is Effect.RENUMBERS for node in path):
        raise CannotAdapt
    if splits[0].upstream.changes_shards or splits[0].upstream.has_mixture:
        raise CannotAdapt
    return splits[0]
