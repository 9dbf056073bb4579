"""The stage that turns one item into very many, such as a file into its lines."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.digests import extend_digest, value_identity
from shardpipes._model.item import Copied, Item, Origin, State, Stream, load, raise_located
from shardpipes._model.keyed_random import mix
from shardpipes._model.state import PartlyGiven
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import with_downloads
from shardpipes._runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.replay_check import ReplayCheck

Outputs: TypeAlias = Iterable[tuple[Origin, Any]]
"""The values that one item gives, each after its origin. `None` stands for the origin of that item."""


def expand(
    pipe: Pipe, name: str, outputs: Callable[[Any], Outputs], outputs_per_item: int | None = None
) -> Pipe:
    """Add a stage that replaces each item with `outputs(item)`.

    `flatmap` makes all the outputs of an item at once, on a worker. This stage makes them one at a time, in
    the planner, so a file may be larger than the memory. A resume starts again with the unfinished item.
    """
    return add_stage(pipe, _Expand(name, outputs, outputs_per_item), kind=Kind.UNKNOWN, batched=False)


def as_they_are(values: Iterable[Any]) -> Outputs:
    return ((None, value) for value in values)


@dataclass
class _Expand(Operator):
    name: str
    outputs: Callable[[Any], Outputs]
    outputs_per_item: int | None

    def __post_init__(self) -> None:
        drops = Drops.NOTHING if self.outputs_per_item else Drops.BY_FUNCTION
        self.behaviour = Behaviour(Effect.ITERATES, drops)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        before, given = node.load_state(state, PartlyGiven(None, 0))
        check = ReplayCheck.of(node, context)
        advice = "Check the paths, the masks and that the files are not empty."
        guard = EmptyStreamGuard(context.run, node.label, endless=node.info.endless, advice=lambda: advice)
        gave_any = False
        for item, after in with_downloads(node.input, context, before):
            first_uid, count, so_far = mix(item[0]), 0, 0
            for count, (origin, value) in enumerate(self._outputs_of(node, item), 1):
                so_far = extend_digest(so_far, value_identity(value, with_folder=False))
                if count == given:
                    check.verify(so_far)
                elif count > given:
                    output = first_uid + count, origin or item[1], Copied, value
                    yield output, check.record(PartlyGiven(before, count), so_far)
            if count < given:
                raise check.failure()
            if count:
                gave_any, guard.misses = True, 0
            else:
                guard.count_miss()
            before, given = after, 0
        if given:
            raise check.failure()
        if context.is_whole_pass(state) and not gave_any:
            guard.report_empty_pass()

    def _outputs_of(self, node: Node, item: Item) -> Iterator[tuple[Origin, Any]]:
        value = load(item)
        path = value[0] if isinstance(value, tuple) and value else value
        origin = (path, None) if isinstance(path, str) else item[1]
        try:
            yield from self.outputs(value)
        except Exception as error:
            raise_located(error, node.label, origin)

    def length(self, node: Node, context: Context) -> int | None:
        if self.outputs_per_item is None or (inputs := node.input.length(context)) is None:
            return None
        return inputs * self.outputs_per_item

    def signature(self) -> dict[str, Any]:
        return {"outputs for each item": self.outputs_per_item}
