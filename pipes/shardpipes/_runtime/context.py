"""What a running stage knows besides its input."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from shardpipes._model.blank_lines import BlankLines
from shardpipes._model.item import Origin, State
from shardpipes._model.keyed_random import digest
from shardpipes._model.lane_ledger import LaneLedger
from shardpipes._model.ledger import Ledger, with_pieces_of
from shardpipes._model.state import ResizeRecord
from shardpipes._model.state_notes import take_notes
from shardpipes._plan.program import ProgramKey
from shardpipes._runtime.meter import Meter

T = TypeVar("T")

log = logging.getLogger("shardpipes")


class Pool(Protocol):
    """The workers of a reading service, which run programs for the planner."""

    def results(self, feed: Any, meter: Meter) -> Iterator[Any]:
        """Run the tasks of a `Feed`, and give each when it is done, in their order."""

    def tick(self) -> bool:
        """Look after the tasks that are under way, without waiting. Return false if there are none."""

    def offer(self, job: Callable[[], T]) -> Future[T | None] | None:
        """Give a job to a worker of this machine, if one is idle. Any thread may call this.

        The result is `None` if the job has failed there. It arrives only while the planner calls `tick`.
        """


class Report(NamedTuple):
    """Something that a stage tells the user while the stream goes on."""

    kind: Literal["skip", "warning", "warning at the end"]
    stage: str
    message: str


class ObjectMoved(NamedTuple):
    """An object of the user's has given a value or ended. It travels as a report, to keep its place."""

    key: str
    place: Any
    start: Any
    """With the first value of a pass, this is the place where it began, and how."""

    def is_outdated_by(self, later: ObjectMoved) -> bool:
        return self.key == later.key and self.start is None


class SharedByRanks(NamedTuple):
    """A digest of what a source has given so far, which all ranks that divide its items must agree on."""

    stage: str
    name: str
    digest: int


Message: TypeAlias = Report | ObjectMoved | SharedByRanks


class Trial(NamedTuple):
    """A second, silent run of a stage, which ends once the named error budget has seen so many items."""

    budget: str
    tries: int


@dataclass
class Run:
    """The workers, reports and statistics of one pass. None of it may change which items come."""

    pool: Pool | None = None
    skipped: Counter[str] = field(default_factory=Counter)
    meter: Meter | None = None
    laps: int = 0
    """How often a repeating stage has gone round its input."""
    memo: dict[object, Any] | None = None
    """While lengths are worked out, this keeps the results that are the same for every rank."""
    counts_rows: bool = False
    """Whether a length is worth going through the index of token files for, as it is if the user asks."""
    inside: tuple[str, Origin] | None = None
    """While a user's iterator runs, this has its stage and its latest input, in a new tuple for each call."""
    latest_origin: Origin = None
    """The origin of the item that was read last."""
    trial: Trial | None = None
    deals_under_todays_keys: dict[int, bool] = field(default_factory=dict)
    """For the `id` of each node that deals items, whether it last began under today's excluded keys."""
    may_hold_excluded: set[int] = field(default_factory=set)
    """The salts of the user's stages that may have taken a sample before it was excluded."""
    blank_lines: dict[str, BlankLines] | None = None
    """If a `zip` has asked for it, the readers note here where the rows of each file are, by its URL."""
    report_to: Callable[[Any], None] | None = None
    """While a pool reads ahead, this holds the reports until the stream has reached their place."""
    compare_with_ranks: Callable[[SharedByRanks], None] | None = None
    _warned: set[Report] = field(default_factory=set)
    _warnings_at_end: list[Report] = field(default_factory=list)

    def once(self, key: object, work: Callable[[], T]) -> T:
        """The result of `work()`, which is computed once for each key if there is a memo."""
        if self.memo is None:
            return work()
        if key not in self.memo:
            self.memo[key] = work()
        return self.memo[key]  # type: ignore[no-any-return]

    def tick(self) -> bool:
        """Keep the workers busy. A stage that waits for a download calls this now and then."""
        return self.pool is not None and self.pool.tick()

    def offer(self, job: Callable[[], T]) -> Future[T | None] | None:
        return None if self.pool is None else self.pool.offer(job)

    def report_skip(self, stage: str, message: str) -> None:
        self.report(Report("skip", stage, message))

    def report_warning(self, stage: str, message: str) -> None:
        self.report(Report("warning", stage, message))

    def report_at_end(self, stage: str, message: str) -> None:
        self.report(Report("warning at the end", stage, message))

    def report(self, report: Message) -> None:
        """Deliver a report, unless it must wait for its place in the stream or comes from a trial."""
        (self.report_to or self.report_now)(report)

    def report_now(self, report: Message) -> None:
        if self.trial is None:
            self.deliver(report)

    def deliver(self, report: Message) -> None:
        if isinstance(report, SharedByRanks) and self.compare_with_ranks is not None:
            self.compare_with_ranks(report)
        if not isinstance(report, Report):
            return
        if report.kind == "skip":
            self.skipped[report.stage] += 1
            log.warning("skipped: %s", report.message)
        elif report not in self._warned:  # each lap of a cycle would say it again
            self._warned.add(report)
            if report.kind == "warning":
                _warn(report)
            else:
                self._warnings_at_end.append(report)

    def finish(self) -> None:
        """Call this at the end of a pass, for the warnings that concern the whole of it."""
        while self._warnings_at_end:
            _warn(self._warnings_at_end.pop(0))


def _warn(report: Report) -> None:
    warnings.warn(f"stage {report.stage}: {report.message}", stacklevel=1)


@dataclass(frozen=True)
class Context:
    """Everything that decides the items of a stream, besides the graph and the data."""

    seed: int = 0
    epoch: int = 0
    rank: int = 0
    world_size: int = 1
    counted: bool = False
    """Whether shards are split by their numbers of samples. States keep it, so a new index changes no epoch.
    """
    lanes: int = 0
    """The run's number of lanes, unless the graph names it or each rank has had one lane all this epoch.

    The stages ahead of the one that deals the lanes see their lane as `rank`, and this as `world_size`.
    """
    dealt: tuple[int | None, ...] = ()
    """If the lanes have been handed over in this epoch, how many of their items each rank then had left."""
    laps: tuple[int, ...] = ()
    """A number for the lap of each `cycle` downstream. A first lap adds none, and equals a plain pass."""
    branches: tuple[int, ...] = ()
    """A number for the input that this is of each combining stage downstream. A first input adds none."""
    turn: tuple[int, int] = field(default=(0, 1), compare=False)
    """Which of how many copies this is, in the workers of another loader."""
    resizes: tuple[ResizeRecord, ...] = field(default=(), compare=False)
    """The earlier parts of this epoch that ran on other numbers of ranks, from the oldest."""
    ledger: Ledger | None = field(default=None, compare=False)
    """What had been given of this epoch when the run was changed, and is therefore left out."""
    lane_ledger: LaneLedger = field(default_factory=dict, compare=False)
    """The shards that this lane has kept through changes. They take the place of its usual share."""
    carries_on: bool = field(default=False, compare=False)
    """Whether the stream goes on from epoch to epoch, so that its seeds must not depend on the epoch."""
    passes_before: int | None = field(default=None, compare=False)
    """How many laps and epochs have come before this one, or `None` if that is the number of the epoch."""
    excluded: frozenset[str] | None = field(default=None, compare=False)
    """The keys that `exclude` drops in place of its own, while a part of an earlier run is read again."""
    has_new_exclusions: bool = field(default=False, compare=False)
    """Whether the pass resumes with excluded keys that its state did not have."""
    notes: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The notes that came with the state from which a stage resumes. See `state_notes`."""
    objects: dict[str, Any] = field(default_factory=dict, compare=False)
    """For each of the user's objects, the place at which this pass starts. See `noted_objects`."""
    is_shared_by_ranks: bool = field(default=False, compare=False)
    """Whether several ranks read this very stream, in order to divide it."""
    is_from_an_earlier_format: bool = field(default=False, compare=False)
    """Whether the epoch began under state format 1 or 2. It then ends with the order that it had there."""
    keeps_files_whole: bool = field(default=False, compare=False)
    """Whether the epoch began without sections, under an earlier format or before a tar had its index."""
    is_one_of_several: bool = field(default=False, compare=False)
    """Whether the rank reads other streams of the same stages side by side with this one."""
    only_shard: int | None = None
    """The place of the one listed shard to read, for a job that writes an output for each."""
    unwanted: int = field(default=0, compare=False)
    """The reader will drop so many items from the start of the stream, and needs only their states."""
    run: Run = field(default_factory=Run, compare=False)

    def with_notes_of(self, state: State) -> tuple[Context, State]:
        """Move the outermost notes of a state into the context, and return that with the plain position."""
        # A plain position keeps the present notes, since a stage downstream may have taken them with its own.
        if type(state) is not dict and (state is not None or not self.notes):
            return self, state
        notes, position = take_notes(state)
        return replace(self, notes=notes), position

    def for_all_data(self) -> Context:
        """The context of a single rank that reads the whole epoch."""
        return replace(self, rank=0, world_size=1, lanes=0, dealt=(), resizes=(), ledger=None, lane_ledger={})

    def pieces(self) -> dict[int, bytes]:
        """Return the bits of all pieces that were given before the run was changed, by their keys."""
        own = (part.given for parts in self.lane_ledger.values() for part in parts)
        return with_pieces_of(own, self.ledger.pieces) if self.ledger else {}

    def is_whole_pass(self, state: State) -> bool:
        """Whether a stage that starts from this state sees all of its input."""
        return state is None and self.ledger is None

    def scope(self, salt: int = 0) -> int:
        """The number by which a ledger knows the stage with this salt, in this lap and branch."""
        return digest(salt, self.laps, self.branches)

    @property
    def pass_number(self) -> int:
        return self._seeding_epoch if self.passes_before is None else self.passes_before

    @property
    def _seeding_epoch(self) -> int:
        return 0 if self.carries_on else self.epoch

    def order_seed(self, salt: int) -> int:
        """The seed from which the stage with this salt draws its order."""
        return digest("order", self.seed, self._seeding_epoch, self.rank, self.laps, salt)

    def program_key(self) -> ProgramKey:
        return ProgramKey(self.item_seed(), self.epoch)

    def item_seed(self) -> int:
        """The seed of the item stages. It leaves out the rank, so any rank augments a sample alike."""
        return digest("item", self.seed, self._seeding_epoch, self.laps, self.branches)
