"""Cutting a stream into chunks, and keeping count of what became of their items."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from shardpipes._errors import PipeError
from shardpipes._model.item import Item, Origin, State, Stream
from shardpipes._model.lists import make_batch
from shardpipes._model.state_notes import POSITION
from shardpipes._stages.runtime.context import Report, Run
from shardpipes._stages.runtime.error_budget import ErrorBudget
from shardpipes._stages.runtime.program_calls import Attempts, ChunkSummary


class Chunk(NamedTuple):
    """What the planner remembers of a chunk while a worker runs it. It travels in the place of a state."""

    origins: Sequence[Origin]
    states: Sequence[State]
    reports: deque[tuple[int, Report]]
    """What the stages upstream have reported, each with the position of the item that they were making."""


class _HeldReports(list[Any]):
    """It notes with each report how many items had been collected by then."""

    def __init__(self, collected: list[Any]) -> None:
        self._collected = collected

    def append(self, report: Any) -> None:
        super().append((len(self._collected), report))


def chunks_of(source: Stream, size: int, run: Run, last_reports: list[Report]) -> Stream:
    """Give lists of `size` items, each with its `Chunk`. An error comes after the items that precede it.

    Whatever is reported after the last item goes into `last_reports`.
    """
    while True:
        pairs: list[Any] = []
        held, error = _HeldReports(pairs), None
        outer, run.report_to = run.report_to, held.append
        try:
            pairs.extend(islice(source, size))
        except PipeError as upstream:
            error = upstream
        finally:
            run.report_to = outer
        last_reports += [report for position, report in held if position == len(pairs)]
        count = len(pairs)
        if pairs:
            yield _chunk(pairs, deque(entry for entry in held if entry[0] < count))
        if error is not None:
            raise error
        if count < size:
            return


def _chunk(pairs: list[Any], reports: deque[tuple[int, Report]]) -> tuple[Item, Chunk]:
    """Empty `pairs`, so that nothing but the chunk's item keeps the samples' bytes in the spool."""
    members, states = zip(*pairs, strict=True)
    pairs.clear()
    item = make_batch(list(members))
    return item, Chunk(item[1], states, reports)


class ChunkLedger:
    """It goes through a finished chunk in order, and counts its items in the error budgets of the steps."""

    def __init__(
        self,
        chunk: Chunk,
        summary: ChunkSummary,
        failures: Attempts,
        budgets: dict[int, ErrorBudget],
        run: Run,
    ) -> None:
        self._chunk = chunk
        self._drops = deque(summary.drops if budgets else ())
        self._errors = deque(error for _, error in failures)
        self._budgets = budgets
        self._run = run
        self._counted = 0

    def state_after(self, position: int) -> State:
        """The state that the stream would have after this item if its items came one by one."""
        self.count_up_to(position + 1)
        state = self._chunk.states[position]
        notes = {budget.name: budget.note for budget in self._budgets.values()}
        return {POSITION: state, **notes} if notes else state

    def count_up_to(self, end: int) -> None:
        while self._drops and self._drops[0][0] < end:
            position, step, has_failed = self._drops.popleft()
            self._count_kept(position)
            self.release_reports(position + 1)
            for index, budget in self._budgets.items():
                if index <= step:
                    budget.record(self._errors.popleft() if has_failed and index == step else None)
            self._counted += 1
        self._count_kept(end)
        self.release_reports(end)

    def release_reports(self, end: int) -> None:
        reports = self._chunk.reports
        while reports and reports[0][0] < end:
            self._run.report(reports.popleft()[1])

    def _count_kept(self, end: int) -> None:
        for budget in self._budgets.values():
            budget.record_successes(end - self._counted)
            budget.end_trial_if_due()
        self._counted = end
