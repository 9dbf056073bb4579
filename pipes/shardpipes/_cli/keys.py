"""`shardpipes keys`: the samples of one step."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from shardpipes._cli.arguments import AsJson, BatchSize, GraphName, GraphOptions, Shards, named_graph
from shardpipes._errors import printable
from shardpipes._inspect.keys import NoSuchStep


def keys(
    graph: GraphName,
    urls: Shards,
    step: Annotated[int, typer.Option(min=0, help="The step within its epoch, counted from 0.")],
    epoch: Annotated[int, typer.Option(min=0)] = 0,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    world_size: Annotated[int, typer.Option(min=1)] = 1,
    rank: Annotated[int | None, typer.Option(min=0, help="Default: every rank.")] = None,
    batch_size: BatchSize = None,
    option: GraphOptions = None,
    as_json: AsJson = False,
) -> None:
    """Print the keys of the samples in one step of a named graph, one on each line."""
    pipe = named_graph(graph, urls, batch_size, option)
    by_rank, without_step = {}, []
    for one in range(world_size) if rank is None else [rank]:
        try:
            by_rank[one] = pipe.keys_at(step, epoch=epoch, seed=seed, rank=one, world_size=world_size)
        except NoSuchStep as error:
            without_step.append(error)
    if not by_rank:
        raise without_step[0]
    for note in without_step:
        typer.echo(note.args[0], err=True)
    lines = (printable(key).replace("\n", "\\n") for found in by_rank.values() for key in found)
    typer.echo(json.dumps(by_rank) if as_json else "\n".join(lines))
