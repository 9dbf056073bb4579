"""The policies by which ranks pad or drop items, so that all take the same number of steps in an epoch."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from shardpipes._errors import GraphError, PipeError, WorkerError
from shardpipes._loader.ranks.rendezvous import Rendezvous
from shardpipes._model.item import State

Items: TypeAlias = Iterator[tuple[Any, State]]
"""The values that a rank reads, each with the state of the stream after it."""

_LINGER_SECONDS = 10
"""How long rank 0 waits at the end of an epoch for the other ranks to finish with the store."""


class StepPolicy:
    """Decides which steps a rank takes, and in this base class lets it take one for each of its items."""

    def own_items(self, items: Items, steps: int) -> Items:
        """Give those of the rank's remaining items that it should use, having taken `steps` steps so far."""
        return items

    def should_pad(self, step: int) -> bool:
        """Return whether a rank that has run out of items takes this step too, counting from 1."""
        return False

    def leave(self, *, ended: bool) -> None:
        """Clean up after a pass, which has either `ended` or been abandoned."""


@dataclass
class Fixed(StepPolicy):
    """The policy for when all ranks' lengths are known, so that the ranks need not communicate."""

    steps: int
    may_drop: bool
    """Whether items beyond `steps` are dropped, as opposed to being an error."""

    def own_items(self, items: Items, steps: int) -> Items:
        for step, item in enumerate(items, steps + 1):
            if step <= self.steps:
                yield item
            elif self.may_drop:
                return
            else:
                raise GraphError(
                    f"This rank has more than the {self.steps} items that the graph's length promised. "
                    'If a reading service adds items, add them in the graph instead, or pass uneven="allow".'
                )

    def should_pad(self, step: int) -> bool:
        return step <= self.steps


class Padding(StepPolicy):
    """The policy that pads up to the longest rank when the lengths are not known.

    Each rank raises a shared number in the rank store to every step for which it has an item. A rank that has
    run out pads for as long as that number is ahead of it. Only such a rank ever waits.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._store = rendezvous.rank_store
        self._name = rendezvous.name
        self._world_size = rendezvous.ranks.world_size
        self._most_steps = 0
        self._ran_out = self._all_ran_out = False

    def own_items(self, items: Items, steps: int) -> Items:
        for step, item in enumerate(items, steps + 1):
            self._report_step(step)
            yield item

    def should_pad(self, step: int) -> bool:
        if not self._ran_out:
            self._ran_out = True
            self._store.add(f"{self._name}/ran_out", 1)
        self._rendezvous.wait(lambda: self._is_decided(step))
        return step <= self._most_steps

    def leave(self, *, ended: bool) -> None:
        with contextlib.suppress(WorkerError):
            if not ended:
                # The pass may be run again, so take back any report that this rank has run out.
                self._store.add(f"{self._name}/ran_out", -1 if self._ran_out else 0)
                return
            # Rank 0 waits a little for the others to leave, since the store may end with its process.
            left = self._store.add(f"{self._name}/left", 1)
            deadline = time.monotonic() + (_LINGER_SECONDS if self._rendezvous.ranks.rank == 0 else 0)
            while left < self._world_size and time.monotonic() < deadline:
                time.sleep(0.002)
                left = self._store.add(f"{self._name}/left")

    def _report_step(self, step: int) -> None:
        """Tell the other ranks that this one has an item for the step, unless some rank is known to have."""
        if step > self._most_steps:
            self._most_steps = self._store.raise_to(f"{self._name}/most_steps", step)

    def _is_decided(self, step: int) -> bool:
        """Return whether it is known yet that some rank has an item for the step, or that none has."""
        if step > self._most_steps and not self._all_ran_out:
            # The order of these reads matters: once all ranks have run out, the number of steps is final.
            self._all_ran_out = self._store.add(f"{self._name}/ran_out") >= self._world_size
            self._most_steps = self._store.raise_to(f"{self._name}/most_steps")
        return step <= self._most_steps or self._all_ran_out


class Dropping(Padding):
    """The policy that stops with the shortest rank when the lengths are not known.

    A step is taken once all ranks have an item for it. Each rank reads one item ahead, so it seldom waits.
    The first step of an epoch is padded instead, so that one rank can peek at a batch without the others.
    """

    def own_items(self, items: Items, steps: int) -> Items:
        held, step = None, steps  # `held` is the item for `step`
        while True:
            try:
                following, error = next(items, None), None
            except PipeError as failure:  # it is raised once the item before it has been given
                following, error = None, failure
            if following is not None:
                self._report_item(step + 1)
            elif error is None:
                self._store.put(f"{self._name}/lacks/{max(step + 1, 2)}", True)
            if held is not None:
                if step > 1 and not self._all_have_item(step):
                    return
                yield held
            if error is not None:
                raise error
            if following is None:
                return
            held, step = following, step + 1

    def should_pad(self, step: int) -> bool:
        return step == 1 and super().should_pad(step)

    def _report_item(self, step: int) -> None:
        """Tell the other ranks that this one has an item for the step, once even if the pass is repeated."""
        if step == 1:
            self._report_step(step)
        elif step > self._store.local_counts[offered := f"{self._name}/offered"]:
            self._store.local_counts[offered] = step
            if self._store.add(f"{self._name}/has/{step}", 1) == self._world_size:
                self._store.remove(f"{self._name}/has/{step - 2}")  # every rank has taken that step

    def _all_have_item(self, step: int) -> bool:
        """Wait until all ranks have an item for the step or some rank lacks one, and return which it is."""
        store, name = self._store, self._name
        agreed = f"{name}/agreed"  # the last step for which this rank knows that all ranks have an item

        def is_decided() -> bool:
            if step > store.local_counts[agreed] and store.add(f"{name}/has/{step}") >= self._world_size:
                store.local_counts[agreed] = step
            return step <= store.local_counts[agreed] or store.has(f"{name}/lacks/{step}")

        self._rendezvous.wait(is_decided)
        return step <= store.local_counts[agreed]
