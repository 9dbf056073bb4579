"""Arguments that several commands take."""

from __future__ import annotations

import ast
from typing import Annotated, Any

import typer

from shardpipes._errors import printable
from shardpipes._graph.named_graphs import graph
from shardpipes._graph.pipe import Pipe

Shards = Annotated[
    list[str], typer.Argument(help="Shards: paths, URLs, braces, globs, folders or pipe: commands.")
]
Split = Annotated[str | None, typer.Option(help="Take only the files of this split, such as train.")]
Workers = Annotated[int | None, typer.Option(min=0, help="Default: one for each usable core.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


GraphName = Annotated[str, typer.Argument(help="A named graph, such as image_classification.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Default: the graph's own.")]
GraphOptions = Annotated[
    list[str] | None, typer.Option("--option", "-o", help="NAME=VALUE for the graph, as in -o train=false.")
]


def named_graph(name: str, urls: list[str], batch_size: int | None, typed_options: list[str] | None) -> Pipe:
    options = dict(map(_parse_option, typed_options or []))
    return graph(name, urls, **options | ({} if batch_size is None else {"batch_size": batch_size}))


def _parse_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise typer.BadParameter(printable(f"expected NAME=VALUE, not {text!r}"), param_hint="--option")
    name, value = name.strip().replace("-", "_"), value.strip()
    words = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None}
    try:
        return name, words[value.lower()] if value.lower() in words else ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value
