"""Names such as "json.meta.label", which lead into a field where a sample has no field of that name."""

from __future__ import annotations


def outer_fields(name: str) -> list[str]:
    """Return the fields into which the name may be a path, from the longest."""
    parts = name.removesuffix(".gz").split(".")
    return [".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]
