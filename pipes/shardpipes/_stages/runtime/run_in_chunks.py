"""The operator that runs a program on chunks of items, so that dropping some does not end the fast paths.

Which items make a batch is known only once the program has said which it keeps. So workers get chunks of the
input, and each sends back the positions of the items that it has kept, with their values in one piece. A
batch is then a few slices of such pieces. Its items and its state are those that running item by item would
give.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from shardpipes._errors import PipeError
from shardpipes._graph.stage import BatchStage
from shardpipes._model.item import Item, Origin, State, Stream, load
from shardpipes._model.keyed_random import mix
from shardpipes._model.lists import ColumnsOfChunks, RowsOfChunks
from shardpipes._model.packed_references import chosen_origins
from shardpipes._plan.nodes import DownloadMode
from shardpipes._stages.runtime.chunks import ChunkLedger, chunks_of
from shardpipes._stages.runtime.context import Context, Report, Run
from shardpipes._stages.runtime.downloads import downloading_ahead
from shardpipes._stages.runtime.empty_stream_guard import EmptyStreamGuard, report_no_batch
from shardpipes._stages.runtime.meter import Meter
from shardpipes._stages.runtime.node import Node, traced_by_uids
from shardpipes._stages.runtime.placeholders import Bypass
from shardpipes._stages.runtime.program_calls import ChunkSummary, Results, run_here
from shardpipes._stages.runtime.run_program import RunProgram
from shardpipes._stages.runtime.survey import Progress, Survey, check_whole_groups
from shardpipes._stages.runtime.unseen_fields import warning_of_unseen_fields


class _Survivors(NamedTuple):
    """Neighbours among the items that a chunk has kept."""

    origins: Sequence[Origin]
    """The origins of all the items of the chunk."""
    positions: list[int]
    first_uid: int
    values: Item
    """The item whose value is the values of all that the chunk has kept."""
    rows: slice
    is_stacked: bool
    state: State
    inputs_before: int
    """How many inputs of this pass came ahead of the chunk."""


class RunInChunks(RunProgram):
    def run(self, node: Node, context: Context, state: State) -> Stream:
        return (
            self._items(node, context, state)
            if self.batch is None
            else self._batches(node, context, state, self.batch)
        )

    def _items(self, node: Node, context: Context, state: State = None) -> Stream:
        values: Iterator[Any] = iter(())
        bypass = Bypass()
        for one in self._survivors(node, context, state, 1, bypass):
            yield from bypass.ahead_of(one.inputs_before + one.positions[0])
            values = iter(load(one.values)) if one.rows.start == 0 else values
            yield (one.first_uid, one.origins[one.positions[0]], None, next(values)), one.state
        yield from bypass.ahead_of()

    def trace(self, node: Node, progress: Progress, survey: Survey) -> Progress:
        if self.batch is not None:
            check_whole_groups(progress.labels, node.fused[-1].label)
            progress = progress.at(progress.state, progress.labels.repeat(self.batch.size))
        return traced_by_uids(node, partial(self._items, node), progress) if node.drops else progress

    def _batches(self, node: Node, context: Context, state: State, batch: BatchStage) -> Stream:
        parts: list[_Survivors] = []
        count = 0
        for part in self._survivors(node, context, state, batch.size, Bypass()):
            parts.append(part)
            count += len(part.positions)
            if count % batch.size == 0:
                yield _batch_of(parts), part.state
                parts = []
        if parts and not batch.drop_last:
            yield _batch_of(parts), parts[-1].state
        elif parts and context.is_whole_pass(state) and count < batch.size:
            report_no_batch(context.run, node.fused[-1].label, count, batch.size)

    def _survivors(
        self, node: Node, context: Context, state: State, size: int, bypass: Bypass
    ) -> Iterator[_Survivors]:
        """Give the kept items in runs. A run ends after every `size` items, and at the end of a chunk."""
        budgets = self._budgets(
            node, context, partial(self._items, node), resumed=not context.is_whole_pass(state)
        )
        advice = partial(self._advice_on_dropping, node, context)
        guard = EmptyStreamGuard(context.run, node.label, endless=node.info.endless, advice=advice)
        given = inputs_before = 0
        for outputs, failures, error, chunk in self._chunk_results(node, context, state, bypass):
            if len(outputs) < 2:  # a worker has died, or could not send the values
                assert error is not None
                raise error
            summary: ChunkSummary = load(outputs[0])
            ledger, start = ChunkLedger(chunk, summary, failures, budgets, context.run), 0
            while kept := summary.kept[start : start + size - given % size]:
                rows, after = slice(start, start + len(kept)), ledger.state_after(kept[-1])
                uid = summary.uids[start]
                yield _Survivors(
                    chunk.origins, kept, uid, outputs[1], rows, summary.is_stacked, after, inputs_before
                )
                start, given, guard.misses = rows.stop, given + len(kept), 0
            ledger.count_up_to(summary.finished)
            inputs_before += summary.finished
            if error is not None:
                ledger.release_reports(summary.finished + 1)
                raise error
            for _ in range(summary.kept[-1] + 1 if summary.kept else 0, summary.finished):
                guard.count_miss()
        for budget in budgets.values():
            budget.check_something_passed()
            budget.check_share_of_all_ranks()
        if context.is_whole_pass(state) and not given:
            guard.report_empty_pass()

    def _chunk_results(self, node: Node, context: Context, state: State, bypass: Bypass) -> Results:
        run, program, last_reports = context.run, self.program, list[Report]()
        meter, key = run.meter or Meter(), context.program_key()
        source = node.input.run(context, state)
        source = bypass.without_placeholders(source) if node.gets_placeholders else source
        chunks = chunks_of(source, program.chunk_size, run, last_reports)
        if node.download is DownloadMode.AHEAD or (node.download is not None and run.pool is None):
            chunks = downloading_ahead(chunks)
        if run.pool is None:
            results = run_here(program, key, chunks, meter.clock(program))
        else:
            results = run.pool.results(program, key, chunks, meter)
        try:
            yield from warning_of_unseen_fields(
                results, program, meter.clock(program), run, is_whole=context.is_whole_pass(state)
            )
        except PipeError:
            _report_all(run, last_reports)
            raise
        _report_all(run, last_reports)


def _report_all(run: Run, reports: list[Report]) -> None:
    for report in reports:
        run.report(report)


def _batch_of(parts: list[_Survivors]) -> Item:
    uid, origins = mix(parts[0].first_uid), chosen_origins([part[:2] for part in parts])
    form = ColumnsOfChunks if all(part.is_stacked for part in parts) else RowsOfChunks
    return uid, origins, form, [(uid, part.rows, *part.values[2:]) for part in parts]
