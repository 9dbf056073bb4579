"""Keeping reports in their place in the stream, although a pool reads its input ahead."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from shardpipes._model.item import Stream
from shardpipes._stages.runtime.context import Report, Run
from shardpipes._stages.runtime.program_calls import Results


def reporting_in_step(on_workers: Callable[[Stream], Results], source: Stream, run: Run) -> Results:
    """What the source reports on its way to an item is held back until that item's result is given.

    The statistics of an unfinished pass then count the same skips as they do with no workers.
    """
    held: deque[list[Report]] = deque()

    def holding() -> Stream:
        while True:
            reports: list[Report] = []
            outer, run.report_to = run.report_to, reports.append
            try:
                pair = next(source, None)
            finally:
                held.append(reports)
                run.report_to = outer
            if pair is None:
                return
            yield pair

    def release() -> None:
        for report in held.popleft() if held else ():
            run.report(report)

    try:
        for result in on_workers(holding()):
            release()
            yield result
    except Exception:
        release()
        raise
    release()
