"""One rank's pass over an epoch, which gives the rank's own items and then any padding."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias

from shardpipes._build.lengths import length_of, lengths_of, why_no_length
from shardpipes._errors import GraphError, PipeError, SampleError, StateError, plural
from shardpipes._exec.read import read
from shardpipes._exec.services.distributed import Ranks
from shardpipes._graph.item_stage import is_a_users_filter
from shardpipes._graph.pipe import Pipe, carries, exclusions_of, info_of, label_of, pipes_in, stage_of
from shardpipes._graph.rewrite import without
from shardpipes._graph.stage import Effect, ExcludeStage
from shardpipes._loader.position import LoaderPosition
from shardpipes._loader.ranks import equal_steps
from shardpipes._loader.ranks.position_exchange import PositionExchange
from shardpipes._loader.ranks.rendezvous import Rendezvous
from shardpipes._loader.users_objects import ObjectsInPass, has_own_states, own_position
from shardpipes._model.item import State
from shardpipes._model.keyed_random import digest
from shardpipes._model.state import RankPosition
from shardpipes._plan.fingerprint import INPUTS, fingerprint, without_keys
from shardpipes._runtime.context import Context, Run

_MUCH_PADDING = 0.02
"""A rank warns if more than this share of its steps were padding."""

Steps: TypeAlias = Generator[tuple[Any, bool, RankPosition], None, None]
"""Each step is a value, whether it is padding, and the position after it, for `Epoch.advance`."""


def context_of(pipe: Pipe, ranks: Ranks, start: LoaderPosition) -> Context:
    """Return the context in which this rank runs the epoch of `start`."""
    return start.context(ranks.rank, ranks.world_size, counted=info_of(pipe).counted)


def epoch_length(pipe: Pipe, ranks: Ranks, context: Context) -> int | None:
    """Return this rank's number of steps, with any padding or dropping that is known in advance."""
    is_evened = needs_equal_steps(pipe, ranks)
    if is_evened and (is_datapipe(pipe) or length_of(pipe, context, proven=True) is not None):
        return common_length(pipe, ranks, context)
    return length_of(pipe, context)


def counted_length(pipe: Pipe, ranks: Ranks, context: Context) -> int | None:
    """Return the same where it takes laying out the rows of token files, which no epoch waits for."""
    if needs_equal_steps(pipe, ranks):
        return common_length(pipe, ranks, context, proven=True, counts_rows=True)
    return length_of(pipe, context, proven=True, counts_rows=True)


def needs_equal_steps(pipe: Pipe, ranks: Ranks) -> bool:
    """Return whether the ranks must pad or drop items so that all take the same number of steps."""
    return ranks.world_size > 1 and ranks.uneven != "allow" and _is_split(pipe, ranks)


def common_length(
    pipe: Pipe, ranks: Ranks, context: Context, *, proven: bool = False, counts_rows: bool = False
) -> int | None:
    """Return the number of steps of every rank after padding or dropping, if all lengths are known."""
    lengths = lengths_of(pipe, context, range(ranks.world_size), proven=proven, counts_rows=counts_rows)
    return None if lengths is None else max(lengths) if ranks.uneven == "pad" else min(lengths)


def most_dropped(pipe: Pipe, ranks: Ranks, steps: int) -> int:
    """Return how many items a rank reads past its last step at most, so that the user's objects end.

    Ranks seldom differ by much. The limit keeps a source that never ends from being read for ever.
    """
    drops = ranks.uneven == "drop" and needs_equal_steps(pipe, ranks) and not info_of(pipe).endless
    return steps + 1 if drops else 0


def is_datapipe(pipe: Pipe) -> bool:
    """Return whether the pipe runs a graph of torch datapipes, whose length is only a declaration."""
    return stage_of(pipe).behaviour.effect is Effect.OPAQUE


def _is_split(pipe: Pipe, ranks: Ranks) -> bool:
    """Return whether ranks get different items, or the user has named a `DistributedReadingService`."""
    return ranks.named or info_of(pipe).differs_by_rank


def _checked_service_digest(pipe: Pipe, served: Pipe, start: LoaderPosition) -> str:
    """Return a digest of the graph as the service has changed it, or "" if it has not.

    An epoch that is under way must continue with the digest that was saved, or this raises a `StateError`.
    """
    stages, own = (without_keys(fingerprint(one), "sections", INPUTS) for one in (served, pipe))
    found = "" if stages == own else f"{digest(stages):016x}"
    if start.under_way and start.service_digest not in (None, found):
        raise StateError(
            "The state was saved with a reading service that changes the graph in another way than this one "
            "does. Resume with the original service, or call loader.set_epoch with the next epoch."
        )
    return found


class Epoch:
    """One rank's pass over an epoch, from a start position that may lie in the middle of it.

    `served` is the pipe as the reading service has changed it. `instance_number` tells this loader from
    others in the process that have the same graph.
    """

    def __init__(
        self, pipe: Pipe, served: Pipe, ranks: Ranks, start: LoaderPosition, instance_number: int, run: Run
    ) -> None:
        self.context = replace(context_of(pipe, ranks, start), run=run)
        service_digest = _checked_service_digest(pipe, served, start)
        self.start = start._replace(
            counted=self.context.counted, service_digest=service_digest, exclusions=exclusions_of(pipe)
        )
        self._earlier_exclusions = start.exclusions if start.under_way else self.start.exclusions
        self.context = replace(
            self.context, has_new_exclusions=self.start.exclusions.adds_to(self._earlier_exclusions)
        )
        self._carries = carries(pipe)
        self._first_position = start.rank_positions.get(ranks.rank, RankPosition())
        self._position = self._previous_position = self._first_position
        self._objects = ObjectsInPass(served, own_position(start, ranks.rank).stream)
        self.context = self._objects.in_context(self.context)
        self._end: RankPosition | None = None
        """The position after the last step, with the places at which the end has left the user's objects."""
        self._pipe = pipe
        self._served = served
        self._ranks = ranks
        self._exchange = self._rendezvous = None
        if ranks.group is not None:
            loader_name = f"{digest(fingerprint(pipe)):016x}.{instance_number}"
            self._exchange = PositionExchange(ranks, loader_name, self.start)
            if _is_split(pipe, ranks) or _is_split(served, ranks):
                self._rendezvous = Rendezvous(ranks, self._settings())
                run.compare_with_ranks = self._rendezvous.compare

    def position(self, *, finished: bool = False, before_last_item: bool = False) -> LoaderPosition:
        """Return the loader's position after the last item that it gave, or before that item."""
        own = self._own_position(before_last_item)
        needs_others = not finished or self._carries or has_own_states(own)
        by_rank = self._exchange.collect(own) if self._exchange and needs_others else {self._ranks.rank: own}
        step = self.start.step + own.steps - self._first_position.steps
        return self.start._replace(step=step, rank_positions=by_rank, finished=finished)

    def items(self) -> Steps:
        """Give the rank's own items, and then padding for as long as the step policy asks for it."""
        steps, taken, stream = self._position
        policy, ended, padding = self._choose_step_policy(), False, 0
        try:
            if steps > taken and self._earlier_exclusions != self.start.exclusions:
                taken, stream = self._caught_up_as_excluded_then()
            self._earlier_exclusions = self.start.exclusions
            with self._reading(replace(self.context, unwanted=steps - taken), stream) as pairs:
                # The stream is behind after a skip, or if another rank has saved this one's position.
                for _, stream in islice(pairs, steps - taken):  # noqa: B007
                    taken += 1
                last_step = epoch_length(self._pipe, self._ranks, self.context) if self._objects else None
                for value, stream in policy.own_items(pairs, steps):
                    steps, taken = steps + 1, taken + 1
                    if steps == last_step and self._length_is_proven():  # the trainer may not ask for the end
                        stream = self._with_objects_ended(pairs, steps, stream)
                    yield value, False, RankPosition(steps, taken, stream)
                if self._objects:
                    stream = self._with_objects_ended(pairs, steps, stream)
                    self._end = RankPosition(steps, taken, stream)
            with closing(self._padding_items(taken, steps - taken)) as repeats:
                while policy.should_pad(steps + 1):
                    steps, padding = steps + 1, padding + 1
                    yield next(repeats), True, RankPosition(steps, taken, stream)
            if self._rendezvous is not None:
                self._rendezvous.end()
            ended = True
        finally:
            policy.leave(ended=ended)
        if type(policy) is equal_steps.Padding and padding and steps - taken > _MUCH_PADDING * steps:
            warnings.warn(
                f"More than {_MUCH_PADDING:.0%} of this rank's steps were padding, which repeats batches. "
                "With an index (`shardpipes index`), ranks get equal numbers of samples, unless a filter "
                "drops some. The numbers of their packed rows still differ.",
                stacklevel=4,
            )
        self.context.run.finish()

    def skip(self, count: int) -> None:
        """Count so many more steps as given. The next call of `items` starts after them."""
        self._position = self._position.skipping(count)

    def advance(self, position: RankPosition) -> None:
        """Record that the loader has given the step that ends at `position`, and tell the other ranks."""
        self._previous_position, self._position = self._position, position
        if self._exchange and self._exchange.publish(position) and self._rendezvous:
            self._rendezvous.check_arrivals()

    def leave(self, *, runs_here: bool, was_a_look: bool, before_last_item: bool) -> LoaderPosition | None:
        """Leave the user's objects at the last item that the trainer has used.

        Return the position if the stream may end there, unasked: after a look, or at a declared length.
        """
        if not self._objects:
            return None
        own = self._own_position(before_last_item and self._end is None)
        self._objects.leave(own.stream, runs_here=runs_here, was_a_look=was_a_look)
        if self._exchange:
            self._exchange.publish(own, at_once=True)
        is_at_length = self._end is None and own.steps == epoch_length(self._pipe, self._ranks, self.context)
        if was_a_look or (is_at_length and not self._length_is_proven()):
            return self.start._replace(rank_positions={self._ranks.rank: own})
        return None

    def _own_position(self, before_last_item: bool) -> RankPosition:
        own = self._previous_position if before_last_item else self._position
        return self._end if self._end is not None and self._end.steps == own.steps else own

    @contextmanager
    def _reading(self, context: Context, state: State) -> Iterator[equal_steps.Items]:
        context = self._objects.in_context(context)
        with closing(read(self._served, context, state)) as pairs:
            yield self._objects.following(pairs, context) if self._objects else pairs

    def _length_is_proven(self) -> bool:
        return length_of(self._served, self.context, proven=True) is not None

    def _with_objects_ended(self, pairs: equal_steps.Items, steps: int, state: State) -> State:
        """An object of the user's may count its passes as they end, which all ranks must do alike."""
        with suppress(PipeError):  # it concerns an item that the trainer does not get
            deque(islice(pairs, most_dropped(self._pipe, self._ranks, steps) + 1), maxlen=0)
        return self._objects.noted(state)

    def _caught_up_as_excluded_then(self) -> tuple[int, State]:
        """Pass over the steps by which the stream is behind, as they were before `exclude` changed."""
        steps, taken, stream = self._position
        if (excluded := self._earlier_exclusions.stand_in(self.start.exclusions)) is None:
            raise StateError(
                f"The excluded keys have changed, and the state has this rank's position as it was "
                f"{plural(steps - taken, 'step')} before it was saved. It cannot pass over those steps, "
                "since the earlier keys were too many to save. Load a list of all ranks' states, or resume "
                "with the earlier keys and change them between two epochs."
            )
        context = replace(self.context, unwanted=steps - taken, excluded=excluded)
        with self._reading(context, stream) as pairs:
            for _, stream in islice(pairs, steps - taken):  # noqa: B007
                taken += 1
        return taken, stream

    def _settings(self) -> dict[str, Any]:
        """Return what all ranks must agree on, in the order in which a difference is reported."""
        filters = [label_of(part) for part in pipes_in(self._pipe) if is_a_users_filter(stage_of(part))]
        return {
            "graph": fingerprint(self._pipe),
            "seed": self.start.seed,
            "epoch": self.start.epoch,
            "first step (from a loaded state)": self.start.step if self._ranks.uneven != "allow" else None,
            "use of an index": self.start.counted,
            "uneven": self._ranks.uneven,
            "list of filters": filters,
            "number of lanes": self.start.lane_count,
            "number of resizes": len(self.start.resizes),
            "digest of the samples given before a change": self.start.ledger and self.start.ledger.digest,
            "digest of the excluded keys": self.start.exclusions.digest,
        }

    def _choose_step_policy(self) -> equal_steps.StepPolicy:
        # A service that was written for torchdata hides the pipe in a datapipe.
        pipe = self._pipe if is_datapipe(self._served) else self._served
        if not needs_equal_steps(pipe, self._ranks) or info_of(pipe).endless:
            return equal_steps.StepPolicy()
        if pipe is self._served or self._rendezvous is None:
            steps = common_length(pipe, self._ranks, self.context, proven=True)
            if (
                steps is None
                and self._rendezvous is None
                and self._ranks.uneven == "pad"
                and self.start.exclusions.digest
            ):
                # Without its exclusions, the graph has at least as many steps.
                steps = common_length(
                    without(self._pipe, lambda stage: isinstance(stage, ExcludeStage)),
                    self._ranks,
                    self.context,
                    proven=True,
                )
            if steps is not None:
                return equal_steps.Fixed(steps, may_drop=self._ranks.uneven == "drop")
        if self._rendezvous is None:
            raise GraphError(
                "Ranks with no process group can even out their steps only if the length is known. "
                f'{why_no_length(self._pipe)} You can add .with_epoch(n), or pass uneven="allow".'
            )
        policy = equal_steps.Padding if self._ranks.uneven == "pad" else equal_steps.Dropping
        return policy(self._rendezvous)

    def _padding_items(self, own_count: int, padding_given: int) -> Generator[Any, None, None]:
        """Repeat the rank's items without end, or those of the whole data if the rank has none.

        `own_count` is the number of the rank's own items, and `padding_given` that of its padding steps so
        far.
        """
        this_rank = self._objects.in_context(replace(self.context, dealt=(), run=Run()))
        if own_count:
            sources, skip = [(self._served, this_rank)], padding_given % own_count
        else:
            all_data = this_rank.for_all_data()
            # The last resort has no filters, since one that looks at the rank would drop everything here too.
            sources = [(self._served, all_data), (without(self._pipe, is_a_users_filter), all_data)]
            skip = padding_given
        for pipe, context in sources:
            found = True
            while found:
                found = False
                with closing(read(pipe, context)) as pairs:
                    for value, _ in pairs:
                        found, skip = True, skip - 1
                        if skip < 0:
                            yield value
        raise SampleError('This rank has no item, and finds none to pad with. Pass uneven="allow".')
