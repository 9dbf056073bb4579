"""A program: neighbouring item stages, fused into one function of an item."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import or_
from typing import Any, NamedTuple

from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.stage import Drops


class Step(NamedTuple):
    """One stage of a program."""

    stage: ItemStage
    salt: int
    label: str


@dataclass(frozen=True, eq=False)
class Program:
    """What a worker does with each item of a task. With no steps, it only loads the item."""

    steps: tuple[Step, ...] = ()
    each: Program | None = None
    """If this is set, the input is a batch, and this program runs on each of its items before `steps` do."""
    feeds_a_batch: bool = False
    """Its results wait for a batch, so a function cannot expect one to be used before its next call."""

    chunk_size: int = 0
    """If this is set, the values that it makes of so many items leave the worker together, as a chunk."""
    stacks_results: bool = False
    """The values of a chunk are stacked into columns, because `collate` will join them."""
    joins_chunks: bool = False
    """Its first step is that `collate`."""
    joins_documents: Callable[[Any], Any] | None = None
    """It turns the values of a chunk into `JoinedDocuments`, of which `pack` needs only the lengths."""

    @property
    def only_joins(self) -> bool:
        """Joining stacked columns is a plain copy, which is not worth a trip to a worker."""
        return self.joins_chunks and len(self.steps) == 1

    @cached_property
    def list_size(self) -> int:
        """The most items that any of its steps should be given at a time, or 0 if none takes lists."""
        return max((step.stage.list_size for step in self.steps), default=0)

    @cached_property
    def drops(self) -> Drops:
        return functools.reduce(or_, [step.stage.behaviour.drops for step in self.steps], Drops.NOTHING)

    @cached_property
    def fans_out(self) -> bool:
        """Whether one input may give several outputs."""
        return any(step.stage.returns is Returns.ITEMS for step in self.steps)

    @cached_property
    def needs_single_items(self) -> bool:
        """Whether it cannot run on groups or chunks, which count on one call and one output for each item."""
        return self.fans_out or any(step.stage.on_each for step in self.steps)

    @cached_property
    def is_unobservable(self) -> bool:
        """Whether nobody can tell how early it has run on an item."""
        return self.each is None and all(step.stage.is_unobservable for step in self.steps)

    @cached_property
    def in_groups(self) -> bool:
        """Whether a step may run on several items before the next step has run on the first."""
        waits = bool(self.chunk_size) or self.only_filters or self.is_unobservable
        return waits and not self.needs_single_items

    @cached_property
    def only_filters(self) -> bool:
        """Filters alone need no more than a view of a sample, and what passes them is still a reference."""
        return self.each is None and {step.stage.returns for step in self.steps} == {Returns.VERDICT}

    @property
    def only_loads(self) -> bool:
        return self.each is None and not self.steps

    @cached_property
    def only_reads(self) -> bool:
        return self.each is None and all(step.stage.only_reads for step in self.steps)

    @property
    def label(self) -> str:
        labels = [step.label for step in self.steps]
        return " > ".join(labels if self.each is None else [self.each.label, "batch", *labels]) or "load_tar"


class ProgramKey(NamedTuple):
    """All that the results of a program depend on, besides its input."""

    seed: int
    epoch: int
