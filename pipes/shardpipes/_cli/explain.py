"""`shardpipes explain`: the plan of a named graph."""

from __future__ import annotations

import typer

import shardpipes as sp
from shardpipes._cli.arguments import BatchSize, GraphName, GraphOptions, Shards, Workers, named_graph


def explain(
    graph: GraphName,
    urls: Shards,
    batch_size: BatchSize = None,
    workers: Workers = None,
    option: GraphOptions = None,
) -> None:
    """Show where each stage of a named graph would run, and which fast paths it would take."""
    service = sp.MultiProcessingReadingService("auto" if workers is None else workers)
    typer.echo(named_graph(graph, urls, batch_size, option).explain(service))
