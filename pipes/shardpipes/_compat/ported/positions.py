"""Stages that go by the position of an item in the stream."""

from __future__ import annotations

import builtins
import random
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from shardpipes._compat.ported.expand import Outputs, as_they_are, expand
from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.blocks import Blocks, in_blocks
from shardpipes._model.item import State, Stream
from shardpipes._model.state import ItemsSeen
from shardpipes._model.stream_info import Kind
from shardpipes._order import limit as limits
from shardpipes._order import repeat as repeats
from shardpipes._runtime.compaction import compacted
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._streams.zip import Zipped


def header(source_datapipe: Pipe, limit: int | None = 10) -> Pipe:
    """Keep the first `limit` items on each rank, or all of them if it is `None`."""
    return source_datapipe if limit is None else limits.header(source_datapipe, limit)


def set_length(source_datapipe: Pipe, length: int) -> Pipe:
    """Declare the result of `len`. The items do not change."""
    return limits.with_length(source_datapipe, length)


def cycle(source_datapipe: Pipe, count: int | None = None) -> Pipe:
    """Go through the input `count` times, or for ever."""
    return repeats.cycle(source_datapipe, count)


def repeat(source_datapipe: Pipe, times: int) -> Pipe:
    """Give each item `times` times in a row."""
    times = checks.whole_number("repeat", "times", times, least=1)
    return expand(source_datapipe, "repeat", partial(_repeated, times), times)


def _repeated(times: int, item: Any) -> Outputs:
    return as_they_are([item] * times)


def enumerate(source_datapipe: Pipe, starting_index: int = 0) -> Pipe:
    """Give `(index, item)`, where the index counts this rank's items."""
    return add_stage(source_datapipe, _Enumerate(starting_index), kind=Kind.UNKNOWN, batched=False)


@dataclass
class _Enumerate(Operator):
    first: int
    name = "enumerate"
    behaviour = Behaviour(Effect.WRAPS)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        seen, before = node.load_state(state, ItemsSeen(0, None))
        for position, (item, after) in builtins.enumerate(node.input.run(context, before), seen):
            index = 0, None, None, self.first + position
            yield (item[0], item[1], Zipped, (index, item)), ItemsSeen(position + 1, after)


def add_index(source_datapipe: Pipe, index_name: str = "index") -> Pipe:
    """Put the position of each dict among this rank's items into it, under the key `index_name`."""
    return add_stage(enumerate(source_datapipe), ItemStage("add_index", partial(_with_index, index_name)))


def _with_index(name: str, pair: tuple[int, Any]) -> dict[Any, Any]:
    index, item = pair
    if not isinstance(item, dict):
        raise SampleError(f"it works on dicts, but gets {type(item).__name__}. Use .enumerate().")
    return item | {name: index}


def random_split(
    source_datapipe: Pipe,
    weights: Mapping[Hashable, float],
    seed: int,
    total_length: int | None = None,
    target: Hashable | None = None,
) -> Pipe | list[Pipe]:
    """Divide the items by position into a pipe for each of the `weights`, or return the pipe `target`.

    Each item goes where torchdata sends it for this seed, so a split that a model was trained on is kept.
    """
    if not weights or min(weights.values()) < 0 or not sum(weights.values()) > 0:
        raise GraphError(f"weights must be at least 0, and not all 0: {weights!r}.", stage=_Part.name)
    if target is not None and target not in weights:
        raise GraphError(f"target must be one of {list(weights)}, not {target!r}.", stage=_Part.name)
    try:
        total = len(source_datapipe) if total_length is None else total_length
    except TypeError:
        raise GraphError("the length of its input is unknown. Pass total_length.", stage=_Part.name) from None
    division = _Division(list(weights.values()), seed, checks.whole_number(_Part.name, "total_length", total))
    parts = [add_stage(source_datapipe, _Part(division, number)) for number in range(len(weights))]
    return parts if target is None else parts[list(weights).index(target)]


@dataclass
class _Division:
    weights: list[float]
    seed: int
    total: int

    @cached_property
    def parts(self) -> list[int]:
        """For each position, the number of its part. A part is drawn by the room that it has left."""
        generator, numbers = random.Random(self.seed), range(len(self.weights))
        room, parts = _scaled(self.weights, self.total), []
        for items_left in reversed(range(self.total)):
            [part] = generator.choices(numbers, room)
            parts.append(part)
            room[part] -= 1
            if room[part] < 0 and items_left:
                room = _scaled([max(left, 0) for left in room], items_left)
        return parts


def _scaled(weights: list[float], total: int) -> list[float]:
    return [float(weight) * total / sum(weights) for weight in weights]


@dataclass
class _Part(Operator):
    """Keeps the items of one part of a `random_split`."""

    division: _Division
    number: int
    name = "random_split"
    behaviour = Behaviour(Effect.PASSES, Drops.BY_POSITION)
    divides_by_position = True
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        return compacted(node, in_blocks(self._own_items(node, context, state)))

    def _own_items(self, node: Node, context: Context, state: State) -> Stream:
        seen, before = node.load_state(state, ItemsSeen(0, None))
        parts = self.division.parts
        for position, (item, after) in builtins.enumerate(node.input.run(context, before), seen):
            if position >= len(parts):
                problem = f"its input has more items than total_length, which is {len(parts)}."
                raise SampleError(problem, stage=node.label)
            if parts[position] == self.number:
                yield item, ItemsSeen(position + 1, after)

    def length(self, node: Node, context: Context) -> int | None:
        inputs = node.input.length(context)
        return self.division.parts[:inputs].count(self.number)

    def without_guessed_length(self, node: Node) -> Node:
        """Where the input has no length, the length rests on `total_length`, which the user has declared."""
        return replace(node, has_length=False)

    def signature(self) -> dict[str, Any]:
        division = self.division
        return {
            "weights": division.weights,
            "seed": division.seed,
            "total_length": division.total,
            "part": self.number,
        }
