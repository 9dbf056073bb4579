"""Handing the lanes of a run over to another number of ranks, or to batches of another size.

Each new rank gets the states of the old ranks that had its lanes, and goes on from those when it starts. So
it reads nothing of any other lane.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from shardpipes._build.tree import build
from shardpipes._changes.lane_cursors import EVERYTHING, LaneCursor, by_lane, successor
from shardpipes._changes.lanes import LaneReader, Lanes, LanesState, Stop, first_state
from shardpipes._graph.pipe import Pipe, exclusions_of
from shardpipes._graph.rewrite import without
from shardpipes._graph.stage import BatchStage, ExcludeStage
from shardpipes._loader.position import LoaderPosition
from shardpipes._loader.resuming.comparison import Comparison
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.item import State
from shardpipes._model.state import ItemsSeen, RankPosition
from shardpipes._model.state_notes import take_notes
from shardpipes._plan.lanes import can_deal_lanes_again, keeps_its_lanes, lane_counts, last_with_state
from shardpipes._plan.nodes import PlanNode, nodes_of
from shardpipes._plan.planner import planned
from shardpipes._runtime.context import Run, Trial
from shardpipes._runtime.node import Node
from shardpipes._runtime.survey import Survey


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


def earlier_options(position: LoaderPosition, comparison: Comparison) -> dict[str, Any] | None:
    """If the lanes can go on from their states after a change, return the options for `Handover.to`."""
    today, options = nodes_of(comparison.pipe), {}
    if not can_hand_over(position, comparison.pipe, position.world_size):
        return None
    batches, last = batches_after_lanes(today), last_with_state(_trunk(build(planned(today)))[-1]).stage
    for node, fields in comparison.changed_nodes.items():
        if any(node.stage is batch for batch in batches):
            continue
        then, now = fields["stage"].signature(), node.stage.signature() or {}
        keys = {key for key in then.keys() | now.keys() if then.get(key) != now.get(key)}
        # Its length must not matter, no record may number its items, and its states must have their notes.
        is_as_saved = node.info.endless and not (position.resizes or position.is_from_an_earlier_format)
        if not (node.stage is last and is_as_saved and keys and keys <= last.changes_in_place):
            return None
        options = {last.changeable[key]: then[key] for key in keys}
    if options and Handover(position, comparison.saved_graph(), comparison.pipe).shares_lanes():
        return None
    return options


def batches_after_lanes(graph: PlanNode) -> list[BatchStage]:
    """Return the batch stages that a rank runs on the items of its lanes, from the output backwards."""
    return [node.batch for node in _trunk(build(planned(graph))) if node.batch is not None]


def _trunk(root: Node) -> list[Node]:
    """Return the nodes from the output to the one that deals the lanes, or none if the graph has none."""
    nodes = [root]
    while nodes[-1].inputs and not isinstance(nodes[-1].stage, Lanes):
        nodes.append(nodes[-1].input)
    return nodes if nodes[-1].inputs else []


class Handover:
    """The ranks of a position, which was saved with `graph`, and the lanes that they leave."""

    def __init__(self, position: LoaderPosition, graph: PlanNode, pipe: Pipe) -> None:
        self._position, self._pipe = position, pipe
        *later, self._node = _trunk(build(planned(graph)))
        self._items_per_step = math.prod(node.batch.size for node in later if node.batch is not None)
        self._counters: list[Any] = [node for node in later if node.stage.keeps_first_items]
        self._lanes = named_lanes(pipe) or position.lane_count
        self._context = replace(
            position.context(0, position.world_size, counted=True),
            excluded=position.exclusions.stand_in(exclusions_of(pipe)),
            run=Run(memo={}, trial=Trial("", 0)),
        )

    def to(self, world_size: int, options: dict[str, Any] | None = None) -> LoaderPosition:
        """Return the position from which so many ranks go on. `LanesState` explains the `options`."""
        position, (stops, earlier) = self._position, self._stops
        earlier = earlier._replace(options=(options or {}) | earlier.options)
        readers = defaultdict(set)
        for stop in stops:
            for cursor in stop.state.cursors:
                readers[cursor.lane].add(stop.rank)
        # A stage that counts the steps goes on counting. Otherwise the new ranks count from the handover.
        steps = max(at.steps for at in position.rank_positions.values()) if self._counters else 0
        starts, positions = [first_state(rank, world_size, self._lanes) for rank in range(world_size)], {}
        for rank, start in enumerate(starts):
            own = sorted(set().union(*(readers[cursor.lane] for cursor in start.cursors)))
            state: State = earlier._replace(
                cursors=start.cursors, turns=start.turns, stops=tuple(stops[old] for old in own)
            )
            for node in reversed(self._counters):
                state = ItemsSeen(node.stage.first_item(node, self._context) + steps, state)
            positions[rank] = RankPosition(steps, steps, state)
        lanes = 0 if named_lanes(self._pipe) else self._lanes
        dealt = self._lengths(starts, steps)
        position = position._replace(world_size=world_size, lanes=lanes, dealt=dealt)
        return position._replace(rank_positions=positions, handed_over=positions)

    def shares_lanes(self) -> bool:
        """Whether any rank goes by the numbers of a lane's items, which excluding a sample would shift."""
        stops = (*self._own_stops, *self._stops[0])
        cursors = (cursor for stop in stops for cursor in stop.state.cursors)
        return any(cursor.share != EVERYTHING or cursor.horizon > cursor.seen for cursor in cursors)

    def as_ranks(self) -> LoaderPosition:
        """Return the position as that of one rank for each lane, whose steps are single items."""
        reader = LaneReader(self._node, self._context, self._lanes)
        available, positions = partial(reader.count_after, Survey()), {}
        with globals_kept():
            for stop in self._own_stops:
                for cursor in reader.counted_on(stop.state, stop.behind, available).cursors:
                    rest = successor(cursor.lane, EVERYTHING, [cursor])
                    positions[cursor.lane] = RankPosition(rest.horizon, *rest.position)
        return self._position._replace(world_size=self._lanes, rank_positions=positions, lanes=0, dealt=())

    @cached_property
    def _own_stops(self) -> list[Stop]:
        return [self._stop(*pair) for pair in sorted(self._position.rank_positions.items())]

    @cached_property
    def _stops(self) -> tuple[list[Stop], LanesState]:
        """If no rank has given an item since the last handover, this one starts from the same stops.

        They come with a state that says how the graph was up to them.
        """
        own = self._own_stops
        if not all(stop.state.stops and not stop.behind for stop in own):
            return own, LanesState(exclusions=self._position.exclusions)
        earlier = {inner.rank: inner for stop in own for inner in stop.state.stops}
        load = partial(self._node.load_state, start=LanesState())
        stops = [stop._replace(state=load(stop.state)) for _, stop in sorted(earlier.items())]
        return stops, own[0].state

    def _stop(self, rank: int, at: RankPosition) -> Stop:
        state, steps_behind = at.stream, at.steps - at.taken
        context = replace(self._context, rank=rank)
        if not (context.lanes or named_lanes(self._pipe)):
            only = LaneCursor(rank, EVERYTHING, ItemsSeen(at.taken * self._items_per_step, state))
            return Stop(rank, LanesState((only,), (only.seen,)), steps_behind * self._items_per_step)
        for node in self._counters:
            seen, state = node.load_state(take_notes(state)[1], ItemsSeen(0, None))
            steps_behind = node.stage.first_item(node, context) + at.steps - seen
        loaded = LaneReader(self._node, context, self._lanes).loaded(take_notes(state)[1])
        return Stop(rank, loaded, steps_behind * self._items_per_step)

    def _lengths(self, starts: list[LanesState], steps: int) -> tuple[int | None, ...]:
        """Count each new rank's items. Excluded samples count too, since the keys may change again."""
        root = build(planned(nodes_of(without(self._pipe, lambda stage: isinstance(stage, ExcludeStage)))))
        *later, node = _trunk(root.with_proven_lengths())
        reader = LaneReader(node, replace(self._context, excluded=None), self._lanes)

        def available(cursor: LaneCursor, limit: int) -> int:
            return min((reader.length_of(cursor.lane) or 0) - cursor.seen, limit)

        with globals_kept():
            if reader.length_of(0) is None:
                return (None,) * len(starts)
            stops = (stop._replace(state=_without_exclusions(node, stop.state)) for stop in self._stops[0])
            left = by_lane(
                cursor
                for stop in stops
                for cursor in reader.counted_on(stop.state, stop.behind, available).cursors
            )
            given = steps * math.prod(one.batch.size for one in later if one.batch is not None)
            counts = (
                reader.items_left(successor(own.lane, own.share, left[own.lane]) for own in start.cursors)
                for start in starts
            )
            return tuple(None if count is None else given + count for count in counts)


def _without_exclusions(node: Node, saved: State) -> LanesState:
    state = node.load_state(saved, LanesState())
    stops = tuple(stop._replace(state=_without_exclusions(node, stop.state)) for stop in state.stops)
    return LanesState(state.cursors, state.turns, stops)
