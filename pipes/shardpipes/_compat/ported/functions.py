"""Stages that call a user's function on an item, or on some columns of it."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from shardpipes._errors import GraphError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe
from shardpipes._order.batch import batch
from shardpipes._transforms import functions


class OnColumns:
    """A user's function that is called on the columns `input_col` of an item, or else on the whole item."""

    def __init__(self, stage: str, fn: Any, input_col: Any = None, output_col: Any = None) -> None:
        if isinstance(output_col, list | tuple) and len(output_col) == 1:
            [output_col] = output_col
        if output_col is not None and (input_col is None or isinstance(output_col, list | tuple)):
            raise GraphError("output_col must be one column, and needs an input_col.", stage=stage)
        self.fn = checks.function(stage, fn)
        self.__name__ = getattr(fn, "__name__", type(fn).__name__)
        is_several = isinstance(input_col, list | tuple)
        self._inputs = list(input_col) if is_several else [] if input_col is None else [input_col]
        self._output = output_col

    def __call__(self, item: Any) -> Any:
        return self.fn(*[item[column] for column in self._inputs]) if self._inputs else self.fn(item)

    def with_result(self, item: Any, result: Any) -> Any:
        """Put a result into the item: into `output_col`, or else in the place of the input columns."""
        if not self._inputs:
            return result
        columns = list(item) if isinstance(item, tuple) else item
        if self._output is None:
            columns[self._inputs[0]] = result
            for used in sorted(self._inputs[1:], reverse=True):
                del columns[used]
        elif self._output == -1:
            columns.append(result)
        else:
            columns[self._output] = result
        return tuple(columns) if isinstance(item, tuple) else columns


class _ReplacingColumns(OnColumns):
    def __call__(self, item: Any) -> Any:
        return self.with_result(item, super().__call__(item))


def map(datapipe: Pipe, fn: Any, input_col: Any = None, output_col: Any = None, **options: Any) -> Pipe:
    """Replace each item with `fn(item)`, or only its columns `input_col`. The `output_col` -1 appends."""
    if input_col is not None or output_col is not None:
        fn = _ReplacingColumns("map", fn, input_col, output_col)
    return functions.map(datapipe, fn, **options)


def filter(datapipe: Pipe, filter_fn: Any, input_col: Any = None, **options: Any) -> Pipe:
    """Keep the items for which `filter_fn` is true. It gets the item, or its columns `input_col`."""
    fn = filter_fn if input_col is None else OnColumns("filter", filter_fn, input_col)
    return functions.filter(datapipe, fn, **options)


def flatmap(datapipe: Pipe, fn: Any = None, input_col: Any = None, **options: Any) -> Pipe:
    """Replace each item with all that `fn` returns. Without `fn`, the item itself is taken apart."""
    fn = _unchanged if fn is None else fn
    return functions.flatmap(
        datapipe, fn if input_col is None else OnColumns("flatmap", fn, input_col), **options
    )


def _unchanged(*columns: Any) -> Any:
    return columns[0] if len(columns) == 1 else columns


def map_batches(datapipe: Pipe, fn: Any, batch_size: int, input_col: Any = None, **options: Any) -> Pipe:
    """Call `fn` on lists of `batch_size` items or of their columns, and give all that it returns."""
    if input_col is not None:
        fn = partial(_on_columns_of_each, checks.function("map_batches", fn), input_col)
    return functions.flatmap(batch(datapipe, batch_size), fn, **options)


def _on_columns_of_each(fn: Callable[[list[Any]], Any], input_col: Any, items: list[Any]) -> Any:
    if isinstance(input_col, list | tuple):
        return fn([[item[column] for column in input_col] for item in items])
    return fn([item[input_col] for item in items])


def threadpool_map(
    source_datapipe: Pipe,
    fn: Any,
    input_col: Any = None,
    output_col: Any = None,
    scheduled_tasks: int = 128,
    max_workers: int | None = None,
    **threadpool_kwargs: Any,
) -> Pipe:
    """Do as `map` does, in threads that work on up to `scheduled_tasks` items. `fn` is not seeded."""
    size = checks.whole_number("threadpool_map", "scheduled_tasks", scheduled_tasks, least=1)
    if max_workers is not None:
        checks.whole_number("threadpool_map", "max_workers", max_workers, least=1)
    call = _ReplacingColumns("threadpool_map", fn, input_col, output_col)
    make_pool = partial(ThreadPoolExecutor, max_workers, **threadpool_kwargs)
    return functions.map_batches(source_datapipe, partial(_in_threads, call, make_pool), size)


def _in_threads(fn: OnColumns, make_pool: Callable[[], ThreadPoolExecutor], items: list[Any]) -> list[Any]:
    with make_pool() as pool:
        return list(pool.map(fn, items))


def async_map_batches(
    source_datapipe: Pipe,
    async_fn: Callable[..., Awaitable[Any]],
    batch_size: int,
    input_col: Any = None,
    output_col: Any = None,
    max_concurrency: int = 32,
    flatten: bool = True,
) -> Pipe:
    """Do as `map` does with a coroutine function, whose calls on `batch_size` items run side by side."""
    call = OnColumns("async_map_batches", async_fn, input_col, output_col)
    limit = checks.whole_number("async_map_batches", "max_concurrency", max_concurrency, least=1)
    on_list = partial(_awaited, call, limit)
    if flatten:
        return functions.map_batches(source_datapipe, on_list, batch_size)
    return functions.map(batch(source_datapipe, batch_size), on_list)


def _awaited(fn: OnColumns, max_concurrency: int, items: Iterable[Any]) -> list[Any]:
    places = asyncio.Semaphore(max_concurrency)

    async def one(item: Any) -> Any:
        async with places:
            return fn.with_result(item, await fn(item))

    async def all_of_them() -> list[Any]:
        return await asyncio.gather(*builtins.map(one, items))

    with ThreadPoolExecutor(1) as thread:  # the calling thread may have a loop already, as a notebook's has
        return thread.submit(asyncio.run, all_of_them()).result()
