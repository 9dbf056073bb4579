"""The split of shards after a change in which each lane keeps those that it had. See `change.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from shardpipes._model.item import Item
from shardpipes._model.keyed_random import permuted
from shardpipes._model.lane_ledger import LanePart, given_of_files
from shardpipes._model.ledger import Given
from shardpipes._order.shard_line import ShardLine
from shardpipes._runtime.change import Change
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._runtime.survey import GIVEN, Survey


def items_of_lane(shards: Node, context: Context) -> Iterator[Item]:
    """Give the parts that a lane has yet to finish, of those shards that are listed today."""
    listed = context.run.once((shards, context), lambda: {item[0]: item for item, _ in shards.run(context)})
    for part in context.lane_ledger[context.scope()]:
        if part.given is not None and part.uid in listed:
            yield part.item(listed[part.uid])


def parts_of_lane(context: Context, labelled: list[tuple[Item, int]], survey: Survey) -> list[LanePart]:
    """Return all parts that a lane has had, from the labels of those that it was reading."""
    parts = {part[:3]: part for part in context.lane_ledger.get(context.scope(), ())}
    for item, label in labelled:
        part = LanePart.of(item)
        given = None if label == GIVEN else (part.given or Given()) | survey.parts([label])
        parts[part[:3]] = part._replace(given=given)
    return list(parts.values())


def added_shards(earlier: Node, shards: Node, change: Change) -> Callable[[Context, Survey], None]:
    """Return a function that adds a lane's share of the new shards to those that it has not begun."""
    source: Any = next(earlier.walk())
    source.stage.note_change(source, change)
    known = {item[0] for item, _ in earlier.run(change.context)}
    listed = shards.run(replace(change.context, ledger=change.ledger))
    line = ShardLine([item for item, _ in listed if item[0] not in known], change.context.counted)

    def add(context: Context, survey: Survey) -> None:
        assert survey.lane_ledger is not None
        parts = survey.lane_ledger[context.scope()]
        waiting = [part for part in parts if part.given == Given()]
        if added := list(map(LanePart.of, line.share(context.rank, context.world_size))):
            waiting += added
            waiting = permuted(waiting, context.order_seed(0)) if shards.info.shuffled else waiting
        survey.lane_ledger[context.scope()] = [part for part in parts if part.given != Given()] + waiting

    return add


def with_given(context: Context, parts: Iterable[LanePart]) -> Context:
    """Return the context with a ledger that has what all lanes have given of these parts."""
    assert context.ledger is not None
    ledger, record = context.ledger.copy(), context.ledger.sources[context.scope()]
    ledger.sources[context.scope()] = record._replace(given=given_of_files(parts, record.given))
    return replace(context, ledger=ledger)
