"""`shardpipes keys`: the samples of one step."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from shardpipes._cli.arguments import AsJson, BatchSize, GraphName, GraphOptions, Shards, named_graph
from shardpipes._cli.state import states_in_files
from shardpipes._errors import printable
from shardpipes._inspect.keys import NoSuchStep, keys_in_run, position_for


def keys(
    graph: GraphName,
    urls: Shards,
    step: Annotated[int, typer.Option(min=0, help="The step within its epoch, counted from 0.")],
    state: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="A checkpoint of the run, in place of the next three. Give one for each rank if need be.",
        ),
    ] = None,
    epoch: Annotated[int | None, typer.Option(min=0, help="Default: 0.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Default: 0.")] = None,
    world_size: Annotated[int | None, typer.Option(min=1, help="Default: 1.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Default: every rank.")] = None,
    batch_size: BatchSize = None,
    option: GraphOptions = None,
    as_json: AsJson = False,
) -> None:
    """Print the keys of the samples in one step of a named graph, one on each line."""
    pipe = named_graph(graph, urls, batch_size, option)
    position = position_for(pipe, states_in_files(state) if state else None, epoch, seed, world_size)
    by_rank, without_step = {}, []
    for one in range(position.world_size) if rank is None else [rank]:
        try:
            by_rank[one] = keys_in_run(pipe, position, one, step)
        except NoSuchStep as error:
            without_step.append(error)
    if not by_rank:
        raise without_step[0]
    for note in without_step:
        typer.echo(note.args[0], err=True)
    lines = (printable(key).replace("\n", "\\n") for found in by_rank.values() for key in found)
    typer.echo(json.dumps(by_rank) if as_json else "\n".join(lines))
