"""Changing a graph, by calling its stages again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardpipes._graph.pipe import Pipe


def inputs_of(pipe: Pipe) -> list[Pipe]:
    """As the user gave them. A stage may be made of several pipes."""
    if (recipe := pipe._recipe) is None:
        return list(pipe._inputs)
    return [
        value for value in (recipe.source, *recipe.args, *recipe.kwargs.values()) if isinstance(value, Pipe)
    ]


def rewritten(pipe: Pipe, replacement: Callable[[Pipe], Pipe | None]) -> Pipe:
    """With each part for which there is a replacement replaced. Later stages check their inputs anew."""
    if (new := replacement(pipe)) is not None:
        return new
    if (recipe := pipe._recipe) is None:
        return pipe

    def again(value: Any) -> Any:
        return rewritten(value, replacement) if isinstance(value, Pipe) else value

    kwargs = {name: again(value) for name, value in recipe.kwargs.items()}
    made: Pipe = getattr(again(recipe.source), recipe.name)(*map(again, recipe.args), **kwargs)
    made._label = pipe._label
    return made


def without(pipe: Pipe, name: str) -> Pipe:
    return rewritten(pipe, lambda part: without(part._inputs[0], name) if part._stage.name == name else None)
