"""Changing a graph, by calling its stages again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardpipes._graph.pipe import Pipe, Recipe, as_class, for_evaluation, pipes_in
from shardpipes._graph.stage import Stage


def given_inputs(pipe: Pipe) -> list[Pipe]:
    """The inputs that the user passed, which differ from `inputs_of` if one call has added several stages."""
    if (recipe := pipe._recipe) is None:
        return list(pipe._inputs)
    return [
        value for value in (recipe.source, *recipe.args, *recipe.kwargs.values()) if isinstance(value, Pipe)
    ]


def rewritten(pipe: Pipe, replacement: Callable[[Pipe], Pipe | None]) -> Pipe:
    """The graph with each pipe replaced for which `replacement` gives one. Later stages are built anew."""
    if (new := replacement(pipe)) is not None:
        return new
    if (recipe := pipe._recipe) is None:
        inputs = tuple(rewritten(source, replacement) for source in pipe._inputs)
        return pipe if inputs == pipe._inputs else type(pipe)(pipe._stage, inputs, pipe._info, pipe._label)

    def again(value: Any) -> Any:
        return rewritten(value, replacement) if isinstance(value, Pipe) else value

    kwargs = {name: again(value) for name, value in recipe.kwargs.items()}
    made = recipe.call(again(recipe.source), *map(again, recipe.args), **kwargs)
    made._label = pipe._label
    return as_class(type(pipe), for_evaluation(made) if pipe._info.is_for_evaluation else made)


def without(pipe: Pipe, is_unwanted: Callable[[Stage], bool]) -> Pipe:
    """The graph without some of its stages."""
    return rewritten(
        pipe, lambda part: without(part._inputs[0], is_unwanted) if is_unwanted(part._stage) else None
    )


def flattened(pipe: Pipe, stage: Stage, inputs: Sequence[Pipe]) -> Pipe:
    """A pipe that gives the same items as `pipe`, from one call of its last stage on all of these inputs."""
    flat = type(pipe)(stage, tuple(inputs), pipe._info)
    flat._epoch.epoch, flat._recipe = pipe._epoch.epoch, Recipe(stage.name, inputs[0], tuple(inputs[1:]), {})
    return flat


def label_added_stages(result: Pipe, given: Iterable[Pipe], label: str) -> None:
    """Give a label to the stages that a user's function has just added to the `given` pipes."""
    for added in set(pipes_in(result)).difference(*map(pipes_in, given)):
        added._label = label
