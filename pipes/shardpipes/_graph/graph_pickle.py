"""Pickling a graph even if it has lambdas, for libraries that use the standard pickler."""

from __future__ import annotations

import io
from typing import Any

import cloudpickle

from shardpipes._graph.pipe import Pipe
from shardpipes._graph.shared_epoch import SharedEpoch


def dumps(graph: Any) -> bytes:
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            """The pipes within go into this pickle, not each into one of its own."""
            if Pipe in type(obj).__mro__:
                return object.__new__, (type(obj),), {**vars(obj), "_epoch": None}, None, None, _fill
            return super().reducer_override(obj)

    stream = io.BytesIO()
    Pickler(stream).dump(graph)
    return stream.getvalue()


def loads(data: bytes, cell: Any) -> Any:
    graph = cloudpickle.loads(data)
    graph._epoch = cell
    return graph


def _fill(pipe: Any, attributes: dict[str, Any]) -> None:
    vars(pipe).update(attributes, _epoch=SharedEpoch(0))
