"""The tree that runs: each node of a plan, with the operator that gives its items."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

from shardpipes._graph.stage import Effect, Stage
from shardpipes._model.blocks import Blocks, Cursor, in_blocks, last_state, one_by_one
from shardpipes._model.item import State, Stream
from shardpipes._model.state import load_state
from shardpipes._plan.nodes import PlanNode
from shardpipes._runtime.change import Adapter, Change, has_same_options
from shardpipes._runtime.context import Context
from shardpipes._runtime.survey import GIVEN, CannotSurvey, Progress, Survey

T = TypeVar("T")


class Operator(Stage):
    """A stage that runs in the planner, where it takes the items of its inputs in order."""

    gives_blocks = False
    """Whether it defines `blocks` in place of `run`. Any stage may ask its input for either."""
    passes_states_on = False
    """Whether its state is that of its input, although the plan counts it among the stages with one."""

    def run(self, node: Node, context: Context, state: State) -> Stream:
        """Give the items that follow `state`, each with the state after it. `None` stands for the start."""
        raise NotImplementedError

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        """Give the same in blocks, which a stage does if it need not look at its items one by one."""
        raise NotImplementedError

    def length(self, node: Node, context: Context) -> int | None:
        """How many items a whole epoch has, or `None` if that is not known."""
        gives_each_once = node.effect in (Effect.NONE, Effect.PASSES, Effect.WRAPS) and not node.drops
        return node.input.length(context) if gives_each_once else None

    def length_varies_by_lap(self, node: Node, context: Context) -> bool:
        """Whether two laps of a `cycle` downstream may differ in length."""
        return node.is_whole_graph or any(source.length_varies_by_lap(context) for source in node.inputs)

    def first_item(self, node: Node, context: Context) -> int:
        """For a stage that `keeps_first_items`, how many items of its input come ahead of this epoch's."""
        return 0

    def spares_unwanted_items(self, node: Node) -> bool:
        """Whether it may see `Context.unwanted`, because it gives one item for each of its input's."""
        return node.effect in (Effect.NONE, Effect.DELEGATES)

    def without_guessed_length(self, node: Node) -> Node:
        """A stage whose length may be wrong returns a node that has the true length, or none."""
        return node

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        """Pass what each rank has given of this stage's items on to its inputs. See `survey.py`."""
        node.input.survey(ranks, survey)

    def adapter(self, node: Node, earlier: Node, change: Change) -> Adapter:
        """Say how a lane goes on after a change in this stage or ahead of it. See `change.py`."""
        if not has_same_options(earlier, node) or (node.has_state and not self.passes_states_on):
            return change.restart(earlier, node)
        return change.adapter(earlier.input, node.input)

    def check_surveyable(self, node: Node) -> None:
        """Raise if this stage or one ahead of it has no survey, before any work is spent on one."""
        if type(self).survey is Operator.survey and node.effect is not Effect.NONE:
            raise self.cannot_survey(node)
        for source in node.inputs:
            source.stage.check_surveyable(source)

    def cannot_survey(self, node: Node) -> CannotSurvey:
        return CannotSurvey("it cannot tell which samples have been given.", stage=node.label)

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        """Count the items that follow a state, up to a limit. A stage may know a way that reads less."""
        return sum(len(items) for items, _ in Cursor(node.blocks(context, state)).first(limit))

    def skipped(self, node: Node, context: Context, state: State, count: int) -> tuple[State, int]:
        """Return the state after up to `count` more items, and how many there are. Some stages compute it."""
        if node.effect is Effect.NONE and not node.upstream.has_object:
            return node.input.skipped(context, state, count)
        passed = 0
        for block in Cursor(node.blocks(context, state)).first(count):
            state, passed = last_state(block), passed + len(block[0])
        return state, passed


class TracedByRank(Operator):
    """A stage with one input, for which a survey can take each rank by itself."""

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        node.input.survey(
            [own if own.is_complete else self.trace(node, own, survey) for own in ranks], survey
        )

    def trace(self, node: Node, progress: Progress, survey: Survey) -> Progress:
        """Return what one rank has given of the stage's input, from what it has given of its items."""
        raise NotImplementedError


class OneForOne(TracedByRank):
    """A stage whose state is its input's, and which gives at most one item for each, with the same uid."""

    def trace(self, node: Node, progress: Progress, survey: Survey) -> Progress:
        return traced_by_uids(node, node.run, progress) if node.drops else progress

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        if node.drops:
            return super().count_after(node, context, state, limit, survey)
        return node.input.count_after(context, state, limit, survey)

    def skipped(self, node: Node, context: Context, state: State, count: int) -> tuple[State, int]:
        if node.drops or node.upstream.has_object:
            return super().skipped(node, context, state, count)
        return node.input.skipped(context, state, count)


def traced_by_uids(node: Node, run: Callable[[Context, State], Stream], progress: Progress) -> Progress:
    """Run a stage that drops items again, to see which of its input's items the labels are for."""
    context, state, labels, _ = progress
    kept = [item[0] for item, _ in islice(run(context, state), len(labels))]

    def traced() -> Iterator[int]:
        inputs = (item[0] for item, _ in node.input.run(context, state))
        for uid, label in zip(kept, labels, strict=False):
            yield from (GIVEN for _ in iter(inputs.__next__, uid))  # the dropped items are done with
            yield label

    return progress.at(state, list(traced()))


@dataclass(frozen=True, eq=False)
class Node(PlanNode):
    """A node of the plan, together with the operator that runs it."""

    stage: Operator
    has_length: bool = True

    def run(self, context: Context, state: State = None) -> Stream:
        """Give the node's items after `state`, one by one. Operators call this on their inputs."""
        stream = self._started(context, state)
        return one_by_one(stream) if self.stage.gives_blocks else stream

    def blocks(self, context: Context, state: State = None) -> Blocks:
        """Give the same items in blocks."""
        stream = self._started(context, state)
        return stream if self.stage.gives_blocks else in_blocks(stream)

    def _started(self, context: Context, state: State) -> Iterator[Any]:
        context, state = context.with_notes_of(state)
        if context.unwanted and not self.stage.spares_unwanted_items(self):
            context = replace(context, unwanted=0)
        stage, meter = self.stage, context.run.meter
        stream = (stage.blocks if stage.gives_blocks else stage.run)(self, context, state)
        is_timed = self.label and self.effect is not Effect.DELEGATES
        return meter.gauged(self, stream, in_blocks=stage.gives_blocks) if meter and is_timed else stream

    def load_state(self, saved: State, start: T) -> T:
        """The saved state as the named type of `start`, checked. Without a saved state it is `start`."""
        return load_state(saved, start, self.label or self.stage.name, len(self.inputs))

    def length(self, context: Context) -> int | None:
        return self.stage.length(self, context) if self.has_length else None

    def length_varies_by_lap(self, context: Context) -> bool:
        return context.ledger is not None or self.stage.length_varies_by_lap(self, context)

    def survey(self, ranks: list[Progress], survey: Survey) -> None:
        """Note in the survey's ledger what the ranks have given of the node's items."""
        # A complete stream is handed on without being traced, so its state may be that of a later stage.
        plain = [
            Progress(*own.context.with_notes_of(None if own.is_complete else own.state), *own[2:])
            for own in ranks
        ]
        self.stage.survey(self, plain, survey)

    def count_after(self, context: Context, state: State, limit: int, survey: Survey) -> int:
        return self.stage.count_after(self, *context.with_notes_of(state), limit, survey) if limit else 0

    def skipped(self, context: Context, state: State, count: int) -> tuple[State, int]:
        if not count:
            return state, 0
        after, passed = self.stage.skipped(self, *context.with_notes_of(state), count)
        return after if passed else state, passed

    def with_proven_lengths(self) -> Node:
        """The same tree, whose lengths rest neither on a declaration nor on a user's function."""
        return self.transform(lambda node: node.stage.without_guessed_length(node))


def total(lengths: Iterable[int | None]) -> int | None:
    """The sum of some lengths, or `None` if any of them is not known."""
    known = 0
    for length in lengths:
        if length is None:
            return None
        known += length
    return known
