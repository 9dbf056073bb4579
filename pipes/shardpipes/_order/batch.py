"""Stages that make batches and take them apart."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shardpipes._errors import SampleError
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import BatchStage
from shardpipes._model.blocks import Blocks, Cursor, alone, last_state
from shardpipes._model.item import State, snapshot
from shardpipes._model.lists import make_batch
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.context import Context
from shardpipes._runtime.empty_stream_guard import report_no_batch
from shardpipes._runtime.node import Node, TracedByRank
from shardpipes._runtime.survey import Progress, Survey, check_whole_groups


@builtin
def batch(pipe: Pipe, n: int, drop_last: bool = False) -> Pipe:
    """Group items into lists of `n`. The last list may be shorter, unless `drop_last` drops it.

    >>> list(sp.from_iterable(range(5)).batch(2))
    [[0, 1], [2, 3], [4]]
    """
    size = checks.whole_number("batch", "n", n, least=1)
    stage = _Batch(size, checks.flag("batch", "drop_last", drop_last))
    return add_stage(pipe, stage, kind=Kind.BATCHES, batched=True, decodes_each=False)


@builtin
def unbatch(pipe: Pipe) -> Pipe:
    """Take each batch apart into its items. A batch is a list, an array, or a tuple or dict of columns.

    >>> list(sp.from_iterable([{"__key__": "k", "x": [1, 2]}]).unbatch())
    [{'__key__': 'k', 'x': 1}, {'__key__': 'k', 'x': 2}]
    """
    stage = ItemStage("unbatch", _distinct_rows, Returns.ITEMS)
    return add_stage(pipe, stage, kind=Kind.UNKNOWN, batched=False)


class _Batch(BatchStage, TracedByRank):
    """Groups items into lists. Its state is the state of its input after the batch's last item."""

    name = "batch"
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        source = Cursor(node.input.blocks(context, state))
        while parts := list(source.first(self.size)):
            if self.drop_last and (count := sum(len(items) for items, _ in parts)) < self.size:
                if context.is_whole_pass(state):
                    report_no_batch(context.run, node.label, count, self.size)
                return
            state = last_state(parts[-1])
            yield alone(make_batch([items for items, _ in parts]), state)
            del parts  # their bytes may leave the spool

    def length(self, node: Node, context: Context) -> int | None:
        return None if (items := node.input.length(context)) is None else self._batches_of(items)

    def trace(self, node: Node, progress: Progress, survey: Survey) -> Progress:
        check_whole_groups(progress.labels, node.label)
        return progress.at(progress.state, progress.labels.repeat(self.size))

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        return self._batches_of(node.input.count_after(context, state, limit * self.size, survey))

    def skipped(self, node: Node, context: Context, state: State, count: int) -> tuple[State, int]:
        state, items = node.input.skipped(context, state, count * self.size)
        return state, self._batches_of(items)

    def _batches_of(self, items: int) -> int:
        return items // self.size if self.drop_last else -(-items // self.size)

    def signature(self) -> dict[str, Any]:
        return {"n": self.size, "drop_last": self.drop_last}


def _distinct_rows(columns: Any) -> list[Any]:
    """Return the rows of a batch.

    If a list holds one object several times, the rows are copied, because a later function may edit each.
    """
    rows = rows_of(columns)
    repeats = type(columns) is list and len(set(map(id, rows))) < len(rows)
    return list(map(snapshot, rows)) if repeats else rows


def rows_of(columns: Any) -> list[Any]:
    """Split a list, an array, or a tuple or dict of columns into its rows."""
    if isinstance(columns, Mapping):
        # A record that was stored as a batch has one key and one URL for all its rows.
        shared = [name for name, value in columns.items() if str(name)[:2] == "__" and isinstance(value, str)]
        names = [name for name in columns if name not in shared]
        rows = rows_of(tuple(columns[name] for name in names))
        return [{**columns, **dict(zip(names, row, strict=True))} for row in rows]
    if isinstance(columns, tuple):
        parts = [rows_of(column) for column in columns]
        if len({len(part) for part in parts}) > 1:
            raise SampleError(f"its columns differ in length: {[len(part) for part in parts]}.")
        make = getattr(columns, "_make", tuple)
        return [make(row) for row in zip(*parts, strict=True)]
    if isinstance(columns, list | range) or getattr(columns, "ndim", 0) > 0:
        return list(columns)
    raise SampleError(f"{type(columns).__name__} has no rows: expected a list, an array, or columns of them.")
