"""How many steps an epoch has, so that every rank takes the same number."""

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


class StepPolicy:
    """This one lets each rank take as many steps as it has items."""

    def own_items(self, items: Items, steps: int) -> Items:
        """Those of a rank's items to give, after the `steps` that it has taken."""
        return items

    def should_pad(self, step: int) -> bool:
        """Whether a rank that has run out takes this step too."""
        return False

    def leave(self, *, ended: bool) -> None:
        pass


@dataclass
class Fixed(StepPolicy):
    steps: int
    may_drop: bool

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
    """Ranks raise a shared number to each step that they have an item for. Only a dry one waits."""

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
        if step > self._most_steps:
            self._most_steps = self._store.raise_to(f"{self._name}/most_steps", step)

    def _is_decided(self, step: int) -> bool:
        if step > self._most_steps and not self._all_ran_out:
            # In this order: once all are dry, the number is final.
            self._all_ran_out = self._store.add(f"{self._name}/ran_out") >= self._world_size
            self._most_steps = self._store.raise_to(f"{self._name}/most_steps")
        return step <= self._most_steps or self._all_ran_out


class Dropping(Padding):
    """A step is taken once all ranks have an item for it. Each looks one ahead, so it seldom waits.

    An epoch's first step is padded instead, so that one rank can look at a batch alone.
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
        if step == 1:
            self._report_step(step)
        elif step > self._store.local_counts[offered := f"{self._name}/offered"]:
            self._store.local_counts[offered] = step
            if self._store.add(f"{self._name}/has/{step}", 1) == self._world_size:
                self._store.remove(f"{self._name}/has/{step - 2}")  # every rank has taken that one

    def _all_have_item(self, step: int) -> bool:
        store, name = self._store, self._name
        agreed = f"{name}/agreed"  # the last step for which this rank knows that all ranks have an item

        def is_decided() -> bool:
            if step > store.local_counts[agreed] and store.add(f"{name}/has/{step}") >= self._world_size:
                store.local_counts[agreed] = step
            return step <= store.local_counts[agreed] or store.has(f"{name}/lacks/{step}")

        self._rendezvous.wait(is_decided)
        return step <= store.local_counts[agreed]
