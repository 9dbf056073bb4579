"""`shardpipes graphs`: the named graphs and their options."""

from __future__ import annotations

import inspect
import json
import textwrap
from typing import Annotated, Any

import typer

from shardpipes._cli.arguments import AsJson
from shardpipes._errors import printable, summary
from shardpipes._graph.named_graphs import find_graph, list_graphs, options_of


def graphs(
    name: Annotated[str | None, typer.Argument(help="Explain this graph alone.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the named graphs, with their options."""
    if name is not None:
        find_graph(name)
    found = {graph_name: _describe(graph_name) for graph_name in ([name] if name else list_graphs())}
    if as_json:
        return typer.echo(json.dumps(found))
    for graph_name, description in found.items():
        text = description["doc"] if name else description["doc"].partition("\n")[0]
        options = "  ".join(
            key if default is None else f"{key}={default.replace(' ', '')}"
            for key, default in description["options"].items()
        )
        body = f"{text}\n{textwrap.fill(options, 100, break_on_hyphens=False)}"
        typer.echo(printable(f"{graph_name}\n{textwrap.indent(body, '    ')}\n"))


def _describe(name: str) -> dict[str, Any]:
    """Return a graph's docstring, and the `repr` of each option's default (`None` if it has none)."""
    try:
        builder, options = find_graph(name), options_of(name)
    except Exception as error:  # one broken package must not hide the others' graphs
        return {"doc": f"It cannot be loaded: {summary(error)}", "options": {}}
    defaults = {key: None if one.default is one.empty else repr(one.default) for key, one in options.items()}
    return {"doc": inspect.getdoc(builder) or "", "options": defaults}
