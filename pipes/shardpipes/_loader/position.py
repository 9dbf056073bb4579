"""Where a loader stands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from shardpipes._errors import StateError
from shardpipes._model.exclusions import NO_EXCLUSIONS, Exclusions
from shardpipes._model.ledger import Ledger
from shardpipes._model.state import RankPosition, ResizeRecord
from shardpipes._runtime.context import Context


class LoaderPosition(NamedTuple):
    """Where a loader stands: its seed and epoch, and how far each rank has got in that epoch."""

    seed: int
    epoch: int
    step: int = 0
    """How many items of the epoch have been given."""
    finished: bool = False
    counted: bool | None = None
    """Whether shards are split by their numbers of samples, or `None` until the epoch has begun."""
    world_size: int = 1
    rank_positions: Mapping[int, RankPosition] = {}
    """The position of each rank, as far as it is known."""
    resizes: tuple[ResizeRecord, ...] = ()
    """The earlier parts of this epoch, which ran on other numbers of ranks."""
    service_digest: str | None = None
    """A digest of the graph as the reading service has changed it, or `None` if that is not recorded."""
    ledger: Ledger | None = None
    """What had been given before a change, and ahead of the parts in `resizes`."""
    exclusions: Exclusions = NO_EXCLUSIONS
    """The keys that were excluded on the way to these positions."""
    is_from_an_earlier_format: bool = False
    """Whether the epoch began under state format 1 or 2."""

    keeps_files_whole: bool = False
    lanes: int = 0
    dealt: tuple[int | None, ...] = ()
    """These three are explained at `Context`."""
    handed_over: Mapping[int, RankPosition] = {}
    """If the lanes have been handed over in this epoch, where the ranks then began."""

    @property
    def lane_count(self) -> int:
        """The number of lanes of a graph that names none."""
        return self.lanes or self.world_size

    @property
    def under_way(self) -> bool:
        return self.counted is not None and not self.finished

    @property
    def has_just_changed(self) -> bool:
        """Whether no rank has taken a step since a change, so that their number does not matter yet."""
        is_whole = len(self.rank_positions) == self.world_size and not self.dealt
        is_at_start = is_whole and all(at == RankPosition() for at in self.rank_positions.values())
        return is_at_start and bool(self.resizes or self.ledger)

    def check_has(self, rank: int, world_size: int) -> None:
        """Raise if the state lacks a position that this rank needs."""
        needed = [rank] if world_size == self.world_size else range(self.world_size)
        if self.under_way and (missing := [other for other in needed if other not in self.rank_positions]):
            raise StateError(
                f"This is rank {rank} of {world_size}, and the state, which was saved on {self.world_size} "
                f"rank(s) with no process group, lacks rank {missing[0]}. Load a list of all ranks' states."
            )

    def afresh(self) -> LoaderPosition:
        """Return the position with every rank at the start of its stream."""
        starts = dict.fromkeys(range(self.world_size), RankPosition())
        return self._replace(rank_positions=starts, dealt=(), handed_over={})

    def on(self, world_size: int) -> LoaderPosition:
        """Return the position on this many ranks. On a new number, none may have taken a step yet."""
        if world_size == self.world_size:
            return self
        resized = self._replace(world_size=world_size)
        return resized.afresh() if self.under_way else resized

    def context(self, rank: int, world_size: int, *, counted: bool) -> Context:
        """Return the context in which a rank runs this epoch. `counted` says if the shards have counts."""
        counted = counted and self.counted is not False
        context = Context(self.seed, self.epoch, rank, world_size, counted, resizes=self.resizes)
        context = replace(context, keeps_files_whole=self.keeps_files_whole)
        if world_size == self.world_size:
            context = replace(context, lanes=self.lanes, dealt=self.dealt)
        return replace(context, ledger=self.ledger, is_from_an_earlier_format=self.is_from_an_earlier_format)

    def skipping(self, count: int, world_size: int, *, counted: bool) -> LoaderPosition:
        """Return the position `count` steps later, in an epoch whose shards are split as `counted` says."""
        known = self.rank_positions if self.under_way else dict.fromkeys(range(world_size), RankPosition())
        later = {rank: position.skipping(count) for rank, position in known.items()}
        return self._replace(step=self.step + count, counted=counted, rank_positions=later)
