"""Choosing how an epoch goes on after a change, and making the position from which it does.

A new number of ranks or a new batch size only *hands the lanes over*. Any other change needs a *ledger* of
the samples that have been given. So does a new number of lanes, which a graph that names none gets if the
ranks do not divide them. There a *resize record* can take the ledger's place: it keeps the old lanes, and
each new lane is a share of them. It works for any graph, but lanes that share an old one must each read it.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Literal, TypeAlias

import numpy as np

from shardpipes._build.tree import build
from shardpipes._errors import GraphError, PipeError, StateError, plural
from shardpipes._exec.services.distributed import Ranks
from shardpipes._graph.pipe import Pipe, carries, exclusions_of, info_of
from shardpipes._graph.stage import BatchStage, Drops, Effect
from shardpipes._loader.position import LoaderPosition
from shardpipes._loader.resuming.comparison import Comparison
from shardpipes._loader.resuming.handover import (
    Handover,
    batches_after_lanes,
    can_hand_over,
    named_lanes,
    started_on,
)
from shardpipes._loader.resuming.remaining import (
    SampleCount,
    samples_left,
    steps_of_short_epoch,
    up_to_users_stage,
)
from shardpipes._loader.state import SavedState
from shardpipes._model.garbage_collector import collector_paused
from shardpipes._model.global_generators import globals_kept
from shardpipes._model.state import ResizeRecord, base_number
from shardpipes._model.stream_info import Kind
from shardpipes._order.recent_counts import noted_counts
from shardpipes._plan.nodes import PlanNode, SplitMethod, nodes_of
from shardpipes._plan.planner import planned
from shardpipes._plan.split import ResizeStage
from shardpipes._runtime.change import CannotAdapt
from shardpipes._runtime.context import Run, Trial, log
from shardpipes._runtime.survey import GIVEN, CannotSurvey, Progress, Survey

OnChange: TypeAlias = Literal["raise", "continue"]

_MOST_STEPS_TO_TRY = 1000


def checked_on_change(value: Any) -> OnChange:
    if value not in ("raise", "continue"):
        raise GraphError(f'on_change must be "raise" or "continue", not {value!r}.')
    return value  # type: ignore[no-any-return]


@collector_paused()
def continued(
    saved: SavedState, pipe: Pipe, on_change: OnChange, ranks: Ranks, *, has_added_stages: bool
) -> LoaderPosition:
    """Return the position from which `pipe` goes on from a state, or raise if it differs and may not."""
    position = saved.position
    # In a pipe that carries on, the end of an epoch is a position in the stream like any other.
    in_stream = position._replace(finished=False) if position.finished and carries(pipe) else position
    comparison = Comparison(saved._replace(position=in_stream), pipe, is_thorough=on_change == "continue")
    if not comparison.changes:
        return position if has_added_stages else _with_new_exclusions(position, pipe, ranks)
    if has_added_stages and in_stream.under_way:
        comparison.obstacles.append("the reading service changes the graph, or keeps a position of its own.")
    if on_change == "raise" or comparison.obstacles:
        raise _refusal(comparison, position, on_change)
    if in_stream.under_way:
        try:
            in_stream = _changed(in_stream, comparison, ranks)
        except PipeError as obstacle:
            comparison.obstacles.append(_in_words(obstacle))
            raise _refusal(comparison, position, on_change) from None
    changed = in_stream._replace(finished=position.finished)
    if log.isEnabledFor(level := logging.WARNING if ranks.rank == 0 else logging.INFO):
        remains = _what_remains(position, changed, comparison, ranks)
        log.log(level, "The run goes on after a change: %s. %s", "; ".join(comparison.changes), remains)
    return changed


@collector_paused()
def on_ranks(position: LoaderPosition, pipe: Pipe, ranks: Ranks, *, has_added_stages: bool) -> LoaderPosition:
    """Return the position from which this rank continues, on today's number of ranks."""
    position.check_has(ranks.rank, ranks.world_size)
    if not position.under_way or position.has_just_changed:
        return started_on(position, pipe, ranks.world_size)
    if position.world_size == ranks.world_size:
        return position
    if has_added_stages and (position.lanes or named_lanes(pipe)):
        raise StateError(
            "The reading service changes the graph or keeps a position of its own, so its lanes cannot go to "
            'another number of ranks. Load the state with on_resize="restart_epoch".'
        )
    if can_hand_over(position, pipe, ranks.world_size) and not has_added_stages:
        return Handover(position, nodes_of(pipe), pipe).to(ranks.world_size)
    if named_lanes(pipe):
        return started_on(
            _with_ledger(position, nodes_of(pipe), pipe, is_resize=True), pipe, ranks.world_size
        )
    if _prefers_a_ledger(position, pipe) and not has_added_stages:
        try:
            return started_on(
                _with_ledger(position, nodes_of(pipe), pipe, is_resize=True), pipe, ranks.world_size
            )
        except CannotSurvey as obstacle:
            log.info(
                "The old ranks' streams are dealt out again, which takes more work, since %s",
                _in_words(obstacle),
            )
    if carries(pipe):
        raise StateError(
            "This graph has with_epoch(carry=True) and stages that cannot tell which samples have been "
            "given, so it cannot go on with another number of ranks."
        )
    return _with_record(position, nodes_of(pipe), pipe).on(ranks.world_size)


def _with_new_exclusions(
    position: LoaderPosition, pipe: Pipe, ranks: Ranks, *, shares_lanes: bool | None = None
) -> LoaderPosition:
    """Start the rest of the epoch anew if the ranks' positions would not do for the new keys.

    Ranks that take items in turn go by their numbers, which a newly excluded sample may have shifted. And a
    shuffle cannot take a sample out of a packed row or a collated batch that it holds.
    """
    is_complete = position.under_way and len(position.rank_positions) == position.world_size
    if not is_complete or position.exclusions == exclusions_of(pipe):
        return position
    is_held = exclusions_of(pipe).adds_to(position.exclusions) and _shuffles_combined_samples(pipe)
    if is_held or (position.resizes and _resizes_shifted_items(pipe)):
        with suppress(PipeError):  # the stage then raises if the keys do concern it
            return _with_ledger(position, nodes_of(pipe), pipe, is_resize=True)
    if shares_lanes is None or not named_lanes(pipe):
        shares_lanes = named_lanes(pipe) > 0 and Handover(position, nodes_of(pipe), pipe).shares_lanes()
    has_one_lane = (named_lanes(pipe) or position.lane_count) == 1
    if not shares_lanes and (has_one_lane or _resumes_in_turn(position, pipe)):
        return position
    try:
        changed = _with_ledger(position, nodes_of(pipe), pipe, is_resize=True)
    except PipeError as obstacle:
        raise StateError(
            "The excluded keys have changed for a sample that sharding_filter has just dealt, which shifts "
            f"the items of all ranks. They cannot be dealt again, because {_in_words(obstacle)} Exclude only "
            "samples that the run has not reached, or change the keys between epochs. With sharding_filter "
            "ahead of load_tar, they may change at any time."
        ) from None
    log.log(
        logging.WARNING if ranks.rank == 0 else logging.INFO,
        "The excluded keys have changed for a sample that sharding_filter has just dealt. The rest of "
        "epoch %d is dealt again, in another order.",
        position.epoch,
    )
    return changed


def _shuffles_combined_samples(pipe: Pipe) -> bool:
    return any(
        node.stage.reorders
        and node.notes_exclusions
        and node.info.kind is not Kind.BATCHES
        and any(part.effect in (Effect.MERGES, Effect.REGROUPS) for part in node.walk())
        for node in planned(nodes_of(pipe)).walk()
    )


def _resizes_shifted_items(pipe: Pipe) -> bool:
    nodes = planned(nodes_of(pipe)).walk()
    return any(isinstance(node.stage, ResizeStage) and node.upstream.drops_placeholders for node in nodes)


def _resumes_in_turn(position: LoaderPosition, pipe: Pipe) -> bool:
    """Try the first rank and the last. The others stand between them, so they read the same samples again.

    A `mux` may begin with any of its inputs, so a try takes a step for each source. A stage such as `bucket`
    first gives what it had held, so the try then goes on until the splits are read under today's keys. A
    split that it has not reached still checks its position when it runs.
    """
    root = build(planned(nodes_of(pipe)))
    if not any(node.split is SplitMethod.DEAL_ITEMS and node.depends_on_functions for node in root.walk()):
        return True
    sources = sum(not node.inputs for node in root.walk())
    for rank in 0, position.world_size - 1:
        run = Run(trial=Trial("", 0))
        context = replace(position.context(rank, position.world_size, counted=True), run=run)
        try:
            with globals_kept():
                steps = islice(root.run(context, position.rank_positions[rank].stream), _MOST_STEPS_TO_TRY)
                for count, _ in enumerate(steps, 1):
                    if count >= sources and all(run.deals_under_todays_keys.values()):
                        break
        except PipeError as error:
            return not isinstance(error, StateError)
    return True


def _changed(position: LoaderPosition, comparison: Comparison, ranks: Ranks) -> LoaderPosition:
    if missing := set(range(position.world_size)) - set(position.rank_positions):
        raise StateError(f"the state lacks rank {min(missing)}. Load a list of all ranks' states.")
    pipe, saved_graph = comparison.pipe, comparison.saved_graph()
    changed = {id(node.stage) for node in comparison.changed_nodes}
    sizes = tuple(batch.size for batch in _final_batches(saved_graph))
    records = tuple(one._replace(batch_sizes=one.batch_sizes or sizes) for one in position.resizes)
    position = position._replace(resizes=records)
    if can_hand_over(position, pipe, ranks.world_size):
        try:
            handover = Handover(position, saved_graph, pipe)
            handed_over = handover.through_change(ranks.world_size, may_pad=ranks.uneven != "drop")
        except (CannotAdapt, CannotSurvey):
            pass
        else:
            handed_over.rank_positions[ranks.rank]  # whatever cannot be read fails now
            is_shared = handover.shares_lanes() or named_lanes(pipe) % ranks.world_size > 0
            return _with_new_exclusions(handed_over, pipe, ranks, shares_lanes=is_shared)
    may_keep_lanes = changed <= set(map(id, _final_batches(nodes_of(pipe)))) and not named_lanes(pipe)
    if not may_keep_lanes or _prefers_a_ledger(position, pipe):
        try:
            return _with_ledger(position, saved_graph, pipe, is_resize=False)
        except CannotSurvey:
            if not may_keep_lanes or carries(pipe):
                raise
    return _with_record(position, saved_graph, pipe)


def _prefers_a_ledger(position: LoaderPosition, pipe: Pipe) -> bool:
    has_changed_before = bool(position.resizes) or position.ledger is not None
    return (
        has_changed_before
        or info_of(pipe).endless
        or carries(pipe)
        or position.exclusions != exclusions_of(pipe)
    )


def _final_batches(graph: PlanNode) -> list[BatchStage]:
    """Return the batch stages that come after all stages which have a state, from the output backwards."""
    node, batches = planned(graph), []
    while node.inputs and not isinstance(node.stage, ResizeStage):
        batches += [] if node.batch is None else [node.batch]
        node = node.input
    return batches


def _with_record(position: LoaderPosition, saved_graph: PlanNode, pipe: Pipe) -> LoaderPosition:
    sizes = [batch.size for batch in _final_batches(saved_graph)]
    if position.lanes:
        position, count = (
            Handover(position, saved_graph, pipe).as_ranks(),
            len(batches_after_lanes(saved_graph)),
        )
        sizes[:count] = [1] * count
    stops = tuple(position.rank_positions[rank] for rank in range(position.world_size))
    records, base = position.resizes, base_number(position.resizes)
    if base is not None and all(stop.stream is not None for stop in stops):
        records = records[: base + 1]  # these stops say all that the records after the base have said
    record = ResizeRecord(stops, tuple(sizes), position.exclusions.keys, is_base=base is None)
    return position.afresh()._replace(resizes=(*records, record))


def _may_be_endless(node: PlanNode) -> bool:
    """Whether the stream is endless, or would be if no `compose` stops reading its input."""
    is_limited = Drops.BY_POSITION in node.drops and node.effect in (Effect.PASSES, Effect.MERGES)
    # A stage with several inputs has already said what becomes of those that it knows to be endless.
    in_doubt = [source for source in node.inputs if len(node.inputs) == 1 or not source.info.endless]
    return node.info.endless or (not is_limited and any(map(_may_be_endless, in_doubt)))


def _with_ledger(
    position: LoaderPosition, saved_graph: PlanNode, pipe: Pipe, *, is_resize: bool
) -> LoaderPosition:
    """Survey the saved graph, and return the position at the start of what is left."""
    root = build(planned(saved_graph))
    root.stage.check_surveyable(root)
    states = [position.rank_positions, position.resizes]
    survey = Survey(noted_counts(states), is_resize)
    survey.ledger.follows_a_change = not is_resize or bool(
        position.ledger and position.ledger.follows_a_change
    )
    context = replace(
        position.context(0, position.world_size, counted=True),
        excluded=position.exclusions.stand_in(exclusions_of(pipe)),
        run=Run(memo={}, trial=Trial("", 0)),
    )
    ranks = [
        Progress(replace(context, rank=rank), at.stream, np.full(at.steps - at.taken, GIVEN, np.int32))
        for rank, at in sorted(position.rank_positions.items())
    ]
    with globals_kept():
        root.survey(ranks, survey)
    return position.afresh()._replace(
        keeps_files_whole=False,
        counted=info_of(pipe).counted,
        resizes=(),
        ledger=survey.ledger,
        exclusions=exclusions_of(pipe),
    )


def _what_remains(before: LoaderPosition, after: LoaderPosition, comparison: Comparison, ranks: Ranks) -> str:
    pipe = comparison.pipe
    if not after.under_way:
        return f"All samples of the {'next ' * after.finished}epoch remain."
    if (steps := steps_of_short_epoch(pipe, after, ranks.world_size)) is not None:
        return f"Of epoch {after.epoch}, {_remain(steps, 'step')} on each rank."
    if _may_be_endless(nodes_of(pipe)):
        return f"Epoch {after.epoch} has no end, so the samples that remain cannot be counted."
    count = None
    with suppress(PipeError):  # the epoch itself reports what cannot be read
        count = samples_left(pipe, after)
        if count is None and (after.resizes or after.dealt) and not before.resizes:
            count = _estimate_from_first_rank(before, comparison)
    if count is None:
        return f"Epoch {after.epoch} goes on with the samples that remain, whose number is not known ahead."
    return (
        f"Of epoch {after.epoch}, {'' if count.is_exact else 'about '}{_remain(count.samples, 'sample')}, "
        "counted as they are read, ahead of any filter, skip, exclusion or flatmap."
    )


def _estimate_from_first_rank(position: LoaderPosition, comparison: Comparison) -> SampleCount | None:
    """Survey one rank, which takes no longer than a resume, and assume that all have given as much."""
    pipe, start = comparison.pipe, position.afresh()
    graph, first = up_to_users_stage(comparison.saved_graph(), position.rank_positions[0])
    if first is not position.rank_positions[0] and (position.lanes or named_lanes(pipe)):
        return None
    only_first = start._replace(rank_positions={**start.rank_positions, 0: first})
    rest = samples_left(pipe, _with_ledger(only_first, graph, pipe, is_resize=False))
    if (
        rest is None
        or (whole := samples_left(pipe, _with_ledger(start, graph, pipe, is_resize=False))) is None
    ):
        return None
    given = (whole.samples - rest.samples) * position.world_size
    is_exact = rest.is_exact and position.world_size == 1 and first is position.rank_positions[0]
    return SampleCount(max(whole.samples - given, 0), is_exact)


def _remain(count: int, noun: str) -> str:
    return f"{plural(count, noun)} {'remains' if count == 1 else 'remain'}"


def _in_words(obstacle: PipeError) -> str:
    if isinstance(obstacle, StateError):
        return (
            f"at its stage {obstacle.stage}, {obstacle.args[0]}" if obstacle.stage else str(obstacle.args[0])
        )
    return (
        f"it must read the samples that were in flight again, and that has failed ({obstacle}). For this one "
        "resume, a removed shard must stay in its place and be unchanged, so restore it if you can. If it "
        "lies far from the shards that remain, keep its source listed with a weight or a repeat of 0."
    )


def _refusal(comparison: Comparison, position: LoaderPosition, on_change: OnChange) -> StateError:
    if not comparison.obstacles:
        advice = 'To go on with the samples that remain, pass on_change="continue". Otherwise resume'
    elif on_change == "raise":
        advice = (
            f'Even on_change="continue" cannot go on from there, because {comparison.obstacles[0]} Resume'
        )
    else:
        advice = f"The run cannot go on from there, because {comparison.obstacles[0]} Otherwise resume"
    return StateError(
        f"The state is from another graph or other data: {'; '.join(comparison.changes)}. {advice} with the "
        f"original, or load no state and start an epoch with loader.seed({position.seed}), "
        f"loader.set_epoch({position.epoch + position.finished}).{comparison.advice}"
    )
