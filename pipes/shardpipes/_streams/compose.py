"""`compose` and `functional_datapipe`, with which users write stages of their own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shardpipes._changes.earlier_exclusions import EarlierExclusions
from shardpipes._errors import GraphError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage, as_class
from shardpipes._graph.registry import builtin, definition, register
from shardpipes._graph.rewrite import label_added_stages
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.digests import extend_digest, item_identity
from shardpipes._model.epoch_argument import takes_epoch
from shardpipes._model.global_generators import takes_rng
from shardpipes._model.item import Excluded, State, Stream, load
from shardpipes._model.state_notes import TAKEN
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import with_downloads
from shardpipes._runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._runtime.users_object import UsersStage, has_state
from shardpipes._streams.user_iterator import UserCode, replay, with_snapshots
from shardpipes._transforms.functions import label_with_function

F = TypeVar("F", bound=Callable[..., Any])


@builtin
def compose(pipe: Pipe, fn: Callable[..., Iterable[Any]], *, seed: bool = True) -> Pipe:
    """Run `fn(items)`, usually a generator, over the whole stream.

    The function runs in one place, not on the workers. To resume, it runs again from the start of the epoch,
    unless it is a class or an object with `state_dict` and `load_state_dict`. `scan` needs neither.

    >>> import itertools
    >>> list(sp.from_iterable([1, 2, 3]).compose(itertools.accumulate))
    [1, 3, 6]
    """
    stage = _Compose(checks.function("compose", fn), seed)
    # The function may stop reading an endless input, so the result is not known to be endless.
    return add_stage(pipe, stage, label_with_function("compose", fn), kind=Kind.UNKNOWN, endless=False)


@dataclass
class _Compose(Operator):
    """Runs a user's function on an iterator over the values of its input."""

    fn: Callable[..., Iterable[Any]]
    seeded: bool
    name = "compose"
    drops_placeholders = True

    def __post_init__(self) -> None:
        self.behaviour = Behaviour(Effect.ITERATES, Drops.BY_FUNCTION, self.seeded)
        self._call = self.fn if isinstance(self.fn, _StreamCall) else _StreamCall(self.fn)
        if has_state(self._call.target):
            self.users_object = UsersStage.of(self._call.target, self._call.start_with_no_input)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        user_code = UserCode(node, context)
        if not node.notes_exclusions:
            return self._outputs(node, user_code, state, partial(with_downloads, node.input, context))
        return self._as_excluded_then(node, user_code, state)

    def _as_excluded_then(self, node: Node, user_code: UserCode, state: State) -> Stream:
        exclusions = EarlierExclusions(node, user_code.context)

        def source(before: State) -> Stream:
            run = partial(with_downloads, node.input)
            inputs = exclusions.inputs(run, before, user_code.inputs, lambda _: user_code.is_replaying)
            return exclusions.now.watching(inputs, remembers=user_code.inputs > 0)

        for item, after in self._outputs(node, user_code, state, source):
            if exclusions.now.removed_from(item) is not None:
                yield item, exclusions.record(after, 0)

    def _outputs(
        self, node: Node, user_code: UserCode, state: State, source: Callable[[State], Stream]
    ) -> Stream:
        context = user_code.context
        # The function may be filling a large buffer, so a long wait for an output is never an error.
        advice = "Check what it drops."
        guard = EmptyStreamGuard(context.run, node.label, endless=False, advice=lambda: advice)

        def values() -> Iterator[Any]:
            # The user's function calls this generator, so its code is paused while the generator runs.
            user_code.end()
            for item, after in source(user_code.input_state):
                user_code.inputs += 1
                if item[2] is Excluded:
                    user_code.input_state = after
                    continue
                user_code.origin, user_code.input_state = item[1], after
                user_code.taken = extend_digest(user_code.taken, item_identity(item))
                guard.count_miss()
                value = load(item)
                user_code.begin()
                yield value
                user_code.end()
            user_code.begin()

        user_code.rng = np.random.default_rng(user_code.seed) if "rng" in self._call.wanted() else None

        def outputs(offer: Callable[[Any], None]) -> Iterator[Any]:
            made = self._call.start(values(), user_code.rng, context.epoch)
            offer(made)  # it may be the instance of a class that has a state
            for output in made:
                guard.misses = 0
                yield output

        taken = ReplayCheck(node.label, node.salt, context, TAKEN)
        for item, after in with_snapshots(replay(outputs, user_code, state)):
            yield item, taken.record(after, user_code.input_state)


class _InputWanted(Exception):
    """It ends a pass of the user's function at the first request for an input."""


def functional_datapipe(name: str) -> Callable[[F], F]:
    """Make `pipe.name(...)` a stage of every pipe.

    A function from a pipe to a pipe is as parallel and resumable as the stages that it uses. A generator
    function, or an iterable class, gets the stream of items and runs as `compose` does.

    >>> @sp.functional_datapipe("scale")
    ... def scale(pipe, factor):
    ...     return pipe.map(lambda x: x * factor)
    >>> list(sp.from_iterable([1, 2]).scale(10))
    [10, 20]
    """
    if not isinstance(name, str):
        raise GraphError('functional_datapipe needs a name: write @sp.functional_datapipe("name").')

    def decorate(target: F) -> F:
        takes_stream = inspect.isgeneratorfunction(target) or inspect.isclass(target)

        @functools.wraps(target, updated=())
        def method(source: Pipe, /, *args: Any, **kwargs: Any) -> Pipe:
            pipe = as_class(Pipe, source)  # a ported pipe has torchdata's stages under some names
            if takes_stream:
                result = compose(pipe, _StreamCall(target, args, kwargs))
            else:
                result = target(pipe, *args, **kwargs)
            if not isinstance(result, Pipe):
                raise GraphError(f"it returned {type(result).__name__}, not a pipe.", stage=name)
            given = [value for value in (pipe, *args, *kwargs.values()) if isinstance(value, Pipe)]
            label_added_stages(result, given, name)
            return as_class(type(source), result)

        register(name, method, definition(target))
        return target

    return decorate


@dataclass
class _StreamCall:
    """A user's function of a stream, with the arguments that the user has given for it."""

    target: Callable[..., Iterable[Any]]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, items: Iterator[Any], **options: Any) -> Iterable[Any]:
        return self.target(items, *self.args, **self.kwargs, **options)

    def start(self, items: Iterator[Any], rng: np.random.Generator | None, epoch: int) -> Iterable[Any]:
        offered = {"rng": rng, "epoch": epoch}
        return self(items, **{name: offered[name] for name in self.wanted()})

    def start_with_no_input(self, target: object) -> Iterable[Any]:
        def no_input() -> Iterator[Any]:
            raise _InputWanted
            yield

        return self.start(no_input(), np.random.default_rng(0), 0)

    def wanted(self) -> Iterator[str]:
        """The names of the parameters that are left for the library to fill."""
        if takes_rng(self.target) and "rng" not in self.kwargs:
            yield "rng"
        if takes_epoch(self.target, "items", *self.args, **self.kwargs):
            yield "epoch"
