"""The base of the stages that remember something between items, which does all that a resume needs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from shardpipes._changes.earlier_exclusions import EarlierExclusions
from shardpipes._errors import GraphError
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model import user_state
from shardpipes._model.digests import extend_digest, origin_identity
from shardpipes._model.epoch_argument import takes_epoch
from shardpipes._model.global_generators import seed_globals, takes_rng
from shardpipes._model.item import (
    Copied,
    Excluded,
    Origin,
    State,
    Stream,
    load,
    raise_located,
    snapshot,
)
from shardpipes._model.keyed_random import mix
from shardpipes._model.state import Count
from shardpipes._model.state_notes import TAKEN, take_notes
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import with_downloads
from shardpipes._runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.replay_check import ReplayCheck, replay_failure

_NO_ORIGIN = None, None


class MemoryState(NamedTuple):
    """The memory and the input's state, as they were after the last call whose items have all been given."""

    own: str
    input_state: State
    given: Count
    """How many items have been given since. A resume makes the call that they came from again."""
    call: int = 0
    """A digest of the inputs up to that call and of its number of items, which must come out the same."""
    inputs: Count = 0
    """How many inputs come ahead of `input_state`, with the placeholders of excluded samples."""
    inputs_of_call: Count = 0
    """How many inputs had been taken at the call that is partly given."""


class _Call(NamedTuple):
    """A call that has returned items."""

    first_uid: int
    origin: Origin
    items: list[Any]
    after: MemoryState | None
    """This is `None` for the call of `finish`."""
    inputs_taken: int
    absorbed: int
    """A digest of the inputs just ahead of this one that gave no items, which a resume reads again too."""


class StatefulStage(Operator):
    """A stage with one input and a *memory*, which is saved with the loader's state.

    A subclass is a frozen dataclass of its options, with a `name` and the methods `start` and `step`. It can
    then be resumed, on any number of ranks and with other excluded keys.
    """

    behaviour = Behaviour(Effect.ITERATES, Drops.BY_FUNCTION)
    drops_placeholders = True

    def start(self) -> Any:
        """Return the memory with which each rank begins an epoch."""
        raise NotImplementedError

    def step(self, memory: Any, value: Any) -> tuple[Any, Iterable[Any]]:
        """Return the new memory and the values to give. It may also take `rng` and `epoch`, as `map` does."""
        raise NotImplementedError

    def finish(self, memory: Any) -> Iterable[Any]:
        """Return the values to give once the input has ended."""
        return ()

    def signature(self) -> dict[str, Any]:
        """Give the options as a stored state has them, where a tuple has become a list."""
        try:
            return json.loads(json.dumps(asdict(self), allow_nan=False))  # type: ignore[call-overload, no-any-return]
        except (TypeError, ValueError) as error:
            raise GraphError(f"JSON cannot hold one of its options: {error}", stage=self.name) from None

    def run(self, node: Node, context: Context, state: State) -> Stream:
        start = node.load_state(state, MemoryState(self._first_memory, None, 0))
        if node.notes_exclusions:
            outputs = self._as_excluded_then(node, context, start)
        else:
            outputs = self._outputs(
                node, context, start, with_downloads(node.input, context, start.input_state)
            )
        taken = ReplayCheck(node.label, node.salt, context, TAKEN)
        return ((item, taken.record(after, take_notes(after)[1].input_state)) for item, after in outputs)

    def _as_excluded_then(self, node: Node, context: Context, start: MemoryState) -> Stream:
        """The call that a resume makes again needs the input that it had, even if that is excluded now."""
        exclusions = EarlierExclusions(node, context)
        run = partial(with_downloads, node.input)
        inputs = exclusions.inputs(run, start.input_state, start.inputs, start.inputs_of_call.__gt__)
        inputs = exclusions.now.watching(inputs, remembers=start.own != self._first_memory)
        for item, after in self._outputs(node, context, start, inputs):
            if (kept := exclusions.now.removed_from(item)) is not None:
                yield kept, exclusions.record(after, after.inputs)

    def _outputs(self, node: Node, context: Context, start: MemoryState, inputs: Stream) -> Stream:
        for first_uid, origin, items, after, taken, absorbed in self._calls(node, context, start, inputs):
            call = extend_digest(first_uid + origin_identity(origin) + absorbed, len(items))
            if start.given and call != start.call:
                raise replay_failure(node.label)
            for count, value in enumerate(items[start.given :], start.given + 1):
                partly_given = start._replace(given=count, call=call, inputs_of_call=taken)
                is_finished = after is not None and count == len(items)
                yield (first_uid + count, origin, Copied, value), after if is_finished else partly_given
            start = after or start._replace(given=0)
        if start.given:
            raise replay_failure(node.label)

    def _calls(self, node: Node, context: Context, start: MemoryState, inputs: Stream) -> Iterator[_Call]:
        own, seed = user_state.from_text(start.own), context.item_seed() + node.salt
        fn: Callable[..., Any] = self.step
        fn = partial(fn, epoch=context.epoch) if takes_epoch(fn, own, "item") else fn
        wants_rng = takes_rng(self.step)
        advice = "Check that its function returns items."
        guard = EmptyStreamGuard(context.run, node.label, endless=False, advice=lambda: advice)
        taken, absorbed = start.inputs, 0
        for item, input_state in inputs:
            taken += 1
            if item[2] is Excluded:
                continue
            uid, origin, value = item[0], item[1], load(item)
            with self._user_code(node, context, origin, mix(seed + uid)):
                options: dict[str, Any] = {"rng": np.random.default_rng(mix(seed + uid))} if wants_rng else {}
                own, returned = _checked_pair(fn(own, value, **options))
                items = _copied_items(returned)
                after = MemoryState(user_state.to_text(own), input_state, 0, inputs=taken) if items else None
            if items:
                guard.misses = 0
                yield _Call(mix(uid), origin, items, after, taken, absorbed)
                absorbed = 0
            else:
                absorbed = extend_digest(absorbed, uid + origin_identity(origin))
                guard.count_miss()
        last_seed = mix(context.order_seed(node.salt))
        with self._user_code(node, context, _NO_ORIGIN, last_seed):
            options = {"epoch": context.epoch} if takes_epoch(self.finish, own) else {}
            items = _copied_items(self.finish(own, **options))
        yield _Call(last_seed, _NO_ORIGIN, items, None, taken, absorbed)

    @cached_property
    def _first_memory(self) -> str:
        try:
            return user_state.to_text(self.start())
        except (TypeError, ValueError) as error:
            raise GraphError(f"its first memory cannot be saved: {error}", stage=self.name) from error

    @contextmanager
    def _user_code(self, node: Node, context: Context, origin: Origin, seed: int) -> Iterator[None]:
        """Seed the generators for one call, watch it for a stall, and name the item in any error."""
        if self.behaviour.seeds_globals:
            seed_globals(seed)
        context.run.inside = node.label, origin
        try:
            yield
        except Exception as error:
            raise_located(error, node.label, origin)
        finally:
            context.run.inside = None


def _checked_pair(returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise GraphError(f"its function must return the pair (state, items), not {type(returned).__name__}.")
    return returned


def _copied_items(returned: Any) -> list[Any]:
    """Copy the items, since they may be parts of the state, which the next call may change."""
    if not isinstance(returned, Iterable) or isinstance(returned, Mapping | str | bytes):
        kind = type(returned).__name__
        raise GraphError(f"the items must be in a list, not {kind}. Use [item] for one, and [] for none.")
    return [snapshot(item) for item in returned]
