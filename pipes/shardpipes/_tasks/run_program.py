"""The operator that runs a program, here or on workers, and keeps the state and error budgets for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from shardpipes._changes.earlier_exclusions import EarlierExclusions
from shardpipes._changes.excluded_now import ExcludedNow
from shardpipes._errors import Unfetched
from shardpipes._model.blocks import Blocks, Cursor, Numbered, in_blocks, one_by_one
from shardpipes._model.item import NO_VALUE, Excluded, Item, State, view
from shardpipes._model.state import PartlyGiven
from shardpipes._plan.nodes import DownloadMode, FusedStages, Site
from shardpipes._runtime.compaction import compacted
from shardpipes._runtime.context import Context, Run, Trial
from shardpipes._runtime.downloads import downloaded
from shardpipes._runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._runtime.error_budget import ErrorBudget, SingleRank
from shardpipes._runtime.meter import Meter
from shardpipes._runtime.node import Node, OneForOne
from shardpipes._runtime.survey import Progress, Survey, padded
from shardpipes._tasks.fan_out import FanOut, label_of_input, new_outputs
from shardpipes._tasks.outputs import Boundary, Budgets, stretches
from shardpipes._tasks.tasks import Feed, Task, run_here
from shardpipes._tasks.unseen_fields import warning_of_unseen_fields


class RunProgram(FusedStages, OneForOne):
    """Its state shows neither how the stages were fused nor how a service has cut the work into tasks."""

    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        if not self.program.fans_out:
            blocks = self._one_for_one(node, context, state)
            return compacted(node, blocks) if self.program.only_filters else blocks
        if not node.notes_exclusions or ExcludedNow(node, context).sees_placeholders:
            return self._several_for_one(node, context, state)
        stream = EarlierExclusions(node, context).finishing_an_input(
            lambda then, before: one_by_one(self._several_for_one(node, *then.with_notes_of(before))), state
        )
        return in_blocks(stream)

    def length(self, node: Node, context: Context) -> int | None:
        return None if node.drops else node.input.length(context)

    def spares_unwanted_items(self, node: Node) -> bool:
        return not node.drops

    def trace(self, node: Node, progress: Progress, survey: Survey) -> Progress:
        if not node.drops:
            return progress
        context, state, _, _ = progress
        before, given = node.load_state(state, PartlyGiven(None, 0)) if self.program.fans_out else (state, 0)
        if given:  # running it verifies that the input still gives the same outputs
            next(node.run(context, state), None)
        labels, traced = progress.labels_from(given), []
        inputs = self._by_input(node, context, before, {})
        while len(labels) and (found := next(inputs, None)) is not None:
            outputs = found[0]
            count = given if given and outputs and outputs[0][2] is Excluded else len(outputs)
            own, labels, given = padded(labels, len(outputs)).tolist(), labels[count:], 0
            traced.append(label_of_input(self.program, context, outputs, own, survey))
        return progress.at(before, traced)

    def _one_for_one(self, node: Node, context: Context, state: State) -> Blocks:
        budgets, guard = self._budgets(node, context, state), self._guard(node, context)
        source, gave_any = Cursor(node.input.blocks(context, state)), False
        for items, state_after in source.first(context.unwanted):
            yield Numbered(range(len(items)), lambda _: NO_VALUE), state_after
            del items  # they must not count as wanted
        for task in self._tasks(node, context, state, source):
            if task.is_uneventful:
                gave_any, guard.misses = True, 0
                yield task.outputs.pop(), task.state_after
                continue
            for blocks, misses, _, _ in stretches(task, budgets, context.run):
                for block in blocks:
                    gave_any, guard.misses = True, 0
                    yield block
                    del block  # its bytes may leave the spool
                for _ in range(misses):
                    guard.count_miss()
        for budget in budgets.values():
            budget.check_something_passed()
            budget.check_share_of_all_ranks()
        if context.is_whole_pass(state) and not gave_any:
            guard.report_empty_pass()

    def _several_for_one(self, node: Node, context: Context, state: State) -> Blocks:
        start, given = node.load_state(state, PartlyGiven(None, 0))
        budgets, guard = self._budgets(node, context, state), self._guard(node, context)
        before = Boundary(start, {budget.name: budget.note for budget in budgets.values()})
        fan_out, gave_any = FanOut(node, self.program, context), False
        for outputs, after, is_complete in self._by_input(node, context, start, budgets):
            if outputs and outputs[0][2] is Excluded:
                given = 0  # the input that was partly given may have been excluded since
            if (block := fan_out.block(outputs, given, before, after, complete=is_complete))[0]:
                yield block
            before, given = after, 0
            if outputs:
                gave_any, guard.misses = True, 0
            else:
                guard.count_miss()
        if given:
            raise fan_out.check.failure()  # the input that was partly given has gone
        for budget in budgets.values():
            budget.check_something_passed()
        if context.is_whole_pass(state) and not gave_any:
            guard.report_empty_pass()

    def _by_input(
        self, node: Node, context: Context, state: State, budgets: Budgets
    ) -> Iterator[tuple[list[Item], Boundary, bool]]:
        """Give each input's outputs, the place after it, and whether it is done."""
        is_new = new_outputs(self.program, context)
        for task in self._tasks(node, context, state, Cursor(node.input.blocks(context, state))):
            for blocks, _, ending, is_complete in stretches(task, budgets, context.run, singly=True):
                outputs = [item for items, _ in blocks for item in items if is_new(item)]
                yield outputs, ending(), is_complete

    def _guard(self, node: Node, context: Context) -> EmptyStreamGuard:
        advice = partial(self._advice_on_dropping, node, context)
        return EmptyStreamGuard(context.run, self.program.label, endless=node.info.endless, advice=advice)

    def _budgets(self, node: Node, context: Context, state: State) -> Budgets:
        skipping = [(index, step) for index, step in enumerate(self.program.steps) if step.stage.skip]
        if not skipping:
            return {}
        single_rank, resumed = SingleRank(node, context, node.run), not context.is_whole_pass(state)
        return {
            index: ErrorBudget(step.stage.skip, step.salt, context, single_rank, resumed=resumed)
            for index, step in skipping
            if step.stage.skip
        }

    def _tasks(self, node: Node, context: Context, state: State, source: Cursor) -> Iterator[Task]:
        meter = context.run.meter or Meter()
        if node.download is DownloadMode.ON_DEMAND:
            tasks = self._fetching_on_demand(node, context, state, source, meter)
        else:
            # A trial has no workers, so it must download for itself.
            by_workers = node.download is DownloadMode.BY_WORKERS and context.run.pool is not None
            tasks = self._run_on(
                source, node, context, meter, fetch=node.download is not None and not by_workers
            )
        clock, is_whole = meter.clock(self.program), context.is_whole_pass(state)
        return warning_of_unseen_fields(tasks, self.program, clock, context.run, is_whole=is_whole)

    def _run_on(
        self, source: Cursor, node: Node, context: Context, meter: Meter, *, fetch: bool
    ) -> Iterator[Task]:
        run, program = context.run, self.program
        source = Cursor(downloaded(source, program.chunk_size or 1)) if fetch else source
        feed = Feed(source, program, context.program_key(), run, has_placeholders=node.gets_placeholders)
        if run.pool is None or node.site is not Site.WORKER:
            return run_here(feed, meter.clock(program))
        return run.pool.results(feed, meter)

    def _fetching_on_demand(
        self, node: Node, context: Context, state: State, source: Cursor, meter: Meter
    ) -> Iterator[Task]:
        """A filter of keys needs no download. Once it asks for bytes, all later samples are fetched."""
        for task in self._run_on(source, node, context, meter, fetch=False):
            outcome = task.outcome
            assert outcome is not None
            if needs_bytes := isinstance(outcome.error, Unfetched):
                outcome.error, task.ahead = None, [one for one in task.ahead if one[0] < outcome.finished]
                outcome.skips = [one for one in outcome.skips if one.parent < outcome.finished]
            state = task.state_after(outcome.finished - 1) if outcome.finished else state
            yield task
            if needs_bytes:
                break
        else:
            return
        source.close()
        yield from self._run_on(Cursor(node.input.blocks(context, state)), node, context, meter, fetch=True)

    def _advice_on_dropping(self, node: Node, context: Context) -> str:
        advice = "Check what is being dropped."
        if self.program.only_filters and node.info.shard_format is not None and not node.info.decoded:
            advice += " Ahead of decode, the values of a sample's fields are still bytes."
        if node.info.endless and not node.upstream.runs_only_once:
            item, _ = next(node.input.run(replace(context, run=Run(trial=Trial("", 0)))))
            first = view(item)
            advice += f" The first item has the fields {list(first)}." if isinstance(first, Mapping) else ""
        return advice
