"""Small records of one shape, such as features and a label."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import shardpipes as sp
from shardgraphs._shared import columns_for, transformed


def embeddings(
    urls: Any,
    *,
    batch_size: int = 1024,
    train: bool = True,
    fields: str | Sequence[str] = ("npy", "cls"),
    transform: Callable[..., Any] | None = None,
    allow_pickle: bool = False,
    drop_last: bool = False,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches that are a tuple of these fields, each decoded by its extension and stacked.

    Args:
        transform: A function to apply to the first field of each sample.
        allow_pickle: Whether to load pickles, which can run code.
        **reading: Any other option goes to the `samples` graph.
    """
    fields = fields.split() if isinstance(fields, str) else fields
    reading = {"columns": list(map(columns_for, fields)), "arrays": True} | reading
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, **reading)
    encoding = str(reading.get("encoding", "utf-8"))
    pipe = pipe.decode(None, only=fields, encoding=encoding, allow_pickle=allow_pickle, on_error=on_error)
    expect: list[Any] = ["stackable" if at or transform is None else None for at in range(len(fields))]
    pipe = pipe.to_tuple(*fields, expect=expect, on_error=on_error)
    return transformed(pipe, transform).batch(batch_size, drop_last).collate()
