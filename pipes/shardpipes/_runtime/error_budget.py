"""Deciding when a stage has skipped too much.

The limits of a `Skip` are meant for one rank that reads the whole epoch without a break. Two things keep
other ways of running a graph from giving up where that rank would not:

- The counts are part of the state, so a resumed run goes on with them.
- A rank that sees only a part of the data may have been dealt all the bad samples. Before it gives up, it
  runs the stage on the start of the whole data, as a single rank would, and gives up only if that trial does.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from shardpipes._errors import PipeError
from shardpipes._graph.skip_policy import Skip
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.state_notes import note_name
from shardpipes._runtime.context import Context, Run, Trial
from shardpipes._runtime.node import Node

_LONGEST_TRIAL = 50
"""A trial tries at most this many items for each failure that the allowance permits."""


class _TrialIsOver(BaseException):
    """It is no `Exception`, which a user's generator between two stages might catch."""


class SingleRank:
    """A stage as one uninterrupted rank would run it. `run_stage` gives its stream in a context."""

    def __init__(self, node: Node, context: Context, run_stage: Callable[[Context], Iterator[Any]]) -> None:
        self._node = node
        self._context = context
        self._run_stage = run_stage
        is_split = context.world_size > 1 and node.info.differs_by_rank
        self.is_this_reader = not (is_split or context.resizes or context.turn[1] > 1)
        self.can_be_tried = not node.upstream.runs_only_once

    def gives_up(self, trial: Trial, *, until_first_item: bool = False) -> bool:
        """Run the trial, and return whether the stage raised."""
        stream = self._run_stage(self._whole(Run(trial=trial)))
        try:
            with globals_kept(), suppress(_TrialIsOver):
                deque(islice(stream, 1 if until_first_item else None), 0)
        except PipeError:
            return True
        return False

    def has_inputs(self, count: int) -> bool:
        """Whether the stage gets at least this many items in an epoch."""
        context = self._whole(Run(trial=Trial("", 0)))
        with globals_kept():
            length = self._node.input.with_proven_lengths().length(context)
            if length is None:
                length = sum(1 for _ in islice(self._node.input.run(context), count))
        return length >= count

    def _whole(self, run: Run) -> Context:
        return replace(self._context.for_all_data(), turn=(0, 1), notes={}, run=run)


class ErrorBudget:
    """The failures of one step of a graph in one epoch."""

    def __init__(
        self, policy: Skip, salt: int, context: Context, single_rank: SingleRank, *, resumed: bool
    ) -> None:
        self.name = note_name("skips", salt)
        self._policy = policy
        self._context = context
        self._single_rank = single_rank
        # A resumed run finds no counts if skipping has only just been turned on.
        self.note: tuple[int, int, bool] = tuple(context.notes.get(self.name, (0, 0, not resumed)))
        """What a state records under `name`: the tries, the failures, and whether none was missed."""
        self._tried, self._failed, self._counted_from_start = self.note
        self._sees_everything = self._counted_from_start and single_rank.is_this_reader
        trial = context.run.trial
        self._last_try = trial.tries if trial is not None and trial.budget == self.name else None
        self._last_error: PipeError | None = None

    def record_successes(self, count: int) -> None:
        self._tried += count
        self.note = self._tried, self._failed, self._counted_from_start

    def pass_until(self, tried: int) -> None:
        """Count the attempts up to this number as successes."""
        self.record_successes(tried - self._tried)
        self._end_trial_if_due()

    def record(self, error: PipeError | None) -> None:
        """Count one attempt, and raise if it is a failure that exceeds the budget."""
        self._tried += 1
        if error is not None:
            self._failed += 1
            self._last_error = error
            if self._is_over_limit(self._tried) and self._single_rank_gives_up():
                raise self._exceeded(error)
            self._context.run.report_skip(error.stage or "", str(error))
        self.note = self._tried, self._failed, self._counted_from_start
        self._end_trial_if_due()

    def _end_trial_if_due(self) -> None:
        if self._last_try is not None and self._tried >= self._last_try:
            raise _TrialIsOver

    def check_something_passed(self) -> None:
        """Raise at the end of an epoch if every item has failed, even within the allowance."""
        if self._last_error is None or self._failed < self._tried or self._policy.share == 1:
            return
        if self._counted_from_start and (
            self._decides_alone or self._single_rank.gives_up(self._trial(None), until_first_item=True)
        ):
            raise self._giving_up(self._last_error, "so nothing is left")

    def check_share_of_all_ranks(self) -> None:
        """Raise at the end of an epoch if this rank alone has skipped more than all ranks together may.

        A trial sees only the start of the data, and so misses damage that is all near its end.
        """
        if self._last_error is None or self._decides_alone or not self._counted_from_start:
            return
        if self._context.resizes or not self._is_over_limit(self._tried * self._context.world_size):
            return
        share = self._policy.share
        if not share or not self._single_rank.has_inputs(int(self._failed / share)):
            raise self._exceeded(self._last_error)

    @property
    def _decides_alone(self) -> bool:
        return bool(self._sees_everything or not self._single_rank.can_be_tried)

    def _is_over_limit(self, tried: int) -> bool:
        return bool(self._failed > max(self._policy.allowance, self._policy.share * tried))

    def _single_rank_gives_up(self) -> bool:
        if self._decides_alone:
            return True
        # A trial is costly, so there is one each time that the number of failures has doubled.
        multiple, rest = divmod(self._failed, self._policy.allowance + 1)
        is_due = rest == 0 and multiple.bit_count() == 1
        return is_due and self._single_rank.gives_up(self._trial(2 * self._tried))

    def _trial(self, tries: int | None) -> Trial:
        longest = _LONGEST_TRIAL * max(self._policy.allowance + 1, Skip.allowance)
        return Trial(self.name, min(tries or longest, longest))

    def _exceeded(self, last: PipeError) -> PipeError:
        return self._giving_up(last, f"more than the {self._policy.share:.0%} that may be skipped")

    def _giving_up(self, last: PipeError, reason: str) -> PipeError:
        last.args = (
            f"{self._failed} of {self._tried} have failed, {reason}. Mend the cause, or allow more with "
            f"on_error=sp.Skip(share=...). The last failure: {last.args[0]}",
        )
        return last
