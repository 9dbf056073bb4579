"""Working out a ledger from the positions at which the ranks have stopped.

A survey goes through the old graph from its output to its sources. Each stage is told which of its own items
have been given, and works out which of its input's items that makes. A shuffle, for example, knows which of
the items that it has taken are still in its buffer. A split joins what the ranks know into one stream, and a
source writes the result into the ledger. Stages compute this from their states where they can. Only those
that go by a user's function run again, and only on the few items that were in flight.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import StateError
from shardpipes._model.item import State
from shardpipes._model.lane_ledger import LaneLedger
from shardpipes._model.ledger import Given, Ledger
from shardpipes._runtime.context import Context

Labels: TypeAlias = NDArray[np.int32]
"""A label for each of some items. One above `GIVEN` stands for a partly given item, as `Survey` explains."""

NOT_GIVEN, GIVEN = 0, 1
ALL = 2**40
"""A limit that no count of items reaches."""
NO_LABELS: Labels = np.zeros(0, np.int32)


class CannotSurvey(StateError):
    """A stage cannot tell which items of its input have been given."""


class Progress(NamedTuple):
    """How much of one rank's stream has been given: all ahead of `state`, and then what `labels` say."""

    context: Context
    state: State = None
    labels: Labels = NO_LABELS
    """These are for the items that follow `state`. They may go on beyond the end of the stream."""
    is_complete: bool = False
    """Whether the whole stream has been given, in which case the two fields above mean nothing."""

    def at(self, state: State, labels: Labels | Sequence[int] = NO_LABELS) -> Progress:
        """Return the progress of another stream in the same context, usually that of the stage's input."""
        labels = np.asarray(labels, np.int32)
        touched = labels.nonzero()[0]
        return Progress(self.context, state, labels[: touched[-1] + 1 if len(touched) else 0])

    def labels_from(self, earlier: int) -> Labels:
        """Return the labels from an earlier state on, after which so many items came before `state`."""
        return np.concatenate([np.full(earlier, GIVEN, np.int32), self.labels])


@dataclass
class Survey:
    """The ledger that is being written, and what the stages share while they work it out."""

    counts: dict[str, int] = field(default_factory=dict)
    """The numbers of samples that the states have noted for shards with no index."""
    is_resize: bool = False
    """Whether only the number of ranks has changed."""
    ledger: Ledger = field(default_factory=Ledger)
    lane_ledger: LaneLedger | None = None
    """If the survey is of one lane, its splits write here, and it does not go on to the sources."""
    reading_orders: dict[object, Any] = field(default_factory=dict)
    """A reader keeps here what it has worked out for counting, because it needs the same for tracing."""
    _partly_given: list[Given] = field(default_factory=list)

    def label_for(self, given: Given) -> int:
        """Return a new label for an item of which this much has been given."""
        self._partly_given.append(given)
        return GIVEN + len(self._partly_given)

    def parts(self, labels: Iterable[int]) -> Given:
        """Return all that has been given of those items whose labels say that they are partly given."""
        parts = [self._partly_given[label - GIVEN - 1] for label in labels if label > GIVEN]
        return reduce(or_, parts) if parts else Given()


def check_whole_groups(labels: Labels, stage: str) -> None:
    """Raise if a group of items is partly given, since nothing says which of its members that concerns."""
    if (labels > GIVEN).any():
        raise CannotSurvey(
            "a later stage has taken one of its lists apart, and given only some.", stage=stage
        )


def not_split(stage: str) -> CannotSurvey:
    return CannotSurvey(
        "no sharding_filter follows it, so each rank has given other items of it.", stage=stage
    )


def padded(labels: Labels, length: int) -> Labels:
    """Cut the labels to this length, or fill them up with `NOT_GIVEN`."""
    result = np.zeros(length, np.int32)
    result[: len(labels)] = labels[:length]
    return result


def dealt_in_turn(labels: Labels, lengths: Sequence[int]) -> Labels:
    """Deal labels to streams of these lengths, which give an item each in turn. Each gets one column."""
    limits = np.asarray(lengths)
    total, rounds = min(len(labels), limits.sum()), -(-len(labels) // max(len(limits), 1))
    while np.minimum(limits, rounds).sum() < total:
        rounds *= 2
    if rounds <= limits.min(initial=rounds):
        return padded(labels, rounds * len(limits)).reshape(rounds, len(limits))
    has_item = np.arange(rounds)[:, None] < limits
    columns = np.zeros(has_item.shape, np.int32)
    columns[has_item] = padded(labels, int(has_item.sum()))
    return columns
