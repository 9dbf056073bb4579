"""The commands, and how their errors are shown."""

from __future__ import annotations

import sys

import typer

from shardpipes._cli.check import check
from shardpipes._cli.demo import demo
from shardpipes._cli.explain import explain
from shardpipes._cli.graphs import graphs
from shardpipes._cli.index import index
from shardpipes._cli.inspect import inspect
from shardpipes._cli.keys import keys
from shardpipes._cli.pack import pack
from shardpipes._cli.run import run
from shardpipes._cli.state import state
from shardpipes._cli.tokenize import tokenize
from shardpipes._errors import PipeError, printable

app = typer.Typer(
    help="Feed PyTorch from WebDataset tar shards.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, pack, tokenize, index, check, inspect, graphs, explain, run, state, keys):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="shardpipes")
    except PipeError as error:
        sys.exit(printable("\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])))
