"""Showing a pipe's graph as text and as a drawing."""

from __future__ import annotations

import inspect
import os
from functools import partial
from typing import Any

from shardpipes._errors import printable, shown
from shardpipes._errors.masking import MASK
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, Recipe, info_of, label_of, recipe_of, stage_of
from shardpipes._graph.registry import attach
from shardpipes._graph.rewrite import given_inputs
from shardpipes._inspect.diagram import Box, diagram
from shardpipes._markup import Brief, clipped, page, size
from shardpipes._model.traversal import fold

_LONGEST_ARGUMENTS = 64


@attach("__repr__")
def as_text(pipe: Pipe) -> str:
    """Return the graph as a chain of calls, with a comment on each that says where the stage runs."""
    lines = _lines(pipe)
    width = max(len(call) for call, _ in lines)
    return "\n".join(f"{call:{width}}  # {runs_in}" if runs_in else call for call, runs_in in lines)


def _lines(pipe: Pipe) -> list[tuple[str, str]]:
    """Return each line of the text as a call and where it runs, with further inputs indented as arguments."""
    name, arguments = _call(pipe)
    if not (inputs := given_inputs(pipe)):
        return [(f"{name}({arguments})", _runs_in(pipe))]
    others = [(f"    {call}", runs_in) for other in inputs[1:] for call, runs_in in _lines(other)]
    if not others:
        return [*_lines(inputs[0]), (f"  .{name}({arguments})", _runs_in(pipe))]
    return [*_lines(inputs[0]), (f"  .{name}(", _runs_in(pipe)), *others, (f"  {arguments})", "")]


def _runs_in(pipe: Pipe) -> str:
    return "workers" if isinstance(stage_of(pipe), ItemStage) else "planner"


def _call(pipe: Pipe) -> tuple[str, str]:
    """Return the name and the arguments of the call that made the pipe's last stage, as text."""
    name = label_of(pipe).partition("(")[0]
    if (recipe := recipe_of(pipe)) is None:
        return name, printable(_describe_source(pipe))
    arguments = [_argument(value) for value in recipe.args if not isinstance(value, Pipe)]
    for key, value in recipe.kwargs.items():
        if not _is_default(recipe, key, value) and not isinstance(value, Pipe):
            arguments.append(f"{key}={MASK if _is_for_a_client(recipe, key) else _argument(value)}")
    name = recipe.name if name == recipe.name or recipe.method else f"{name}: {recipe.name}"
    return name, printable(clipped(", ".join(arguments), _LONGEST_ARGUMENTS))


def _is_default(recipe: Recipe, key: str, value: Any) -> bool:
    """Return whether a keyword argument of a stage has its default value.

    Such arguments are not shown, because named graphs pass on every option, and the defaults would hide the
    rest.
    """
    defaults = inspect.unwrap(recipe.call).__kwdefaults__ or {}
    return key in defaults and type(value) is type(defaults[key]) and value == defaults[key]


def _is_for_a_client(recipe: Recipe, key: str) -> bool:
    """Return whether a keyword argument is passed on to a store's client, and so may be a credential.

    The stages that are ported from torchdata pass on every keyword that they do not name.
    """
    function = inspect.unwrap(recipe.call)
    is_ported = function.__module__.startswith("shardpipes._compat.ported")
    return key == "storage_options" or (is_ported and key not in inspect.signature(function).parameters)


def _argument(value: Any) -> str:
    """Return a short text for an argument, which names a function and hides the secrets in a URL."""
    while isinstance(value, partial):
        value = value.func
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_argument(part)}" for key, part in value.items()) + "}"
    return repr(shown(os.fspath(value))) if isinstance(value, str | os.PathLike) else Brief().repr(value)


def _describe_source(pipe: Pipe) -> str:
    """Describe a source by its first shard and its totals, or by the type of its items."""
    if not (shards := stage_of(pipe).shards):
        return type(items).__name__ if (items := getattr(stage_of(pipe), "items", None)) is not None else ""
    first = shown(shards[0].url)
    more = f" and {len(shards) - 1:,} more" if len(shards) > 1 else ""
    facts = [repr(first if len(first) <= 30 else "…" + first[-29:]) + more]
    if all(shard.size is not None for shard in shards):
        facts.append(size(sum(shard.size or 0 for shard in shards)))
    if info_of(pipe).counted:
        facts.append(f"{sum(shard.samples or 0 for shard in shards):,} samples")
    return ", ".join(facts)


@attach("_repr_html_")
def as_html(pipe: Pipe) -> str:
    """Return the graph as a drawing, for notebooks."""

    def box(part: Pipe, inputs: tuple[Box, ...]) -> Box:
        name, arguments = _call(part)
        return Box(name, f"({arguments})", _runs_in(part), inputs)

    return page(diagram(fold(pipe, given_inputs, box), "The pipe's graph"))
