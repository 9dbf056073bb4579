"""What a saved position depends on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardpipes._core.pipe import Pipe


def fingerprint(pipe: Pipe) -> list[list[Any]]:
    """The stages that a position depends on, with their parameters."""
    signatures = [(part._stage.name, part._stage.signature()) for part in pipe._walk()]
    return [[name, dict(signature)] for name, signature in signatures if signature is not None]


def difference(saved: list[list[Any]], current: list[list[Any]]) -> str | None:
    if [name for name, _ in saved] != [name for name, _ in current]:
        was, now = (" > ".join(name for name, _ in stages) for stages in (saved, current))
        return f"its stages were {was}, and are now {now}"
    for (name, before), (_, after) in zip(saved, current, strict=True):
        for key, value in after.items():
            if before.get(key) != value:
                return f"{name}'s {key} changed from {before.get(key)!r} to {value!r}"
    return None
