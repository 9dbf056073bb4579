"""A loader's position, and its saved form."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardpipes._core.context import Era, Mark
from shardpipes._core.fingerprint import difference, fingerprint
from shardpipes._core.keys import digest
from shardpipes._core.pipe import Pipe
from shardpipes._errors import StateError

FORMAT = "shardpipes"
VERSION = 1


class Position(NamedTuple):
    seed: int
    epoch: int
    step: int = 0
    """How many items of the epoch have been given."""
    finished: bool = False
    counted: bool | None = None
    """How the shards were split. `None` until the epoch has begun."""
    world_size: int = 1
    marks: Mapping[int, Mark] = {}
    """By rank, for those whose place is known."""
    eras: tuple[Era, ...] = ()

    @property
    def under_way(self) -> bool:
        return self.counted is not None and not self.finished

    def on(self, rank: int, world_size: int) -> Position:
        """The same position, for a rank that is about to go on from it."""
        if not self.under_way:
            return self._replace(world_size=world_size)
        needed = [rank] if world_size == self.world_size else range(self.world_size)
        if missing := [other for other in needed if other not in self.marks]:
            raise StateError(
                f"This is rank {rank} of {world_size}, and the state, which was saved on {self.world_size} "
                f"rank(s) with no process group, lacks rank {missing[0]}. Load a list of all ranks' states."
            )
        if world_size == self.world_size:
            return self
        era = tuple(self.marks[other] for other in needed)
        fresh = dict.fromkeys(range(world_size), Mark())
        return self._replace(world_size=world_size, marks=fresh, eras=(*self.eras, era))


def save(position: Position, pipe: Pipe) -> dict[str, Any]:
    places = _text({"marks": sorted(position.marks.items()), "eras": position.eras})
    return {
        "format": FORMAT,
        "version": VERSION,
        "seed": position.seed,
        "epoch": position.epoch,
        "step": position.step,
        "finished": position.finished,
        "world_size": position.world_size,
        "split": _SPLITS[position.counted],
        # Text, so that checkpoint libraries which flatten or convert nested values leave them alone.
        "graph": _text(fingerprint(pipe)),
        "places": places,
        "checksum": f"{digest(places):016x}",
    }


_SPLITS = {None: "not yet", False: "by size", True: "by count"}


def restore(saved: Mapping[str, Any] | Sequence[Mapping[str, Any]], pipe: Pipe) -> Position:
    """From one state, or from those of several ranks."""
    states = saved if isinstance(saved, list | tuple) and saved else [saved]
    positions = [_restore(state, pipe) for state in states]
    if len({_text((p.seed, p.epoch, p.counted, p.world_size, p.eras)) for p in positions}) > 1:
        raise StateError("The states differ in seed, epoch, world size or split. Save all at the same step.")
    # With uneven="allow", some ranks may have finished.
    unfinished = [position for position in positions if not position.finished] or positions
    # A state that has the marks of all ranks is consistent in itself, so it is used alone.
    whole = next((position for position in unfinished if len(position.marks) == position.world_size), None)
    return whole or unfinished[0]._replace(marks={r: mark for p in positions for r, mark in p.marks.items()})


def _restore(saved: Any, pipe: Pipe) -> Position:
    if not isinstance(saved, Mapping) or saved.get("format") != FORMAT:
        raise StateError("This is not a shardpipes state. Pass what loader.state_dict() returned.")
    if saved.get("version") != VERSION:
        raise StateError(
            f"The state has format version {saved.get('version')!r}, and this shardpipes reads version "
            f"{VERSION}. Upgrade shardpipes."
        )
    try:
        seed, epoch, step, world_size = numbers = [
            saved[name] for name in ("seed", "epoch", "step", "world_size")
        ]
        if any(type(number) is not int or number < 0 for number in numbers):
            raise ValueError("seed, epoch, step and world_size must be whole numbers")
        if saved["checksum"] != f"{digest(saved['places']):016x}":
            raise ValueError("its position does not match its checksum")
        changed = difference(json.loads(saved["graph"]), fingerprint(pipe))
        counted = list(_SPLITS)[list(_SPLITS.values()).index(saved["split"])]
        places = json.loads(saved["places"])
        marks = {rank: Mark(*mark) for rank, mark in places["marks"]}
        eras = tuple(tuple(Mark(*mark) for mark in era) for era in places["eras"])
        position = Position(seed, epoch, step, bool(saved["finished"]), counted, world_size, marks, eras)
    except KeyError as error:
        raise StateError(f"The state is damaged: it has no {error}.") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise StateError(f"The state is damaged: {error}.") from None
    if position.under_way and counted and not pipe._flow.counted and (world_size > 1 or eras):
        changed = changed or "its shards were split by the counts of an index, which is now missing"
    if changed:
        raise StateError(
            f"The state is from another graph or other data: {changed}. Resume with the original, or "
            f"load no state and start an epoch with loader.seed({seed}), "
            f"loader.set_epoch({epoch + position.finished})."
        )
    return position


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
