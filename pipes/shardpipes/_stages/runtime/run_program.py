"""The operator that runs a program, here or on workers, and keeps the state and error budgets for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from shardpipes._errors import Unfetched
from shardpipes._graph.stage import Drops
from shardpipes._model.item import NO_VALUE, Excluded, State, Stream, view
from shardpipes._model.packed_references import as_item
from shardpipes._model.state import PartlyGiven
from shardpipes._model.state_notes import POSITION
from shardpipes._plan.nodes import DownloadMode, FusedStages, Site
from shardpipes._stages.runtime.compaction import compacted
from shardpipes._stages.runtime.context import Context, Run, Trial
from shardpipes._stages.runtime.downloads import with_downloads
from shardpipes._stages.runtime.earlier_exclusions import EarlierExclusions
from shardpipes._stages.runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._stages.runtime.error_budget import ErrorBudget, SingleRank, can_run_twice
from shardpipes._stages.runtime.excluded_now import ExcludedNow
from shardpipes._stages.runtime.fan_out import FanOut, label_of_input, without_given_outputs
from shardpipes._stages.runtime.held_reports import reporting_in_step
from shardpipes._stages.runtime.meter import Meter
from shardpipes._stages.runtime.node import Node, OneForOne
from shardpipes._stages.runtime.placeholders import Bypass
from shardpipes._stages.runtime.program_calls import Results, run_here
from shardpipes._stages.runtime.survey import Progress, Survey, padded
from shardpipes._stages.runtime.unseen_fields import warning_of_unseen_fields


class RunProgram(FusedStages, OneForOne):
    """Its state shows neither how the stages were fused nor how a service has cut the work into tasks."""

    def run(self, node: Node, context: Context, state: State) -> Stream:
        if (
            self.program.fans_out
            and node.notes_exclusions
            and not ExcludedNow(node, context).sees_placeholders
        ):
            return EarlierExclusions(node, context).finishing_an_input(
                lambda then, before: self._outputs(node, *then.with_notes_of(before)), state
            )
        stream = self._outputs(node, context, state)
        return compacted(node, stream) if self.program.only_filters else stream

    def length(self, node: Node, context: Context) -> int | None:
        return None if node.drops else node.input.length(context)

    def spares_unwanted_items(self, node: Node) -> bool:
        return not node.drops and not self.program.chunk_size

    def trace(self, node: Node, progress: Progress, survey: Survey) -> Progress:
        if not node.drops:
            return progress
        context, state, _, _ = progress
        before, given = node.load_state(state, PartlyGiven(None, 0)) if self.program.fans_out else (state, 0)
        if given:  # running it verifies that the input still gives the same outputs
            next(node.run(context, state), None)
        labels, traced = progress.labels_from(given), []
        results = self._results(node, context, before)
        while len(labels) and (result := next(results, None)) is not None:
            outputs, _, error, _ = result
            count = given if given and outputs and outputs[0][2] is Excluded else len(outputs)
            if error is not None and count < len(labels):
                raise error
            own, labels, given = padded(labels, len(outputs)).tolist(), labels[count:], 0
            traced.append(label_of_input(self.program, context, outputs, own, survey))
        return progress.at(before, traced)

    def _outputs(self, node: Node, context: Context, state: State) -> Stream:
        program = self.program
        before, given = node.load_state(state, PartlyGiven(None, 0)) if program.fans_out else (state, 0)
        budgets = self._budgets(node, context, node.run, resumed=not context.is_whole_pass(state))
        counts = {budget.name: budget.note for budget in budgets.values()}
        advice = partial(self._advice_on_dropping, node, context)
        guard = EmptyStreamGuard(context.run, program.label, endless=node.info.endless, advice=advice)
        fan_out = FanOut(node, program, context) if program.fans_out else None
        gave_any = False
        for outputs, attempts, error, after in self._results(node, context, before):
            for index, failure in attempts:
                budgets[index].record(failure)
            if fan_out is not None:
                if outputs and outputs[0][2] is Excluded:
                    given = 0  # the input that was partly given may have been excluded since
                earlier_counts, counts = counts, {budget.name: budget.note for budget in budgets.values()}
                states = fan_out.states(outputs, given, before, after, complete=error is None)
                for item, (now, is_last) in zip(outputs[given:], states, strict=True):
                    # A resume runs an unfinished input again, and so counts its failures again.
                    yield item, {POSITION: now, **(counts if is_last else earlier_counts)} if counts else now
                before, given = after, 0
            elif outputs and budgets:
                noted = {POSITION: after}
                for budget in budgets.values():
                    noted[budget.name] = budget.note
                yield outputs[0], noted
            elif outputs:
                yield outputs[0], after
            if error is not None:
                raise error
            if outputs:
                gave_any, guard.misses = True, 0
            else:
                guard.count_miss()
        if fan_out is not None and given:
            raise fan_out.check.failure()  # the input that was partly given has gone
        for budget in budgets.values():
            budget.check_something_passed()
            if not program.fans_out:
                budget.check_share_of_all_ranks()
        if context.is_whole_pass(state) and not gave_any:
            guard.report_empty_pass()

    def _budgets(
        self, node: Node, context: Context, run: Callable[[Context], Stream], *, resumed: bool
    ) -> dict[int, ErrorBudget]:
        """The error budget of each step that may skip, by the step's index. A trial calls `run`."""
        skipping = [(index, step) for index, step in enumerate(self.program.steps) if step.stage.skip]
        if not skipping:
            return {}
        single_rank = SingleRank(node, context, run)
        return {
            index: ErrorBudget(step.stage.skip, step.salt, context, single_rank, resumed=resumed)
            for index, step in skipping
            if step.stage.skip
        }

    def _results(self, node: Node, context: Context, state: State) -> Results:
        meter = context.run.meter or Meter()
        if node.download is DownloadMode.ON_DEMAND:
            results = self._fetching_on_demand(node, context, state, meter)
        else:
            # A trial has no workers, so it must download for itself.
            fetch = node.download is not DownloadMode.BY_WORKERS or context.run.pool is None
            results = self._run_program(node, context, state, meter, fetch=fetch)
        if self.program.fans_out:
            results = without_given_outputs(results, self.program, context)
        return warning_of_unseen_fields(
            results,
            self.program,
            meter.clock(self.program),
            context.run,
            is_whole=context.is_whole_pass(state),
        )

    def _run_program(
        self, node: Node, context: Context, state: State, meter: Meter, *, fetch: bool
    ) -> Results:
        source = with_downloads(node.input, context, state) if fetch else node.input.run(context, state)
        passed_over: Results = (
            ([NO_VALUE], [], None, after) for _, after in islice(source, context.unwanted)
        )
        run_on = self._run_around_placeholders if node.gets_placeholders else self._run_on
        return chain(passed_over, run_on(source, node, context, meter))

    def _run_around_placeholders(self, source: Stream, node: Node, context: Context, meter: Meter) -> Results:
        bypass = Bypass()
        results = self._run_on(bypass.without_placeholders(source), node, context, meter)
        for number, result in enumerate(results):
            yield from (([item], [], None, after) for item, after in bypass.ahead_of(number))
            yield result
        yield from (([item], [], None, after) for item, after in bypass.ahead_of())

    def _run_on(self, source: Stream, node: Node, context: Context, meter: Meter) -> Results:
        run, key = context.run, context.program_key()
        if run.pool is None or node.site is not Site.WORKER:
            return run_here(self.program, key, source, meter.clock(self.program))
        on_workers = partial(run.pool.results, self.program, key, meter=meter)
        if any(Drops.BAD_ITEMS in part.drops or part.stage.users_object for part in node.input.walk()):
            return reporting_in_step(on_workers, source, run)
        return on_workers(source)

    def _fetching_on_demand(self, node: Node, context: Context, state: State, meter: Meter) -> Results:
        """A filter of keys needs no download. Once it asks for bytes, all later samples are fetched."""
        for result in self._run_program(node, context, state, meter, fetch=False):
            if isinstance(result[2], Unfetched):
                break
            state = result[3]
            yield result
        else:
            return
        yield from self._run_program(node, context, state, meter, fetch=True)

    def _advice_on_dropping(self, node: Node, context: Context) -> str:
        advice = "Check what is being dropped."
        if self.program.only_filters and node.info.shard_format is not None and not node.info.decoded:
            advice += " Ahead of decode, the values of a sample's fields are still bytes."
        if node.info.endless and can_run_twice(node):
            item, _ = next(node.input.run(replace(context, run=Run(trial=Trial("", 0)))))
            first = view(as_item(item))
            advice += f" The first item has the fields {list(first)}." if isinstance(first, Mapping) else ""
        return advice
