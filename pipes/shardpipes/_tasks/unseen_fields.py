"""Warning about a field that a stage was told to work on, and that no sample has.

One sample that lacks such a field is no error, since fields may be optional. So a misspelt name would
otherwise pass in silence.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from shardpipes._errors import plural, suggestion
from shardpipes._plan.program import Program
from shardpipes._runtime.context import Run
from shardpipes._runtime.meter import Clock
from shardpipes._tasks.tasks import Task

_ENOUGH_SAMPLES = 1000


def warning_of_unseen_fields(
    tasks: Iterator[Task], program: Program, clock: Clock, run: Run, *, is_whole: bool
) -> Iterator[Task]:
    """Pass the tasks on, and warn when it is time. `is_whole` says that they start with the epoch."""
    watched = [pair for pair in _programs_and_clocks(program, clock) if pair[1].unseen_fields]
    return _watching(tasks, watched, run, is_whole) if watched else tasks


def _programs_and_clocks(program: Program | None, clock: Clock | None) -> Iterator[tuple[Program, Clock]]:
    while program is not None and clock is not None:
        yield program, clock
        program, clock = program.each, clock.each


def _watching(
    tasks: Iterator[Task], watched: list[tuple[Program, Clock]], run: Run, is_whole: bool
) -> Iterator[Task]:
    try:
        for task in tasks:
            _warn(watched, run.report_warning, _ENOUGH_SAMPLES)
            yield task
            if not any(clock.unseen_fields for _, clock in watched):
                yield from tasks
                return
    finally:
        # A later stage such as `header` may end the epoch early. The report counts only if the epoch ends.
        if is_whole:
            _warn(watched, run.report_at_end, 1)


def _warn(
    watched: list[tuple[Program, Clock]], report: Callable[[str, str], None], least_samples: int
) -> None:
    for program, clock in watched:
        for index, names in sorted(clock.unseen_fields):
            if (samples := clock.calls[index + 1]) >= least_samples:
                clock.unseen_fields.remove((index, names))
                seen = sorted(clock.example_fields)
                report(
                    program.steps[index].label,
                    f"it names the field {';'.join(names)!r}, which none of {plural(samples, 'sample')} has. "
                    f"They have fields such as {seen}.{suggestion(names[0], seen)}",
                )
