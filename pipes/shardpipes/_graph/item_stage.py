"""Stages that are a function of one item, such as `decode`, `map` and `filter`."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardpipes._errors import SampleError
from shardpipes._graph.skip_policy import Skip
from shardpipes._graph.stage import Behaviour, Drops, Effect, Stage
from shardpipes._model.columns import Values
from shardpipes._model.pure_functions import is_self_contained


class Returns(enum.Enum):
    """What an item stage's function returns: a new value, whether to keep the item, or several values."""

    ITEM = enum.auto()
    VERDICT = enum.auto()
    ITEMS = enum.auto()


@dataclass
class ItemStage(Stage):
    """A function from one item to none, one or several. It has no state, so any worker can run it."""

    name: str
    fn: Callable[..., Any]
    returns: Returns = Returns.ITEM
    skip: Skip | None = None
    seeded: bool = False
    """The global random generators are seeded before each call."""
    takes_rng: bool = False
    """The function is also given a NumPy generator, as `rng`."""
    takes_seed: bool = False
    """The function is also given a number to `mix` its draws from, which is far cheaper than a generator."""
    on_all: Callable[[Values], Values | None] | None = None
    """A quicker way to call `fn` on each of many values. It gives `None` for values that it cannot handle.

    It may raise only where `fn` would raise too.
    """
    functions: tuple[Callable[..., Any], ...] = ()
    """The user's functions, if `fn` does nothing but call them. Pure ones need no seeding."""
    list_size: int = 0
    """If this is set, `on_all` is a user's function, which should be given so many values at a time."""
    takes_columns: bool = False
    """It works on batches, and can be given one as `Columns` in place of a list."""
    named_fields: tuple[tuple[str, ...], ...] = ()
    """Fields that the user has named and that a sample may lack, each as a tuple of alternatives."""
    on_each: bool = False
    """Its items are lists. The function gets each member, and a failure that is skipped drops that alone."""
    only_reads: bool = False
    """The function neither changes its input nor keeps it, so it can be given a view of shared memory."""

    def __post_init__(self) -> None:
        drops = Drops.NOTHING if self.returns is Returns.ITEM else Drops.BY_FUNCTION
        self.behaviour = Behaviour(Effect.COMPUTES, drops | failures_dropped(self.skip), self.seeded)
        self.only_filters, self.fans_out = self.returns is Returns.VERDICT, self.returns is Returns.ITEMS

    @property
    def is_unobservable(self) -> bool:
        """Whether it has no effect but its result, which depends on nothing that the user could change."""
        if self.functions:
            return all(map(is_self_contained, self.functions))
        return self.on_all is not None and not (self.seeded or self.list_size)

    def signature(self) -> dict[str, Any] | None:
        # `skip` is left out so that a run which bad data stopped can resume with on_error="skip".
        return None if self.returns is Returns.ITEM else {}


class RowCheck(ItemStage):
    """The step that skips the rows which a reader could not parse. The planner moves it as late as it can."""

    def signature(self) -> None:
        return None


class Conversion(ItemStage):
    """A step that puts a reader's samples into another shape. The planner moves it as late as it can."""


class BatchItemError(SampleError):
    """Raised by a stage that works on a batch, to put the blame on one item of it."""

    def __init__(self, problem: str, index: int = 0) -> None:
        super().__init__(problem)
        self.index = index


def is_a_users_filter(stage: Stage) -> bool:
    return isinstance(stage, ItemStage) and stage.only_filters and bool(stage.functions)


def failures_dropped(skip: Skip | None) -> Drops:
    return Drops.NOTHING if skip is None else Drops.BAD_ITEMS
