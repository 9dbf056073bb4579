"""How many steps an epoch has, so that every rank takes the same number."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TypeVar

from shardpipes._errors import PipeError, WorkerError
from shardpipes._loader.ranks.rendezvous import Rendezvous

T = TypeVar("T")

_LINGER_SECONDS = 10


class StepPolicy:
    """This one lets each rank take as many steps as it has items."""

    def own_items(self, items: Iterator[T], steps: int) -> Iterator[T]:
        """Those of a rank's items to give, after the `steps` that it has taken."""
        return items

    def should_pad(self, step: int) -> bool:
        """Whether a rank that has run out takes this step too."""
        return False

    def leave(self, *, ended: bool) -> None:
        pass


class Fixed(StepPolicy):
    """All ranks' lengths are known, so nothing is communicated."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def own_items(self, items: Iterator[T], steps: int) -> Iterator[T]:
        for step, item in enumerate(items, steps + 1):
            if step > self._steps:
                return
            yield item

    def should_pad(self, step: int) -> bool:
        return step <= self._steps


class Padding(StepPolicy):
    """Ranks raise a shared number to each step that they have an item for. Only a dry one waits."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._rank_store, self._name, self._world_size = (
            rendezvous.rank_store,
            rendezvous.name,
            rendezvous.ranks.world_size,
        )
        self._most_steps = 0
        self._ran_out = self._all_ran_out = False

    def own_items(self, items: Iterator[T], steps: int) -> Iterator[T]:
        for step, item in enumerate(items, steps + 1):
            self._report_step(step)
            yield item

    def should_pad(self, step: int) -> bool:
        if not self._ran_out:
            self._ran_out = True
            self._rank_store.add(f"{self._name}/ran_out", 1)
        self._rendezvous.wait(lambda: self._is_decided(step))
        return step <= self._most_steps

    def leave(self, *, ended: bool) -> None:
        with contextlib.suppress(WorkerError):
            if not ended:
                self._rank_store.add(f"{self._name}/ran_out", -self._ran_out)
                return
            # The store may live in rank 0's process, which may be about to exit.
            left, deadline = self._rank_store.add(f"{self._name}/left", 1), time.monotonic() + _LINGER_SECONDS
            while (
                self._rendezvous.ranks.rank == 0 and left < self._world_size and time.monotonic() < deadline
            ):
                time.sleep(0.002)
                left = self._rank_store.add(f"{self._name}/left")

    def _report_step(self, step: int) -> None:
        if step > self._most_steps:
            self._most_steps = self._rank_store.raise_to(f"{self._name}/most_steps", step)

    def _is_decided(self, step: int) -> bool:
        if step > self._most_steps and not self._all_ran_out:
            # In this order: once all are dry, the number is final.
            self._all_ran_out = self._rank_store.add(f"{self._name}/ran_out") >= self._world_size
            self._most_steps = self._rank_store.raise_to(f"{self._name}/most_steps")
        return step <= self._most_steps or self._all_ran_out


class Dropping(Padding):
    """A step is taken once all ranks have an item for it. Each looks one ahead, so it seldom waits.

    An epoch's first step is padded instead, so that one rank can look at a batch alone.
    """

    def own_items(self, items: Iterator[T], steps: int) -> Iterator[T]:
        held: list[T] = []
        step = steps
        while True:
            try:
                following, error = [next(items)], None
            except (StopIteration, PipeError) as end:
                following, error = [], end if isinstance(end, PipeError) else None
            if following:
                self._report_item(step + 1)
            elif error is None:
                self._rank_store.put(f"{self._name}/lacks/{max(step + 1, 2)}", True)
            if held and step > 1 and not self._all_have_item(step):
                return
            yield from held
            if error is not None:
                raise error
            if not following:
                return
            held, step = following, step + 1

    def should_pad(self, step: int) -> bool:
        return step == 1 and super().should_pad(step)

    def _report_item(self, step: int) -> None:
        if step == 1:
            self._report_step(step)
        elif step > self._rank_store.local_counts[offered := f"{self._name}/offered"]:
            self._rank_store.local_counts[offered] = step
            if self._rank_store.add(f"{self._name}/has/{step}", 1) == self._world_size:
                self._rank_store.remove(f"{self._name}/has/{step - 2}")  # every rank has taken that one

    def _all_have_item(self, step: int) -> bool:
        rank_store, name, agreed = self._rank_store, self._name, f"{self._name}/agreed"

        def is_decided() -> bool:
            if (
                step > rank_store.local_counts[agreed]
                and rank_store.add(f"{name}/has/{step}") >= self._world_size
            ):
                rank_store.local_counts[agreed] = step
            return step <= rank_store.local_counts[agreed] or rank_store.has(f"{name}/lacks/{step}")

        self._rendezvous.wait(is_decided)
        return step <= rank_store.local_counts[agreed]
