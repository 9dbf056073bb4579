"""Stages that give items more than once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from shardpipes._errors import SampleError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.blocks import Blocks, renumbered, with_states
from shardpipes._model.item import Item, State, Stream, reusable
from shardpipes._model.keyed_random import digest, mix, permutation
from shardpipes._model.state import Count
from shardpipes._model.state_notes import take_notes
from shardpipes._order.short_epochs import WithEpoch
from shardpipes._runtime.change import Adapter, CannotAdapt, Change
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator, total
from shardpipes._runtime.noted_objects import with_own_places
from shardpipes._runtime.replay_check import ReplayCheck, read_whole_input
from shardpipes._runtime.survey import Progress, Survey

_LAPS_BEFORE_ROTATING = 8
"""Unless the graph names its lanes, they keep their shares for so many laps, as in the first releases."""


@builtin
def resample(pipe: Pipe, n: int | None = None, *, seed: int = 0) -> Pipe:
    """Draw items from the input with replacement, `n` times or for ever.

    Each rank makes its own draws. If a `sharding_filter` follows, the ranks share out one sequence of draws
    instead. Each branch of a graph makes its own draws, except that `p.zip(p)` pairs equal items.

    >>> len(list(sp.from_iterable("ab").resample(5)))
    5
    """
    checks.needs_an_end("resample", pipe, "Resample the shards, once.")
    draws = None if n is None else checks.whole_number("resample", "n", n)
    stage = _Resample(draws, checks.whole_number("resample", "seed", seed))
    return add_stage(pipe, stage, endless=n is None, shuffled=True, resampled=True, mixed=False)


@builtin
def cycle(pipe: Pipe, count: int | None = None) -> Pipe:
    """Go through the input `count` times or for ever. Each lap is shuffled and augmented anew.

    >>> list(sp.from_iterable("ab").cycle(2))
    ['a', 'b', 'a', 'b']
    """
    checks.needs_an_end("cycle", pipe, "Leave it out.")
    laps = None if count is None else checks.whole_number("cycle", "count", count)
    return add_stage(pipe, Cycle(laps), endless=count is None, mixed=False)


@builtin
def with_epoch(pipe: Pipe, n: int, *, carry: bool = False) -> Pipe:
    """Give exactly `n` items per epoch on each rank, cycling if there are fewer.

    Each epoch starts afresh, so short epochs see some samples again before they have seen others. With
    `carry`, each goes on where the one before it has stopped, and no sample repeats until all are used up.

    >>> list(sp.from_iterable("ab").with_epoch(3))
    ['a', 'b', 'a']
    >>> loader = sp.DataLoader2(sp.from_iterable("abc").with_epoch(2, carry=True))
    >>> list(loader), list(loader)
    (['a', 'b'], ['c', 'a'])
    """
    stage = WithEpoch(checks.whole_number("with_epoch", "n", n), checks.flag("with_epoch", "carry", carry))
    if not info_of(pipe).endless:
        pipe = add_stage(pipe, Cycle(None), "with_epoch", endless=True, mixed=False)
    return add_stage(pipe, stage, endless=False)


@dataclass
class _Resample(Operator):
    """Reads its whole input, and then draws from it. Its state is the number of draws that it has made."""

    draws: int | None
    seed: int
    name = "resample"
    counts_a_ranks_items = True
    behaviour = Behaviour(Effect.RENUMBERS, Drops.BY_POSITION)
    reorders = True

    def __post_init__(self) -> None:
        self.seed_of_draws, self.limits_items = self.seed, self.draws is not None

    def run(self, node: Node, context: Context, state: State) -> Stream:
        seed = context.order_seed(node.salt)
        seed = digest(seed, self.seed) if self.seed else seed
        if node.earlier_twins and not context.is_from_an_earlier_format:
            seed = digest(seed, "twin", node.earlier_twins)
        check = ReplayCheck.of(node, context)
        items, contents = read_whole_input(
            node.input, node.input.blocks(replace(context, ledger=None)), context, check
        )
        items = list(map(reusable, items))
        for draw in _numbers(self._draws_made(node, context, state), self.draws):
            if not items:
                raise SampleError("its input is empty, so there is nothing to draw.", stage=node.label)
            if draw % len(items) == 0:  # as many draws as there are items count as one lap
                context.run.laps += 1
            uid = mix(seed + draw)
            yield (uid, *items[uid % len(items)][1:]), check.record(draw + 1, contents)

    def length(self, node: Node, context: Context) -> int | None:
        return self.draws

    def signature(self) -> dict[str, Any]:
        return {"n": self.draws, "seed": self.seed}

    def check_surveyable(self, node: Node) -> None:
        if self.draws is not None:
            raise self.cannot_survey(node)

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        """Draws with replacement owe no item, so it is enough that no rank makes an earlier draw again."""
        made = max(self._draws_made(node, own.context, own.state) + len(own.labels) for own in ranks)
        survey.ledger.draws[ranks[0].context.scope(node.salt)] = made

    def _draws_made(self, node: Node, context: Context, state: State) -> int:
        return node.load_state(
            state, context.ledger.draws.get(context.scope(node.salt), 0) if context.ledger else 0
        )


class CycleState(NamedTuple):
    """The state of a stage that goes through its input several times. Laps are numbered from 0."""

    lap: Count
    input_state: State


@dataclass
class Cycle(Operator):
    """Goes through its input `laps` times, or for ever if that is `None`."""

    laps: int | None
    name = "cycle"
    behaviour = Behaviour(Effect.RENUMBERS)
    makes_several_passes = counts_laps = True
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        unfinished, last_begun = _changed_laps(node, context)
        first, before = node.load_state(state, CycleState(unfinished, None))
        unwanted, context, empty_laps = context.unwanted, with_own_places(context), 0
        for lap in _numbers(first, self.laps):
            salt, lap_context = self._start_lap(node, replace(context, unwanted=max(unwanted, 0)), lap)
            is_empty = before is None
            for block in with_states(node.input.blocks(lap_context, before), partial(CycleState, lap)):
                unwanted, is_empty = unwanted - len(block[0]), False
                yield (renumbered(block[0], salt), block[1]) if lap else block
                del block  # its bytes may leave the spool
            empty_laps = empty_laps + 1 if is_empty and lap > last_begun else 0
            if self.laps is None and empty_laps > self._most_empty_laps(node, context):
                raise SampleError(_empty_lap_message(node, context), stage=node.label)
            context.run.laps += 1
            before = None

    def spares_unwanted_items(self, node: Node) -> bool:
        return True

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        """Survey each lap from the first that some rank has not finished to the last that some has begun."""
        context = ranks[0].context
        reached = [self._laps_reached(node, own, survey) for own in ranks]
        first = min(min(laps) for laps in reached)
        last = max(_changed_laps(node, context)[1], *(max(laps) for laps in reached))
        last = last if self.laps is None else min(last, self.laps - 1)
        survey.ledger.laps[context.scope(node.salt)] = first, last
        for lap in range(first, last + 1):
            within = [
                laps.get(lap, Progress(own.context, is_complete=lap < min(laps)))._replace(
                    context=self._start_lap(node, own.context, lap)[1]
                )
                for own, laps in zip(ranks, reached, strict=True)
            ]
            node.input.survey(within, survey)

    def adapter(self, node: Node, earlier: Node, change: Change) -> Adapter:
        def loaded(state: State) -> CycleState:
            start = CycleState(_changed_laps(node, change.context)[0], None)
            return node.load_state(take_notes(state)[1], start)

        def adapted(progress: Progress, survey: Survey) -> State:
            lap, before = loaded(progress.state)
            return CycleState(lap, adapter(progress.at(before), survey))

        try:
            adapter = replace(change, may_restart=False).adapter(earlier.input, node.input)
        except CannotAdapt:
            return self._restart(node, earlier, change, loaded)
        return adapted

    def _restart(
        self, node: Node, earlier: Node, change: Change, loaded: Callable[[State], CycleState]
    ) -> Adapter:
        """Restart each lap that any lane is in, since all lanes must divide a lap by the same list of shards.

        A lane whose state is behind may have begun one more.
        """
        if self.laps is not None and change.is_behind:
            raise CannotAdapt
        reached = [loaded(state).lap for state in change.states]
        unfinished, last_begun = _changed_laps(node, change.context)
        laps = range(min(reached), max(max(reached) + change.is_behind, last_begun) + 1)
        change.ledger.laps[change.context.scope(node.salt)] = laps[0], laps[-1]

        def in_lap(context: Context, lap: int) -> Context:
            return self._start_lap(earlier, context, lap)[1]

        over = [
            in_lap(change.context, lap).scope() for lap in range(unfinished, min(laps[0], last_begun + 1))
        ]
        for scope in over:
            change.ledger.sources.pop(scope, None)
        change = replace(change, is_endless=change.is_endless or self.laps is None)
        restarts = [
            replace(change, context=in_lap(change.context, lap)).restart(earlier.input, node.input)
            for lap in laps
        ]

        def restarted(progress: Progress, survey: Survey) -> None:
            own, before = loaded(progress.state)
            for lap, restart in zip(laps, restarts, strict=True):
                context = in_lap(progress.context, lap)
                restart(Progress(context, before if lap == own else None, is_complete=lap < own), survey)
            for scope in over:
                (survey.lane_ledger or {}).pop(scope, None)

        return restarted

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        return sum(count for _, _, count in self._laps_ahead(node, context, state, limit, survey))

    def skipped(self, node: Node, context: Context, state: State, count: int) -> tuple[State, int]:
        if node.depends_on_functions or node.upstream.has_users_iterator or node.upstream.has_object:
            return super().skipped(node, context, state, count)
        *earlier, (lap, before, last) = [
            (0, None, 0),
            *self._laps_ahead(node, context, state, count, Survey()),
        ]
        after, _ = node.input.skipped(self._start_lap(node, context, lap)[1], before, last)
        return CycleState(lap, after), last + sum(length for *_, length in earlier)

    def _laps_ahead(
        self, node: Node, context: Context, state: State, limit: int, survey: Survey
    ) -> Iterator[tuple[int, State, int]]:
        """Give each lap in which any of the next `limit` items may lie, with its state and how many do."""
        unfinished, last_begun = _changed_laps(node, context)
        (first, before), empty_laps = node.load_state(state, CycleState(unfinished, None)), 0
        for lap in _numbers(first, self.laps):
            count = node.input.count_after(self._start_lap(node, context, lap)[1], before, limit, survey)
            yield lap, before, count
            empty_laps = empty_laps + 1 if not count and before is None and lap > last_begun else 0
            is_empty_for_ever = self.laps is None and empty_laps > self._most_empty_laps(node, context)
            if not (limit := limit - count) or is_empty_for_ever:
                return
            before = None

    def _laps_reached(self, node: Node, own: Progress, survey: Survey) -> dict[int, Progress]:
        """Return a rank's progress in the lap of its state, and in any later ones that its labels reach."""
        reached, labels = {}, own.labels
        if own.is_complete and self.laps is None:
            raise self.cannot_survey(node)
        for lap, before, count in (
            () if own.is_complete else self._laps_ahead(node, own.context, own.state, len(labels), survey)
        ):
            reached[lap], labels = own.at(before, labels[:count]), labels[count:]
        return reached or {self.laps or 0: own._replace(is_complete=True)}

    def _start_lap(self, node: Node, context: Context, lap: int) -> tuple[int, Context]:
        """Return the salt for the identities of a lap's items, and the context in which the input runs.

        The first lap keeps the seeds as they are, so that it equals a plain pass.
        """
        salt = digest(node.salt, lap)
        first = 1 if any(split.lanes for split in node.upstream.splits) else _LAPS_BEFORE_ROTATING
        rotates = lap >= first and self._rotates(node, context)
        shift = _shifts(context.world_size)[lap % context.world_size] if rotates else 0
        return salt, replace(
            context,
            rank=(context.rank + shift) % context.world_size,
            laps=(*context.laps, salt) if lap else context.laps,
            passes_before=context.pass_number * (self.laps or 1) + lap,
            ledger=context.ledger if lap <= _changed_laps(node, context)[1] else None,
        )

    def _rotates(self, node: Node, context: Context) -> bool:
        """Whether the lanes take turns at the shares, because there may be too few items for all of them."""
        is_split = self.laps is None and node.info.split and not context.is_from_an_earlier_format
        return is_split and any(0 < least < context.world_size for least in node.upstream.least_items)

    def _most_empty_laps(self, node: Node, context: Context) -> int:
        """Another lap gives a lane another share, if the shards are shuffled or the lanes rotate."""
        if context.world_size == 1 or not node.info.split:
            return 0
        return _LAPS_BEFORE_ROTATING + (context.world_size if self._rotates(node, context) else 0)

    def items_of_lap(self, node: Node, context: Context, lap: int) -> list[Item]:
        """List the items of one lap, without running the laps before it."""
        blocks = replace(self, laps=lap + 1).blocks(node, context, CycleState(lap, None))
        return [item for items, _ in blocks for item in items]

    def length(self, node: Node, context: Context) -> int | None:
        if self.laps is None:
            return None
        if self.laps and not node.input.length_varies_by_lap(context):
            one_lap = node.input.length(context)
            return None if one_lap is None else one_lap * self.laps
        # A rank's share of the shards, and so its length, may differ from lap to lap.
        laps = range(_changed_laps(node, context)[0], self.laps)
        return total(node.input.length(self._start_lap(node, context, lap)[1]) for lap in laps)

    def signature(self) -> dict[str, Any]:
        return {"count": self.laps}


@cache
def _shifts(lanes: int) -> list[int]:
    """A regular step would lead all lanes whose shares are empty to the same sample."""
    return list(map(int, permutation(lanes, lanes)))


def _empty_lap_message(node: Node, context: Context) -> str:
    problem = "a whole lap of its input gave nothing to repeat."
    if context.world_size == 1 or not node.info.split:
        return f"{problem} Check what the stages ahead of it drop."
    return (
        f"{problem} The share of rank {context.rank} of {context.world_size} has been empty in many laps, "
        "or a filter drops all of it. Filter first, then cycle(), and put sharding_filter after that."
    )


def _changed_laps(node: Node, context: Context) -> tuple[int, int]:
    """Return the first and the last of the laps that were under way when the run was changed."""
    return context.ledger.laps.get(context.scope(node.salt), (0, -1)) if context.ledger else (0, -1)


def _numbers(start: int, stop: int | None) -> itertools.count[int] | range:
    """Count from `start` up to `stop`, or for ever if `stop` is `None`."""
    return itertools.count(start) if stop is None else range(start, stop)
