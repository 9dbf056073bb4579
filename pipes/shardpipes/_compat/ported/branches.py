"""Stages that make several pipes of one. Each of those reads the input for itself, so none buffers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.pipe import Pipe, add_stage, pipes_in, stage_of
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._model.item import State, Stream
from shardpipes._order import limit
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator


@dataclass(eq=False)
class _Round:
    """The seed of the latest pass over the input of some branches, and who has read that pass."""

    seed: int | None = None
    readers: set[frozenset[_Shared]] = field(default_factory=set)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Round, ()


def seed_shared_by_branches(pipe: Pipe, new_seed: int) -> int:
    """Return the seed for a pass over a bare pipe, which is that of its sibling branches' latest pass.

    So `zip(images, labels)` pairs the right items. A branch that is read again begins a new round.
    """
    branches = _branches_in(pipe)
    reader, rounds = frozenset(branches), [branch.round for branch in branches]
    is_read_again = any(reader in one.readers for one in rounds)
    under_way = [one.seed for one in rounds if one.seed is not None and not is_read_again]
    seed = under_way[0] if under_way else new_seed
    for one in set(rounds):
        earlier_readers = one.readers if under_way and one.seed == seed else set()
        one.seed, one.readers = seed, earlier_readers | {reader}
    return seed


def _branches(inputs: Iterable[Pipe]) -> list[Pipe]:
    """The branches of a branch belong to its rounds, since they must agree with its siblings too."""
    pipes = list(inputs)
    shared_round = next((branch.round for branch in _branches_in(pipes[0])), _Round())
    return [add_stage(pipe, _Shared(shared_round)) for pipe in pipes]


def _branches_in(pipe: Pipe) -> list[_Shared]:
    return [stage for stage in map(stage_of, pipes_in(pipe)) if isinstance(stage, _Shared)]


@dataclass(eq=False)
class _Shared(Operator):
    """Gives the same random draws in every branch, where the inputs of a `zip` would each get their own."""

    round: _Round
    name = "fork"
    behaviour = Behaviour(Effect.PASSES)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        return node.input.run(replace(context, branches=()), state)


def fork(datapipe: Pipe, num_instances: int, buffer_size: int = 1000, copy: str | None = None) -> Any:
    """Return `num_instances` pipes that give the same items, or the pipe itself for one instance."""
    count = checks.whole_number("fork", "num_instances", num_instances, least=1)
    return datapipe if count == 1 else _branches([datapipe] * count)


def demux(
    datapipe: Pipe,
    num_instances: int,
    classifier_fn: Callable[[Any], int | None],
    drop_none: bool = False,
    buffer_size: int = 1000,
) -> list[Pipe]:
    """Return `num_instances` pipes. Each item goes to the one whose number `classifier_fn` returns."""
    count = checks.whole_number("demux", "num_instances", num_instances, least=1)
    goes_to = partial(_goes_to, checks.function("demux", classifier_fn), count, drop_none)
    stages = [ItemStage("demux", partial(goes_to, own), Returns.VERDICT, seeded=True) for own in range(count)]
    return _branches(add_stage(datapipe, stage) for stage in stages)


def _goes_to(classify: Callable[[Any], int | None], count: int, drop_none: bool, own: int, item: Any) -> bool:
    number = classify(item)
    if number not in range(count) and not (number is None and drop_none):
        advice = " Pass drop_none=True to drop such items." if number is None else ""
        raise SampleError(f"classifier_fn has returned {number!r}, not a number below {count}.{advice}")
    return bool(number == own)


def round_robin_demux(datapipe: Pipe, num_instances: int, buffer_size: int = 1000) -> Any:
    """Return `num_instances` pipes that get the items in turn, or the pipe itself for one instance."""
    count = checks.whole_number("round_robin_demux", "num_instances", num_instances, least=1)
    branches = enumerate(_branches([datapipe] * count))
    return datapipe if count == 1 else [limit.slice(branch, first, None, count) for first, branch in branches]


def unzip(
    source_datapipe: Pipe,
    sequence_length: int,
    buffer_size: int = 1000,
    columns_to_skip: Sequence[int] | None = None,
) -> list[Pipe]:
    """Return a pipe for each column of the items, but for `columns_to_skip`."""
    count = checks.whole_number("unzip", "sequence_length", sequence_length)
    if not (columns := [column for column in range(count) if column not in (columns_to_skip or ())]):
        raise GraphError("no column is left. Check sequence_length and columns_to_skip.", stage="unzip")
    stages = (ItemStage("unzip", operator.itemgetter(column)) for column in columns)
    return _branches(add_stage(source_datapipe, stage) for stage in stages)
