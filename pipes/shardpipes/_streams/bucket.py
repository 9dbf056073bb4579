"""`bucket`, which makes batches of items that are alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from numbers import Real
from typing import Any, ClassVar

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.registry import builtin
from shardpipes._model.blocks import StateAfter
from shardpipes._model.epoch_argument import current_epoch, with_current_epoch
from shardpipes._model.item import Excluded, Item, State, raise_located, view
from shardpipes._model.keyed_random import mix, permuted
from shardpipes._model.lists import list_item
from shardpipes._model.state import PartlyGiven
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.context import Context
from shardpipes._runtime.downloads import with_downloads
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._streams.best_fit import BINS_IN_A_WINDOW, best_fit, filling
from shardpipes._streams.bucket_filling import BucketState, NextList, fill_buckets
from shardpipes._streams.regroup import Group, Groups, Inputs, Regrouper
from shardpipes._streams.windows import Window, windows


@builtin
def bucket(
    pipe: Pipe,
    key: Callable[[Any], float],
    *,
    batch_size: int | None = None,
    max_tokens: float | None = None,
    boundaries: Sequence[float] | None = None,
    buffer_size: int | None = None,
    max_total: float | None = None,
) -> Pipe:
    """Group items for which `key` gives similar numbers, such as lengths or aspect ratios, into lists.

    `key` runs in the planner, so keep it cheap. Before `decode` it gets a read-only mapping, which reads only
    the fields that `key` asks for.

    Args:
        batch_size: The largest number of items in a list.
        max_tokens: A limit on a list's length times its largest key. An item whose key is above the limit
            gets a list of its own.
        boundaries: Ascending numbers, each of which is the largest key of one bucket. A list never mixes
            buckets. Without boundaries, every `buffer_size` items are sorted by key and cut into lists, and
            those lists are shuffled.
        buffer_size: With `boundaries`, a list that is not full is given once it has waited for this many
            items of the input. The default is 1,024, or with `max_total` the items of 256 lists.
        max_total: A limit on the sum of a list's keys. The lists are then filled as `pack` fills rows, with
            whole items of any size, and a decoding stage after them works on each item. An item whose key is
            above the limit is an error.

    >>> list(sp.from_iterable(["a", "bbb", "c", "ddd"]).bucket(len, batch_size=2, boundaries=[2]))
    [['a', 'c'], ['bbb', 'ddd']]
    """
    name = _Bucket.name
    checks.needs_samples(name, pipe)
    if batch_size is None and max_tokens is None and max_total is None:
        raise GraphError("give it a batch_size, or max_tokens, or both, or else max_total.", stage=name)
    if max_total is not None and (max_tokens, boundaries) != (None, None):
        raise GraphError(
            "max_total mixes items of all sizes, so leave out max_tokens and boundaries.", stage=name
        )
    if max_total is None or buffer_size is not None:
        buffer_size = 1024 if buffer_size is None else buffer_size
        buffer_size = checks.whole_number(name, "buffer_size", buffer_size, least=batch_size or 1)
    edges = None if boundaries is None else list(boundaries)
    are_numbers = all(isinstance(edge, Real) for edge in edges or ())
    if edges and not (are_numbers and all(low < high for low, high in pairwise(edges))):
        raise GraphError(f"boundaries must be ascending numbers, not {boundaries!r}.", stage=name)
    stage = _Bucket(
        with_current_epoch(checks.function(name, key)),
        None if batch_size is None else checks.whole_number(name, "batch_size", batch_size, least=1),
        _limit("max_tokens", max_tokens),
        None if edges is None else [float(edge) for edge in edges],
        buffer_size or 0,
        _limit("max_total", max_total),
    )
    return add_stage(pipe, stage, kind=Kind.BATCHES, batched=True, decodes_each=max_total is not None)


def _limit(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and float(value) > 0):
        raise GraphError(f"{name} must be a number above 0, not {value!r}.", stage=_Bucket.name)
    return None if value is None else float(value)


@dataclass
class _Bucket(Regrouper[float]):
    """Fills buckets if it has boundaries, and otherwise groups one window of its input at a time."""

    key: Callable[[Any], float]
    batch_size: int | None
    max_tokens: float | None
    boundaries: list[float] | None
    buffer_size: int
    """It is 0 if a window is measured in lists of `max_total`."""
    max_total: float | None
    name = "bucket"
    changeable: ClassVar = {
        name: name for name in ("batch_size", "max_tokens", "boundaries", "buffer_size", "max_total")
    }

    def groups(self, node: Node, context: Context, state: State, inputs: Inputs[float]) -> Groups:
        if self.boundaries is not None:
            return fill_buckets(
                node, context, state, inputs, self.boundaries, self.buffer_size, self._next_list
            )
        start, check = node.load_state(state, PartlyGiven(None, 0)), ReplayCheck.of(node, context)
        work = partial(self._sort_into_batches if self.max_total is None else self._fit_into_lists, node.salt)
        return _let_go_one_by_one(windows(lambda: _in_columns(self._next_window(inputs)), work, start, check))

    def assemble(self, group: Group) -> Item:
        return list_item(group)

    def input_state(self, node: Node, state: State) -> State:
        return self._load_state(node, state).input_state

    def held(self, node: Node, context: Context, state: State, inputs: Inputs[float]) -> Inputs[float]:
        if isinstance(saved := self._load_state(node, state), BucketState):
            return islice(inputs, saved.seen - saved.oldest)
        return self._next_window(inputs) if saved.given else iter(())

    def _load_state(self, node: Node, state: State) -> PartlyGiven | BucketState:
        if self.boundaries is None:
            return node.load_state(state, PartlyGiven(None, 0))
        return node.load_state(state, BucketState(0, None, 0, ()))

    def _next_window(self, inputs: Inputs[float]) -> Inputs[float]:
        if not self.buffer_size:  # even an item with the key 0 takes some room, so that every window ends
            total = self.max_total or 0
            return filling(BINS_IN_A_WINDOW * total, inputs, partial(max, total / 1024))
        return islice(inputs, self.buffer_size - self.buffer_size % (self.batch_size or 1))

    def length(self, node: Node, context: Context) -> int | None:
        if (self.boundaries, self.max_tokens, self.max_total) != (None,) * 3 or self.batch_size is None:
            return None
        return None if (items := node.input.length(context)) is None else -(-items // self.batch_size)

    def signature(self) -> dict[str, Any]:
        """The names of this class's fields are part of saved states, so they must not change."""
        return {name: value for name, value in vars(self).items() if name != "key"}

    def measured(self, node: Node, context: Context, state: State) -> Inputs[Any]:
        for item, after in with_downloads(node.input, context, state):
            outer_epoch = current_epoch.set(context.epoch)
            try:
                found = None if item[2] is Excluded else self._measure(view(item))
            except Exception as error:
                raise_located(error, node.label, item[1])
            finally:
                current_epoch.reset(outer_epoch)
            yield item, found, after

    def _measure(self, value: Any) -> float:
        """Call the user's `key` on a value, and check that the result is a number."""
        found = self.key(value)
        if isinstance(found, str | bytes) or math.isnan(found := float(found)):
            raise SampleError(f"key must give a number, not {found!r:.40}.")
        if self.max_total is not None and not 0 <= found <= self.max_total:
            raise SampleError(
                f"its key is {found:g}, and a list holds from 0 to {self.max_total:g}. Shorten such items or "
                "filter them out ahead of this stage."
            )
        return found

    def _fit_into_lists(self, salt: int, items: list[Item], keys: list[float]) -> list[Group]:
        return best_fit(items, keys, self.max_total or 0, mix(salt + items[0][0]), self.batch_size)

    def _next_list(self, keys: Iterable[float] = ()) -> NextList:
        """Offer keys to a new list until it is full."""
        next_list = NextList(self.batch_size, self.max_tokens)
        for key in keys:
            next_list.offer(key)
            if next_list.is_full:
                break
        return next_list

    def _sort_into_batches(self, salt: int, window: list[Item], found: list[float]) -> list[Group]:
        """Sort a window of items by key, cut it into lists, and shuffle those lists."""
        items, keys = zip(*sorted(zip(window, found, strict=True), key=lambda pair: pair[1]), strict=True)
        batches, start = [], 0
        while count := self._next_list(map(keys.__getitem__, range(start, len(keys)))).count:
            batches.append(list(items[start : start + count]))
            start += count
        # The seed comes from the first item and not from the epoch, so that an input that is not shuffled
        # gives the same batches in the same order in every epoch.
        return permuted(batches, mix(salt + window[0][0]))


def _in_columns(inputs: Inputs[float]) -> Window:
    entries = list(inputs)
    return [one[0] for one in entries], [one[1] for one in entries], entries[-1][2] if entries else None


def _let_go_one_by_one(blocks: Iterator[tuple[list[Group], StateAfter]]) -> Groups:
    """The bytes of a group that has been given may leave the spool."""
    for groups, state_after in blocks:
        groups.reverse()
        for at in range(len(groups)):
            yield groups.pop(), state_after(at)
