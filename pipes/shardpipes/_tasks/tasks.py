"""Tasks, each of which has neighbouring items of a stream for one program, and cutting a stream into them."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Any

from shardpipes._errors import PipeError
from shardpipes._model.blocks import Block, Cursor, Items, StateAfter, joined, part_of, taken
from shardpipes._model.item import Form, State, locate
from shardpipes._model.lists import Chunk, ChunkRows
from shardpipes._model.reference_table import origins_of, placeholders_in
from shardpipes._plan.program import Program, ProgramKey
from shardpipes._runtime.context import Message, Report, Run
from shardpipes._runtime.meter import Clock
from shardpipes._tasks.program_calls import Outcome, group_size, run_program
from shardpipes._traffic import Traffic


class InputStates:
    """The stream's state after each item of a task, whose items may stem from several blocks."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.of_blocks: list[StateAfter] = []

    def __call__(self, position: int) -> State:
        block = bisect_right(self.starts, position) - 1
        return self.of_blocks[block](position - self.starts[block])


@dataclass(eq=False, slots=True)
class Task:
    program: Program
    key: ProgramKey
    items: Items
    state_after: StateAfter
    ahead: list[tuple[int, Message | Block | PipeError]]
    """What else the input has given ahead of the item at each position: reports, placeholders or an error."""
    cancelled: bool = False
    outcome: Outcome | None = None
    """This is `None` until the task is done."""
    outputs: list[Items] = field(default_factory=list)
    seconds: float = 0
    size: int = 0
    """The number of bytes that the executor has counted for the task, by which prefetching is limited."""
    clock: Clock | None = None
    traffic: Traffic | None = None
    """The worker's traffic, if the worker is in another process."""

    def finish(self, outcome: Outcome, form: Form | None = None) -> None:
        """Make items of the outcome's values, which are data of this form. The inputs may leave the spool."""
        parents, uids, values = outcome.parents, outcome.uids, outcome.values
        if self.program.only_filters:
            self.outputs = [taken(self.items, parents)]
        elif not self.program.chunk_size:
            origins = origins_of(self.items)
            origins = list(origins) if len(origins) > 1 else origins
            self.outputs = [
                [(uids[at], origins[parent], form, values[at]) for at, parent in enumerate(parents)]
            ]
        else:
            origins, stop = taken(origins_of(self.items), parents), 0
            for value, (count, is_stacked, lengths) in zip(values, outcome.chunks, strict=True):
                start, stop = stop, stop + count
                chunk = Chunk(form, value, self.program.feeds_a_batch, is_stacked, lengths)
                self.outputs.append(ChunkRows(chunk, range(count), uids[start:stop], origins[start:stop]))
        self.outcome, self.items, outcome.values = outcome, [], []

    @property
    def is_uneventful(self) -> bool:
        """Whether each item has given one output, all in one piece, with nothing to report."""
        outcome = self.outcome
        assert outcome is not None
        is_quiet = not (self.ahead or outcome.tries or outcome.error) and len(self.outputs) == 1
        return is_quiet and len(outcome.parents) == outcome.finished > 0

    def fail(self, error: PipeError) -> None:
        """Finish the task with an error that is blamed on its first item."""
        self.finish(Outcome(error=locate(error, self.program.label, self.items[0][1])))

    def output_cursor(self) -> Cursor:
        """Hand over the outputs. In the place of its state, each has the position of its parent."""
        assert self.outcome is not None
        parents, blocks, start = self.outcome.parents, [], 0
        for items in filter(len, self.outputs):
            blocks.append((items, parents[start : (start := start + len(items))].__getitem__))
        self.outputs = []
        return Cursor(blocks.pop(0) for _ in range(len(blocks)))


class Feed:
    """Cuts a program's input into tasks. What the input reports waits in the task until its turn has come."""

    def __init__(
        self, source: Cursor, program: Program, key: ProgramKey, run: Run, *, has_placeholders: bool
    ) -> None:
        self.program, self.has_ended = program, False
        self._source, self._key, self._run, self._has_placeholders = source, key, run, has_placeholders
        self._ahead: list[tuple[int, Any]] = []
        self._count = 0

    def next_task(self, count: int, seconds: float) -> Task:
        """Take up to `count` items. After so many seconds, take only what completes a chunk."""
        is_alone = count == 1 and not (seconds or self._has_placeholders)  # no report has to wait then
        if is_alone and (block := self._source.take(1)) is not None:
            return Task(self.program, self._key, [block[0][0]], block[1], [])
        run, unit, deadline = self._run, self.program.chunk_size or 1, perf_counter() + seconds
        parts, states, self._count, self._ahead = [], InputStates(), 0, []
        outer, run.report_to = run.report_to, partial(self._hold, run.report_to or run.report_now)
        try:
            while self._count < count and (block := self._source.take(count - self._count)) is not None:
                for items, state_after in (
                    self._without_placeholders(block) if self._has_placeholders else (block,)
                ):
                    parts.append(items)
                    states.starts.append(self._count)
                    states.of_blocks.append(state_after)
                    self._count += len(items)
                if self._count and perf_counter() > deadline:
                    count = min(count, math.ceil(self._count / unit) * unit)
            self.has_ended = self._count < count
        except PipeError as error:
            self._ahead.append((self._count, error))
            self.has_ended = True
        finally:
            run.report_to = outer
        task = Task(self.program, self._key, joined(parts), states, self._ahead)
        if not parts:
            task.finish(Outcome())
        return task

    def _hold(self, report_at_once: Callable[[Message], None], report: Message) -> None:
        if type(report) is Report and report.kind == "warning":  # it may be that no item ever follows
            report_at_once(report)
        else:
            self._ahead.append((self._count, report))

    def _without_placeholders(self, block: Block) -> Iterator[Block]:
        stop = 0
        for is_placeholder, run in groupby(placeholders_in(block[0]) or [False] * len(block[0])):
            part = part_of(block, range(stop, stop := stop + len(list(run))))
            if is_placeholder:
                self._ahead.append((self._count, part))
            else:
                yield part


def run_here(feed: Feed, clock: Clock) -> Iterator[Task]:
    """Run each task in the calling thread. A user's function runs on an item only when that is wanted."""
    program = feed.program
    while not feed.has_ended:
        task = feed.next_task(
            program.chunk_size or (group_size(program) if program.is_unobservable else 1), 0
        )
        if task.outcome is None:
            task.finish(run_program(program, task.key, task.items, clock))
        yield task
