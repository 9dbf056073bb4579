"""Handing the lanes of a run over to another number of ranks, or to a graph that has changed.

Each new rank starts from the states of the old ranks that had its lanes, so it reads nothing of other lanes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from shardpipes._build.tree import build
from shardpipes._changes.lane_cursors import EVERYTHING, LaneCursor, by_lane, successor
from shardpipes._changes.lanes import LaneReader, Lanes, LanesState, first_state, turns_before
from shardpipes._errors import StateError
from shardpipes._graph.pipe import Pipe, exclusions_of, info_of
from shardpipes._graph.rewrite import without
from shardpipes._graph.stage import BatchStage, ExcludeStage
from shardpipes._loader.on_demand import PositionsOnDemand
from shardpipes._loader.position import LoaderPosition
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.item import State
from shardpipes._model.ledger import Ledger, to_text
from shardpipes._model.state import ItemsSeen, RankPosition
from shardpipes._model.state_notes import take_notes
from shardpipes._order.recent_counts import noted_counts
from shardpipes._plan.lanes import can_deal_lanes_again, keeps_its_lanes, lane_counts
from shardpipes._plan.nodes import PlanNode, SplitMethod, nodes_of
from shardpipes._plan.planner import planned
from shardpipes._runtime.change import Adapter, CannotAdapt, Change, differs
from shardpipes._runtime.context import Run, Trial
from shardpipes._runtime.node import Node
from shardpipes._runtime.survey import Progress, Survey

_MOST_PADDING = 0.02
"""A lane that loses shards is padded for them. For a larger share of the data, all lanes are evened out."""


def named_lanes(pipe: Pipe) -> int:
    """Return the number of lanes that a graph names, or 0."""
    return max(lane_counts(nodes_of(pipe)), default=0)


def can_hand_over(position: LoaderPosition, pipe: Pipe, world_size: int) -> bool:
    root = planned(nodes_of(pipe))
    if not named_lanes(pipe):
        return position.lane_count % world_size == 0 and can_deal_lanes_again(root)
    # If batches may have been dropped, the steps by which a position is behind do not tell the items.
    is_behind = any(at.steps > at.taken for at in position.rank_positions.values())
    return not (is_behind and any(node.program and node.drops for node in _trunk(build(root))))


def started_on(position: LoaderPosition, pipe: Pipe, world_size: int) -> LoaderPosition:
    """Fit a position from which no rank has taken a step. The run keeps its lanes if they divide evenly."""
    lanes = position.lane_count
    is_kept = lanes > world_size and lanes % world_size == 0 and keeps_its_lanes(planned(nodes_of(pipe)))
    return position.on(world_size)._replace(lanes=lanes if is_kept and not named_lanes(pipe) else 0, dealt=())


def batches_after_lanes(graph: PlanNode) -> list[BatchStage]:
    """Return the batch stages that a rank runs on the items of its lanes, from the output backwards."""
    return [node.batch for node in _trunk(build(planned(graph))) if node.batch is not None]


def _trunk(root: Node) -> list[Node]:
    """Return the nodes from the output to the one that deals the lanes, or none if the graph has none."""
    nodes = [root]
    while nodes[-1].inputs and not isinstance(nodes[-1].stage, Lanes):
        nodes.append(nodes[-1].input)
    return nodes if nodes[-1].inputs else []


class _Stop(NamedTuple):
    """Where a rank stood when it handed its lanes over."""

    state: LanesState
    behind: int
    """How many items it had given beyond that state."""


class Handover:
    """The ranks of a position, which was saved with `graph`, and the lanes that they leave to `pipe`."""

    def __init__(self, position: LoaderPosition, graph: PlanNode, pipe: Pipe) -> None:
        self._position, self._pipe = position, pipe
        *self._later, self._node = _trunk(build(planned(graph)))
        self._counters: list[Any] = [node for node in self._later if node.stage.keeps_first_items]
        self._lanes = named_lanes(pipe) or position.lane_count
        context = replace(
            position.context(0, position.world_size, counted=True),
            excluded=position.exclusions.stand_in(exclusions_of(pipe)),
            run=Run(memo={}, trial=Trial("", 0)),
        )
        self._reader = LaneReader(self._node, context, self._lanes)
        self._read_on: dict[int, LanesState] = {}

    def to(
        self, world_size: int, adapter: Adapter | None = None, ledger: Ledger | None = None
    ) -> LoaderPosition:
        """Return the position from which so many ranks go on. The last two arguments are for a change."""
        ledger = ledger or self._position.ledger
        # A stage that counts the steps goes on counting. Otherwise the new ranks count from the handover.
        steps = max(at.steps for at in self._position.rank_positions.values()) if self._counters else 0
        starts = [first_state(rank, world_size, self._lanes) for rank in range(world_size)]

        def position_of(rank: int) -> RankPosition:
            with globals_kept():
                cursors = [self._taken_over(cursor, adapter) for cursor in starts[rank].cursors]
            state: State = LanesState(tuple(cursors), tuple(map(turns_before, cursors)))
            for node in reversed(self._counters):
                state = ItemsSeen(node.stage.first_item(node, self._reader.context) + steps, state)
            return RankPosition(steps, steps, state)

        positions = PositionsOnDemand(world_size, position_of)
        return self._position._replace(
            world_size=world_size,
            lanes=0 if named_lanes(self._pipe) else self._lanes,
            dealt=self._lengths(starts, steps, ledger),
            ledger=ledger,
            rank_positions=positions,
            handed_over=positions,
        )

    def through_change(self, world_size: int, *, may_pad: bool) -> LoaderPosition:
        """Return the position from which the changed graph goes on in the same lanes, or raise."""
        position, root = self._position, build(planned(nodes_of(self._pipe)))
        *_, node = trunk = _trunk(root)
        if _options_but_batches(trunk) != _options_but_batches([*self._later, self._node]):
            raise CannotAdapt
        if not differs(self._node.input, node.input):
            return self.to(world_size)
        has_lost_counts = position.counted and not info_of(self._pipe).counted
        needs_other_lanes = world_size != position.world_size and not (
            named_lanes(self._pipe) or keeps_its_lanes(root)
        )
        if position.resizes or has_lost_counts or needs_other_lanes or self.shares_lanes():
            raise CannotAdapt
        cursors = [cursor for stop in self._stops.values() for cursor in stop.state.cursors]
        change = Change(
            (position.ledger or Ledger()).copy(),
            self._reader.in_lane(cursors[0]),
            [cursor.input_state for cursor in cursors],
            is_behind=any(stop.behind for stop in self._stops.values()),
        )
        adapter = change.adapter(self._node.input, node.input)
        if change.ledger == (position.ledger or Ledger()) and not change.removed_shares:
            return self.to(world_size, adapter)
        # Under a ledger, the laps of shards ahead of a split are listed all at once.
        lists_laps = any(one.split is SplitMethod.CUT_SHARDS and one.upstream.has_laps for one in root.walk())
        if lists_laps or sum(change.removed_shares) > (_MOST_PADDING if may_pad else 0):
            raise CannotAdapt
        change.ledger.follows_a_change = True
        changed = self.to(world_size, adapter, change.ledger)
        if change.removed_shares and changed.dealt[0] is not None:
            raise CannotAdapt  # each rank must know the lengths of all
        return changed

    def shares_lanes(self) -> bool:
        """Whether any rank goes by the numbers of a lane's items, which excluding a sample would shift."""
        cursors = (cursor for stop in self._stops.values() for cursor in stop.state.cursors)
        return any(cursor.share != EVERYTHING or cursor.horizon > cursor.seen for cursor in cursors)

    def as_ranks(self) -> LoaderPosition:
        """Return the position as that of one rank for each lane, whose steps are single items."""
        available, positions = partial(self._reader.count_after, Survey()), {}
        with globals_kept():
            for stop in self._stops.values():
                for cursor in self._reader.counted_on(*stop, available).cursors:
                    if cursor.ledger:
                        raise self._node.stage.cannot_survey(self._node)
                    rest = successor(cursor.lane, EVERYTHING, [cursor])
                    positions[cursor.lane] = RankPosition(rest.horizon, *rest.position)
        return self._position._replace(world_size=self._lanes, rank_positions=positions, lanes=0, dealt=())

    def _taken_over(self, own: LaneCursor, adapter: Adapter | None) -> LaneCursor:
        """Return the cursor for a share of a lane, from where its old ranks have left that lane."""
        states = map(self._state_at_stop, self._ranks_by_lane[own.lane])
        left = [cursor for state in states for cursor in state.cursors if cursor.lane == own.lane]
        for cursor in left:
            cursor.verify(self._node.input, self._reader.in_lane(cursor))
        cursor = successor(own.lane, own.share, left)
        if adapter is None:
            return cursor
        context = self._reader.in_lane(cursor)
        survey = Survey(noted_counts(cursor.position), lane_ledger=dict(context.lane_ledger))
        state = adapter(Progress(context, cursor.input_state), survey)
        ledger = to_text(survey.lane_ledger) if survey.lane_ledger else ""
        return cursor._replace(position=ItemsSeen(cursor.seen, state), ledger=ledger)

    def _state_at_stop(self, rank: int) -> LanesState:
        """Read the items again that an old rank had given beyond its saved state."""
        (state, behind), then = self._stops[rank], self._position.exclusions
        if behind and then.keys is None and then.digest != exclusions_of(self._pipe).digest:
            raise StateError(
                "The excluded keys have changed, and the state has a rank's position as it was some steps "
                "before it was saved. The earlier keys were too many to save, so load a list of all ranks' "
                "states, or resume with the earlier keys and change them between two epochs."
            )
        if rank not in self._read_on:
            self._read_on[rank] = self._reader.read_on(state, behind)
        return self._read_on[rank]

    @cached_property
    def _ranks_by_lane(self) -> dict[int, list[int]]:
        ranks = defaultdict(list)
        for rank, stop in self._stops.items():
            for cursor in stop.state.cursors:
                ranks[cursor.lane].append(rank)
        return ranks

    @cached_property
    def _stops(self) -> dict[int, _Stop]:
        return {rank: self._stop(rank, at) for rank, at in sorted(self._position.rank_positions.items())}

    def _stop(self, rank: int, at: RankPosition) -> _Stop:
        state, steps_behind, per_step = at.stream, at.steps - at.taken, _items_per_step(self._later)
        if not (self._reader.context.lanes or self._node.stage.signature()):
            only = LaneCursor(rank, EVERYTHING, ItemsSeen(at.taken * per_step, state))
            return _Stop(LanesState((only,), (only.seen,)), steps_behind * per_step)
        for node in self._counters:
            seen, state = node.load_state(take_notes(state)[1], ItemsSeen(0, None))
            steps_behind = node.stage.first_item(node, self._reader.context) + at.steps - seen
        if state is None:
            return _Stop(first_state(rank, self._position.world_size, self._lanes), steps_behind * per_step)
        return _Stop(self._reader.loaded(take_notes(state)[1]), steps_behind * per_step)

    def _lengths(self, starts: list[LanesState], steps: int, ledger: Ledger | None) -> tuple[int | None, ...]:
        """Count each new rank's items. Excluded samples count too, since the keys may change again."""
        root = build(planned(nodes_of(without(self._pipe, lambda stage: isinstance(stage, ExcludeStage)))))
        *later, node = _trunk(root.with_proven_lengths())
        reader = LaneReader(node, replace(self._reader.context, excluded=None, ledger=ledger), self._lanes)

        def available(cursor: LaneCursor, limit: int) -> int:
            return min((reader.length_of(cursor.lane) or 0) - cursor.seen, limit)

        with globals_kept():
            if reader.length_of(0) is None:
                return (None,) * len(starts)
            stops = self._stops.values()
            left = by_lane(cursor for stop in stops for cursor in reader.counted_on(*stop, available).cursors)
            counts = (
                reader.items_left(successor(own.lane, own.share, left[own.lane]) for own in start.cursors)
                for start in starts
            )
            return tuple(None if n is None else steps * _items_per_step(later) + n for n in counts)


def _items_per_step(later: list[Node]) -> int:
    return math.prod(node.batch.size for node in later if node.batch is not None)


def _options_but_batches(nodes: list[Node]) -> list[Any]:
    return [options for node in nodes if node.batch is None and (options := node.stage.signature())]
