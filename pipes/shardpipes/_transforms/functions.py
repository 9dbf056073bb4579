"""Stages that call a user's function on each item."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from numpy.random import Generator

from shardpipes._errors import GraphError, SampleError, plural, summary
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.skip_policy import OnError, skip_policy
from shardpipes._model.columns import Values
from shardpipes._model.encoded_images import StillEncodedError
from shardpipes._model.epoch_argument import with_current_epoch
from shardpipes._model.global_generators import takes_rng
from shardpipes._model.item import snapshot
from shardpipes._model.stream_info import Kind
from shardpipes._transforms.fields import alternatives, find_path

_Call = tuple[Callable[..., Any], bool]
"""A user's function, and whether it takes an `rng` argument."""


def label_with_function(name: str, fn: Callable[..., Any]) -> str:
    """Return the label by which messages name a stage that runs `fn`, as in "map(resize)"."""
    while isinstance(fn, partial):
        fn = fn.func
    return f"{name}({getattr(fn, '__name__', type(fn).__name__)})"


def _add_call(
    pipe: Pipe, name: str, fn: Any, returns: Returns, on_error: OnError, seed: bool, **changes: Any
) -> Pipe:
    """Add a stage that calls `fn` on each item. `changes` are passed on to `add_stage`."""
    call = with_current_epoch(checks.function(name, fn))
    call = partial(_copy_outputs, call) if returns is Returns.ITEMS else call
    stage = ItemStage(
        name, call, returns, skip_policy(name, on_error), seed, takes_rng(fn), functions=(call,)
    )
    return add_stage(pipe, stage, label_with_function(name, fn), **changes)


def _copy_outputs(fn: Callable[..., Iterable[Any]], item: Any, **options: Any) -> list[Any]:
    """Call the function of a `flatmap`, and copy each of its outputs.

    The outputs may share parts, or be one object that a generator keeps changing, and later stages may edit
    each of them.
    """
    return [snapshot(output) for output in fn(item, **options)]


@builtin
def map(pipe: Pipe, fn: Callable[..., Any], *, on_error: OnError = "raise", seed: bool = True) -> Pipe:
    """Replace each item with `fn(item)`. Returning `None` does not drop an item; use `filter` for that.

    Before each call the global generators are seeded for this item and epoch, unless `seed=False`. A
    function with an `rng` parameter also gets a NumPy generator, and one with a required parameter `epoch`
    gets the epoch.

    >>> list(sp.from_iterable([1, 2]).map(lambda x: x + 1))
    [2, 3]
    """
    kind = Kind.MEMBERS if info_of(pipe).kind is Kind.MEMBERS else Kind.UNKNOWN
    return _add_call(pipe, "map", fn, Returns.ITEM, on_error, seed, kind=kind)


@builtin
def map_batches(
    pipe: Pipe, fn: Callable[[list[Any]], Iterable[Any]], n: int, *, on_error: OnError = "raise"
) -> Pipe:
    """Replace items as `map` does, but call `fn` on lists of up to `n` items. It returns as many values.

    Use it where one call for many items is quicker, as with a tokenizer. Which items share a list depends on
    the reading service, so an item's result must not depend on the others, nor on random numbers. If `fn`
    raises, it is called again on each item alone, to find the one that is at fault.

    >>> list(sp.from_iterable("abc").map_batches(lambda texts: [text.upper() for text in texts], 2))
    ['A', 'B', 'C']
    """
    label, size = label_with_function("map_batches", fn), checks.whole_number("map_batches", "n", n, least=1)
    on_all = partial(_map_lists, with_current_epoch(checks.function("map_batches", fn)), size, label)
    skip = skip_policy("map_batches", on_error)
    stage = ItemStage("map_batches", partial(_map_alone, on_all), skip=skip, on_all=on_all, list_size=size)
    return add_stage(pipe, stage, label, kind=Kind.UNKNOWN)


def _map_lists(fn: Callable[[list[Any]], Any], size: int, label: str, values: Values) -> list[Any]:
    items, results = list(values), list[Any]()
    for start in range(0, len(items), size):
        # The function gets copies. It may edit some before it fails, and is then called on them again.
        count, returned = min(size, len(items) - start), fn(snapshot(items[start : start + size]))
        is_sequence = isinstance(returned, Iterable) and not isinstance(returned, Mapping | str | bytes)
        if not is_sequence or len(returned := list(returned)) != count:
            found = (
                plural(len(returned), "value")
                if is_sequence
                else f"an object of type {type(returned).__name__}"
            )
            raise GraphError(
                f"its function must return a list with a value for each item, but it has returned {found} "
                f"for {plural(count, 'item')}. To change the number of items, use .batch(n).flatmap(fn).",
                stage=label,
            )
        results += returned
    return results


def _map_alone(on_all: Callable[[Values], list[Any]], value: Any) -> Any:
    return on_all([value])[0]


@builtin
def filter(pipe: Pipe, fn: Callable[..., Any], *, on_error: OnError = "raise", seed: bool = True) -> Pipe:
    """Keep the items for which `fn(item)` is true.

    Before `decode`, a sample is a read-only mapping that reads a field only when asked for it.

    >>> list(sp.from_iterable(range(5)).filter(lambda x: x % 2))
    [1, 3]
    """
    return _add_call(pipe, "filter", fn, Returns.VERDICT, on_error, seed)


@builtin
def flatmap(
    pipe: Pipe, fn: Callable[..., Iterable[Any]], *, on_error: OnError = "raise", seed: bool = True
) -> Pipe:
    """Replace each item with all the items of `fn(item)`.

    After `batch(n)`, the function gets a list of items and may return any number of them:

    >>> list(sp.from_iterable([3, 1, 2, 9, 7]).batch(3).flatmap(sorted))
    [1, 2, 3, 7, 9]
    """
    return _add_call(pipe, "flatmap", fn, Returns.ITEMS, on_error, seed, kind=Kind.UNKNOWN, batched=False)


@builtin
def map_dict(
    pipe: Pipe, /, *, on_error: OnError = "raise", seed: bool = True, **fns: Callable[..., Any]
) -> Pipe:
    """Apply a function to each named field. A name may list alternatives: `**{"jpg;png": fn}`.

    >>> list(sp.from_iterable([{"a": 1, "b": 2}]).map_dict(a=str))
    [{'a': '1', 'b': 2}]
    """
    if info_of(pipe).kind in (Kind.SHARDS, Kind.BATCHES):
        checks.needs_samples("map_dict", pipe)
    if not fns:
        raise GraphError("name at least one field, as in map_dict(jpg=transform).", stage="map_dict")
    calls = {alternatives("map_dict", names): _checked_call("map_dict", fn) for names, fn in fns.items()}
    return _add_part_calls(pipe, "map_dict", partial(_map_dict, calls), calls.values(), on_error, seed)


@builtin
def map_tuple(
    pipe: Pipe, *fns: Callable[..., Any] | None, on_error: OnError = "raise", seed: bool = True
) -> Pipe:
    """Apply the n-th function to the n-th element of each tuple. `None` or no function leaves it as it is.

    >>> list(sp.from_iterable([(1, 2, 3)]).map_tuple(None, str))
    [(1, '2', 3)]
    """
    if (kind := info_of(pipe).kind) in (Kind.SHARDS, Kind.MEMBERS, Kind.SAMPLES):
        problem = f"it works on tuples, but gets {kind.value}. Put .to_tuple(...) before it."
        raise GraphError(problem, stage="map_tuple")
    calls = {place: _checked_call("map_tuple", fn) for place, fn in enumerate(fns) if fn is not None}
    return _add_part_calls(pipe, "map_tuple", partial(_map_tuple, calls), calls.values(), on_error, seed)


def _checked_call(name: str, fn: Any) -> _Call:
    return with_current_epoch(checks.function(name, fn)), takes_rng(fn)


def _add_part_calls(
    pipe: Pipe, name: str, fn: Callable[..., Any], calls: Iterable[_Call], on_error: OnError, seed: bool
) -> Pipe:
    """Add a stage whose `fn` applies the user's `calls` to the fields or elements of each item."""
    needs_rng = any(wants_rng for _, wants_rng in calls)
    skip, functions = skip_policy(name, on_error), tuple(call for call, _ in calls)
    return add_stage(pipe, ItemStage(name, fn, Returns.ITEM, skip, seed, needs_rng, functions=functions))


def _map_dict(calls: dict[tuple[str, ...], _Call], sample: Any, rng: Generator | None = None) -> Any:
    mapped = dict(sample)
    for names, (fn, wants_rng) in calls.items():
        path = find_path(sample, names)
        try:
            mapped[path[0]] = _mapped_at(mapped[path[0]], path[1:], partial(fn, rng=rng) if wants_rng else fn)
        except StillEncodedError:
            raise
        except Exception as error:
            raise SampleError(summary(error), field=".".join(str(key) for key in path)) from error
    return mapped


def _mapped_at(value: Any, path: list[Any], fn: Callable[[Any], Any]) -> Any:
    if not path:
        return fn(value)
    copy: Any = dict(value) if isinstance(value, Mapping) else list(value)
    copy[path[0]] = _mapped_at(value[path[0]], path[1:], fn)
    return copy


def _map_tuple(calls: dict[int, _Call], item: Any, rng: Generator | None = None) -> tuple[Any, ...]:
    if not isinstance(item, tuple | list):
        raise SampleError(f"expected a tuple, not {type(item).__name__}. Put .to_tuple(...) before it.")
    mapped = list(item)
    for place, (fn, wants_rng) in calls.items():
        if place >= len(mapped):
            raise SampleError(f"it has a function for element {place}, but the tuple has {len(mapped)}.")
        mapped[place] = fn(mapped[place], rng=rng) if wants_rng else fn(mapped[place])
    return tuple(mapped)
