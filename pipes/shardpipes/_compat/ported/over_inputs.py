"""The stage that runs a function of several iterables, which is what a user's own datapipe is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.digests import extend_digest, item_identity
from shardpipes._model.item import State, Stream, load
from shardpipes._model.stream_info import Kind, StreamInfo
from shardpipes._order.branches import branch_salts, combine, in_branch
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import with_downloads
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.noted_objects import with_own_places
from shardpipes._streams.user_iterator import UserCode, replay, with_snapshots


def over_inputs(
    name: str,
    inputs: list[Pipe],
    start: Callable[..., Iterable[Any]],
    length: Callable[..., int | None],
    streamed_inputs: int | None = None,
) -> Pipe:
    """Make a pipe that gives the values of `start(*iterables)`, with an iterable for each input.

    It runs in the planner, and resumes by running again from the start of the epoch. `length` gets the same
    arguments as `start`.
    """
    stage = _OverInputs(name, start, length, streamed_inputs)
    if not inputs:
        return Pipe(stage, (), StreamInfo())
    info = info_of(combine(stage, inputs[0], tuple(inputs[1:]), shortest=True))
    return type(inputs[0])(stage, tuple(inputs), replace(info, kind=Kind.UNKNOWN, endless=False))


@dataclass
class _OverInputs(Operator):
    name: str
    start: Callable[..., Iterable[Any]]
    declared_length: Callable[..., int | None]
    streamed_inputs: int | None = field()
    behaviour = Behaviour(Effect.ITERATES, Drops.BY_FUNCTION, seeds_globals=True)
    makes_several_passes = True

    def run(self, node: Node, context: Context, state: State) -> Stream:
        user_code = UserCode(node, with_own_places(context))
        values = replay(lambda _: self.start(*_inputs(node, user_code)), user_code, state)
        return with_snapshots(values)

    def length(self, node: Node, context: Context) -> int | None:
        return self.declared_length(*_inputs(node, UserCode(node, context)))

    def without_guessed_length(self, node: Node) -> Node:
        return replace(node, has_length=False)


def _inputs(node: Node, user_code: UserCode) -> list[_Input]:
    pairs = zip(node.inputs, branch_salts(node), strict=False)
    return [_Input(source, in_branch(user_code.context, salt), user_code) for source, salt in pairs]


@dataclass(eq=False)
class _Input:
    """The values of one input. Each pass over it after the first is shuffled and augmented anew."""

    node: Node
    context: Context
    user_code: UserCode
    passes: int = field(default=0, init=False)

    def __iter__(self) -> Iterator[Any]:
        laps = (*self.context.laps, self.passes) if self.passes else self.context.laps
        self.passes += 1
        return self._values(replace(self.context, laps=laps))

    def _values(self, context: Context) -> Iterator[Any]:
        user_code = self.user_code
        user_code.end()  # the user's code calls this generator, and is paused while it runs
        for item, _ in with_downloads(self.node, context, None):
            user_code.origin = item[1]
            user_code.taken = extend_digest(user_code.taken, item_identity(item))
            value = load(item)
            user_code.begin()
            yield value
            user_code.end()
        user_code.begin()

    def __len__(self) -> int:
        if (length := self.node.length(self.context)) is None:
            raise TypeError(f"The length of {self.node.label} is not known.")
        return length
