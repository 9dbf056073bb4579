"""Small records of one shape, such as features and a label."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import shardpipes as sp


def embeddings(
    urls: Any,
    *,
    batch_size: int = 1024,
    train: bool = True,
    fields: str | Sequence[str] = ("npy", "cls"),
    drop_last: bool = False,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches that are a tuple of these fields, each decoded by its extension and stacked.

    Args:
        **reading: Any other option goes to the `samples` graph.
    """
    fields = fields.split() if isinstance(fields, str) else fields
    pipe = sp.graph(
        "samples", urls, train=train, on_error=on_error, **{"columns": fields, "arrays": True} | reading
    )
    pipe = pipe.decode(None, only=fields, on_error=on_error).to_tuple(*fields, on_error=on_error)
    return pipe.batch(batch_size, drop_last).collate()
