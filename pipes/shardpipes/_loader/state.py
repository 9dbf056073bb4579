"""The saved form of a loader's position."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardpipes._core.item import State
from shardpipes._core.keys import digest
from shardpipes._core.pipe import Pipe
from shardpipes._errors import StateError

FORMAT = "shardpipes"
VERSION = 1


@dataclass(frozen=True)
class Position:
    seed: int
    epoch: int
    step: int = 0
    """How many items of the epoch have been given."""
    stream: State = None
    finished: bool = False


def fingerprint(pipe: Pipe) -> list[list[Any]]:
    """The stages that a position depends on, with their parameters."""
    signatures = [(part._stage.name, part._stage.signature()) for part in pipe._walk()]
    return [[name, dict(signature)] for name, signature in signatures if signature is not None]


def save(position: Position, pipe: Pipe, rank: int, world_size: int) -> dict[str, Any]:
    stream = json.dumps(position.stream, separators=(",", ":"))
    return {
        "format": FORMAT,
        "version": VERSION,
        "seed": position.seed,
        "epoch": position.epoch,
        "step": position.step,
        "finished": position.finished,
        "rank": rank,
        "world_size": world_size,
        # Text, so that checkpoint libraries which flatten or convert nested values leave them alone.
        "graph": json.dumps(fingerprint(pipe), separators=(",", ":")),
        "stream": stream,
        "checksum": f"{digest(stream):016x}",
    }


def restore(saved: Mapping[str, Any], pipe: Pipe, rank: int, world_size: int) -> Position:
    if not isinstance(saved, Mapping) or saved.get("format") != FORMAT:
        raise StateError("This is not a shardpipes state. Pass what loader.state_dict() returned.")
    if saved.get("version") != VERSION:
        raise StateError(
            f"The state has format version {saved.get('version')!r}, and this shardpipes reads version "
            f"{VERSION}. Upgrade shardpipes."
        )
    try:
        numbers = [saved[name] for name in ("seed", "epoch", "step")]
        if any(type(number) is not int or number < 0 for number in numbers):
            raise ValueError("seed, epoch and step must be whole numbers")
        if saved["checksum"] != f"{digest(saved['stream']):016x}":
            raise ValueError("its position does not match its checksum")
        difference = _difference(json.loads(saved["graph"]), fingerprint(pipe))
        seed, epoch, step = numbers
        position = Position(seed, epoch, step, json.loads(saved["stream"]), bool(saved["finished"]))
        saved_rank = saved["rank"], saved["world_size"]
    except KeyError as error:
        raise StateError(f"The state is damaged: it has no {error}.") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise StateError(f"The state is damaged: {error}.") from None
    if difference:
        raise StateError(
            f"The state is from another graph or other data: {difference}. Resume with the original, or "
            f"start its epoch again with loader.set_epoch({position.epoch}) and no state."
        )
    if position.stream is not None and not position.finished and saved_rank != (rank, world_size):
        raise StateError(
            f"The state is that of rank {saved_rank[0]} of {saved_rank[1]}, and this is rank {rank} of "
            f"{world_size}. Within an epoch each rank must load its own."
        )
    return position


def _difference(saved: list[list[Any]], current: list[list[Any]]) -> str | None:
    if [name for name, _ in saved] != [name for name, _ in current]:
        was, now = (" > ".join(name for name, _ in stages) for stages in (saved, current))
        return f"its stages were {was}, and are now {now}"
    for (name, before), (_, after) in zip(saved, current, strict=True):
        for key, value in after.items():
            if before.get(key) != value:
                return f"{name}'s {key} changed from {before.get(key)!r} to {value!r}"
    return None
