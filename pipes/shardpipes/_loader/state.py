"""A loader's position, and the state in which it is saved.

A state is a flat dict. `torch.distributed.checkpoint` stores each key once, and takes its value from any one
of the ranks. So everything that may differ between ranks is in a single value, the *position record*, which
carries its own checksum. Under a process group, any rank's record resumes all ranks, and its key is
`"places"`. A record that resumes only one rank has that rank's number in its key.

In format version 1, the record's checksum had a key of its own, and the states of streams had no notes.
Version 2 adds no key that every state must have, because a distributed checkpoint can only be loaded into a
state whose keys are all in the checkpoint.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardpipes._errors import StateError
from shardpipes._exec.services.distributed import Ranks
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._model.keyed_random import digest
from shardpipes._model.state import RankPosition, ResizeRecord
from shardpipes._plan.fingerprint import between_epochs, difference, fingerprint

FORMAT = "shardpipes"
VERSION = 2

# The keys under which a position record is saved. They are part of the format.
_SHARED_KEY, _OWN_KEY_PREFIX = "places", "places of rank "
_SPLIT_NAMES = {None: "not yet", False: "by size", True: "by count"}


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

    @property
    def under_way(self) -> bool:
        return self.counted is not None and not self.finished

    def for_rank(self, rank: int, world_size: int) -> LoaderPosition:
        """Return the position from which this rank continues, or raise if the state lacks what it needs.

        If the world size has changed within an epoch, the old ranks' positions become a resize record.
        """
        if not self.under_way:
            return self._replace(world_size=world_size)
        needed = [rank] if world_size == self.world_size else range(self.world_size)
        if missing := [other for other in needed if other not in self.rank_positions]:
            raise StateError(
                f"This is rank {rank} of {world_size}, and the state, which was saved on {self.world_size} "
                f"rank(s) with no process group, lacks rank {missing[0]}. Load a list of all ranks' states."
            )
        if world_size == self.world_size:
            return self
        resize = tuple(self.rank_positions[other] for other in needed)
        fresh = dict.fromkeys(range(world_size), RankPosition())
        return self._replace(world_size=world_size, rank_positions=fresh, resizes=(*self.resizes, resize))

    def skipping(self, count: int, world_size: int, *, counted: bool) -> LoaderPosition:
        """Return the position `count` steps later, in an epoch whose shards are split as `counted` says."""
        known = self.rank_positions if self.under_way else dict.fromkeys(range(world_size), RankPosition())
        later = {rank: position.skipping(count) for rank, position in known.items()}
        return self._replace(step=self.step + count, counted=counted, rank_positions=later)


def save(position: LoaderPosition, pipe: Pipe, ranks: Ranks, *, is_own: bool) -> dict[str, Any]:
    """Return the state for a position, where `is_own` says that it is of no use to another rank."""
    progress = {
        "seed": position.seed,
        "epoch": position.epoch,
        "step": position.step,
        "finished": position.finished,
        "world_size": position.world_size,
        "split": _SPLIT_NAMES[position.counted],
    }
    # These two keys are part of the format: "marks" holds the rank positions, and "eras" the resize records.
    by_rank = {"marks": sorted(position.rank_positions.items()), "eras": position.resizes}
    # Nested values are saved as text, so that checkpoint libraries cannot flatten or convert them.
    record = _to_json({**progress, **by_rank, "served": position.service_digest})
    graph = _to_json(fingerprint(pipe, alone=ranks.world_size == 1))
    return {
        "format": FORMAT,
        "version": VERSION,
        **progress,
        "graph": graph,
        f"{_OWN_KEY_PREFIX}{ranks.rank}" if is_own else _SHARED_KEY: f"{_checksum(record)} {record}",
        "checksum": _checksum(graph),
    }


def restore(saved: Mapping[str, Any] | Sequence[Mapping[str, Any]], pipe: Pipe) -> LoaderPosition:
    """Return the position that one state holds, or that the states of several ranks hold together."""
    states = saved if isinstance(saved, list | tuple) and saved else [saved]
    positions = [position for state in states for position in _positions_in(state, pipe)]
    if len({_to_json((p.seed, p.epoch, p.counted, p.world_size, p.resizes)) for p in positions}) > 1:
        raise StateError("The states differ in seed, epoch, world size or split. Save all at the same step.")
    # With uneven="allow", some ranks may have finished.
    unfinished = [position for position in positions if not position.finished] or positions
    for position in unfinished:
        if len(position.rank_positions) == position.world_size:
            return position  # it covers all ranks and is consistent in itself, so it is used alone
    merged = {rank: at for position in positions for rank, at in position.rank_positions.items()}
    return unfinished[0]._replace(rank_positions=merged)


def _positions_in(saved: Any, pipe: Pipe) -> list[LoaderPosition]:
    """Check that a state is intact and fits the pipe, and return the position in each of its records."""
    if not isinstance(saved, Mapping) or saved.get("format") != FORMAT:
        raise StateError("This is not a shardpipes state. Pass what loader.state_dict() returned.")
    if saved.get("version") not in (1, VERSION):
        raise StateError(
            f"The state has format version {saved.get('version')!r}, and this shardpipes reads versions up "
            f"to {VERSION}. Upgrade shardpipes."
        )
    try:
        _parse_record({**saved, "marks": [], "eras": []})  # this checks the values outside the records
        records = _records_of_version_1(saved) if saved["version"] == 1 else _records(saved)
        positions = [_parse_record(record) for record in records]
        stages = fingerprint(pipe, alone=True)
        stages = stages if any(position.under_way for position in positions) else between_epochs(stages)
        changed = difference(json.loads(saved["graph"]), stages)
    except KeyError as error:
        raise StateError(f"The state is damaged: it has no {error}.") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise StateError(f"The state is damaged: {error}.") from None
    for position in positions:
        was_split = position.under_way and (position.world_size > 1 or position.resizes)
        if was_split and position.counted and not info_of(pipe).counted:
            changed = changed or "its shards were split by the counts of an index, which is now missing"
    if changed:
        raise StateError(
            f"The state is from another graph or other data: {changed}. Resume with the original, or "
            f"load no state and start an epoch with loader.seed({positions[0].seed}), "
            f"loader.set_epoch({positions[0].epoch + positions[0].finished})."
        )
    return positions


def _records(saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the position records of a state, after verifying their checksums.

    There are several records if the states of several ranks have been merged into one dict.
    """
    if saved["checksum"] != _checksum(saved["graph"]):
        raise ValueError("its graph does not match its checksum")
    records = []
    for key in [key for key in saved if str(key).startswith(_OWN_KEY_PREFIX)] or [_SHARED_KEY]:
        checksum, _, text = saved[key].partition(" ")
        if checksum != _checksum(text):
            raise ValueError("its position does not match its checksum")
        # Ranks that share a record agree on the seed and the epoch. If the values outside the record differ
        # from those in it, the user has edited them, so they take precedence.
        overrides = {"seed": saved["seed"], "epoch": saved["epoch"]} if key == _SHARED_KEY else {}
        records.append(json.loads(text) | overrides)
    return records


def _records_of_version_1(saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    if saved["checksum"] != _checksum(saved[_SHARED_KEY]):
        raise ValueError("its position does not match its checksum")
    return [{**saved, **json.loads(saved[_SHARED_KEY])}]


def _parse_record(record: Mapping[str, Any]) -> LoaderPosition:
    numbers = {name: record[name] for name in ("seed", "epoch", "step", "world_size")}
    if any(type(number) is not int or number < 0 for number in numbers.values()):
        raise ValueError("seed, epoch, step and world_size must be whole numbers")
    return LoaderPosition(
        **numbers,
        counted=list(_SPLIT_NAMES)[list(_SPLIT_NAMES.values()).index(record["split"])],
        rank_positions={rank: RankPosition(*fields) for rank, fields in record["marks"]},
        resizes=tuple(tuple(RankPosition(*fields) for fields in resize) for resize in record["eras"]),
        finished=bool(record["finished"]),
        service_digest=record.get("served"),
    )


def _checksum(text: str) -> str:
    return f"{digest(text):016x}"


def _to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
