"""Stages that make one pipe of several, and tables in which to look items up."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch.utils.data import MapDataPipe

from shardpipes._compat.ported.expand import as_they_are, expand
from shardpipes._compat.ported.over_inputs import over_inputs
from shardpipes._errors import SampleError
from shardpipes._exec.read import read
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.stage import Behaviour, Effect
from shardpipes._model.item import Copied, Item, State, Stream, snapshot
from shardpipes._model.origins import made_of
from shardpipes._model.stream_info import Kind
from shardpipes._order import concat as concatenating
from shardpipes._order import mux as muxing
from shardpipes._order.branches import branch_salts, combine, input_lengths, run_inputs
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._streams import zip as zipping


def concat(datapipe: Pipe, *datapipes: Pipe) -> Pipe:
    """Give the items of one pipe after those of another."""
    return concatenating.concat(datapipe, *datapipes)


def zip(datapipe: Pipe, *datapipes: Pipe) -> Pipe:
    """Make tuples of one item from each pipe, until one of them ends."""
    return zipping.zip(datapipe, *datapipes)


def mux(datapipe: Pipe, *datapipes: Pipe) -> Pipe:
    """Take one item from each pipe in turn, for as many whole rounds as there are."""
    return expand(zip(datapipe, *datapipes), "mux", as_they_are, 1 + len(datapipes))


def mux_longest(datapipe: Pipe, *datapipes: Pipe) -> Pipe:
    """Take one item from each pipe in turn, until all of them have ended."""
    return muxing.mux(datapipe, *datapipes)


def zip_longest(datapipe: Pipe, *datapipes: Pipe, fill_value: Any = None) -> Pipe:
    """Make tuples of one item from each pipe until all have ended, with `fill_value` for those that have."""
    return combine(_ZipLongest(fill_value), datapipe, datapipes, shortest=False)


@dataclass
class _ZipLongest(Operator):
    fill_value: Any
    name = "zip_longest"
    behaviour = Behaviour(Effect.MERGES)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        states: Sequence[State] = node.load_state(state, zipping.ZipState([None] * len(node.inputs)))
        sources = run_inputs(node, context, states)
        filler: Item = 0, None, Copied, self.fill_value
        while any(pairs := [next(source, None) for source in sources]):
            present = [pair[0] for pair in pairs if pair]
            filled = (pair or (filler, last) for pair, last in builtins.zip(pairs, states, strict=True))
            items, states = builtins.zip(*filled, strict=True)
            yield (present[0][0], made_of([item[1] for item in present]), zipping.Zipped, items), states

    def length(self, node: Node, context: Context) -> int | None:
        lengths = input_lengths(node, context, branch_salts(node))
        return None if lengths is None else max(lengths)


@dataclass
class _Matching:
    """How an item finds its partner, and what becomes of the two."""

    key_of: Callable[[Any], Any]
    merge: Callable[[Any, Any], Any] | None
    keeps_key: bool

    def result(self, key: Any, item: Any, partner: Any) -> Any:
        merged = (item, partner) if self.merge is None else self.merge(item, partner)
        return (key, merged) if self.keeps_key else merged


def zip_with_iter(
    source_datapipe: Pipe,
    ref_datapipe: Pipe,
    key_fn: Callable[[Any], Any],
    ref_key_fn: Callable[[Any], Any] | None = None,
    keep_key: bool = False,
    buffer_size: int | None = 10000,
    merge_fn: Callable[[Any, Any], Any] | None = None,
) -> Pipe:
    """Pair each item with the item of `ref_datapipe` that has its key, of which `buffer_size` can wait."""
    if buffer_size is not None:
        checks.whole_number("zip_with_iter", "buffer_size", buffer_size, least=1)
    matching = _Matching(checks.function("zip_with_iter", key_fn), merge_fn, keep_key)
    start = partial(_matched_in_stream, matching, ref_key_fn or key_fn, buffer_size)
    return over_inputs(
        "zip_with_iter", [source_datapipe, ref_datapipe], start, _length_of_first, streamed_inputs=1
    )


def _length_of_first(items: Any, partners: Any) -> int | None:
    return items.node.length(items.context)  # type: ignore[no-any-return]


def _matched_in_stream(
    matching: _Matching,
    partner_key_of: Callable[[Any], Any],
    buffer_size: int | None,
    items: Iterable[Any],
    partners: Iterable[Any],
) -> Iterator[Any]:
    waiting: dict[Any, Any] = {}
    unread = iter(partners)
    for item in items:
        if (key := matching.key_of(item)) not in waiting:
            for partner in unread:
                if (partner_key := partner_key_of(partner)) in waiting:
                    raise SampleError(f"ref_datapipe has the key {partner_key!r} twice.")
                if buffer_size is not None and len(waiting) > buffer_size:
                    del waiting[next(iter(waiting))]  # the error below tells if this one was needed
                waiting[partner_key] = partner
                if partner_key == key:
                    break
            else:
                raise SampleError(
                    f"ref_datapipe has no item with the key {key!r}, or it came more than buffer_size items "
                    "too early.",
                    stage="zip_with_iter",
                )
        yield matching.result(key, item, waiting.pop(key))


def zip_with_map(
    source_iterdatapipe: Pipe,
    map_datapipe: Any,
    key_fn: Callable[[Any], Any],
    merge_fn: Callable[[Any, Any], Any] | None = None,
    keep_key: bool = False,
) -> Pipe:
    """Pair each item with `map_datapipe[key_fn(item)]`."""
    matching = _Matching(checks.function("zip_with_map", key_fn), merge_fn, keep_key)
    stage = ItemStage("zip_with_map", partial(_matched_in_table, matching, map_datapipe), seeded=True)
    return add_stage(source_iterdatapipe, stage, kind=Kind.UNKNOWN)


def _matched_in_table(matching: _Matching, table: Any, item: Any) -> Any:
    key = matching.key_of(item)
    try:
        partner = table[key]
    except LookupError:
        raise SampleError(f"map_datapipe has no item with the key {key!r}.") from None
    return matching.result(key, item, snapshot(partner))


def to_map_datapipe(datapipe: Pipe, key_value_fn: Callable[[Any], Any] | None = None) -> MapDataPipe[Any]:
    """Return a `MapDataPipe` of the pipe's `(key, value)` pairs. It reads all of them when first used."""
    return _Table(datapipe, key_value_fn)


class _Table(MapDataPipe[Any]):
    def __init__(self, pairs: Pipe, to_pair: Callable[[Any], Any] | None) -> None:
        self._read = partial(read, pairs)
        self._to_pair = to_pair

    @cached_property
    def _values(self) -> dict[Any, Any]:
        values = {}
        for item, _ in self._read(Context()):
            key, value = item if self._to_pair is None else self._to_pair(item)
            if key in values:
                problem = f"the key {key!r} comes twice, and a table can keep only one of its values."
                raise SampleError(problem, stage="to_map_datapipe")
            values[key] = value
        return values

    def __getitem__(self, key: Any) -> Any:
        if key not in self._values:
            raise IndexError(f"The table has no key {key!r}.")
        return self._values[key]

    def __len__(self) -> int:
        return len(self._values)
