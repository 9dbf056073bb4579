"""`shardpipes run`: how fast a named graph goes."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any

import typer

import shardpipes as sp
from shardpipes._cli.arguments import BatchSize, GraphName, GraphOptions, Shards, Workers, named_graph
from shardpipes._cli.terminal import progress_bar
from shardpipes._errors import plural
from shardpipes._exec.cores import usable_cores


def run(
    graph: GraphName,
    urls: Shards,
    batch_size: BatchSize = None,
    workers: Workers = None,
    epochs: Annotated[int, typer.Option(min=1)] = 1,
    steps: Annotated[int | None, typer.Option(min=1, help="End each epoch after this many batches.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    option: GraphOptions = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show where each epoch's time goes.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each epoch.")] = False,
) -> None:
    """Read shards through a named graph, and report samples a second."""
    pipe = named_graph(graph, urls, batch_size, option)
    if workers is None:
        workers = usable_cores()
    service = sp.MultiProcessingReadingService(workers)
    with sp.DataLoader2(pipe, reading_service=service, seed=seed) as loader:
        total = steps
        for epoch in range(epochs):
            report = _run_epoch(loader, epoch, steps, total)
            total = report["batches"]
            skipped = sum(report["skipped"].values())
            typer.echo(
                json.dumps(report | {"workers": workers} | ({"profile": loader.stats()} if profile else {}))
                if as_json
                else f"epoch {epoch}: {report['samples']:,} samples in {report['seconds']:.2f} s, "
                f"{report['samples_per_second']:,.0f} samples/s with {plural(workers, 'worker')}"
                + (f", {skipped:,} skipped" if skipped else "")
                + (f"\n\n{loader.stats()}\n" if profile else "")
            )


def _run_epoch(loader: sp.DataLoader2, epoch: int, steps: int | None, total: int | None) -> dict[str, Any]:
    loader.set_epoch(epoch)
    samples, started, drawn = 0, time.perf_counter(), 0.0
    with progress_bar() as bar:
        task = bar.add_task(f"epoch {epoch}", total=total, note="starting")
        for step, batch in enumerate(islice(loader, steps), 1):
            samples += _count(batch)
            elapsed = time.perf_counter() - started
            if elapsed - drawn > 0.1:
                note = f"{samples:,} samples, {samples / elapsed:,.0f} samples/s"
                bar.update(task, completed=step, note=note, refresh=True)
                drawn = elapsed
    seconds, stats = time.perf_counter() - started, loader.stats()
    return {
        "epoch": epoch,
        "batches": stats["items"],
        "samples": samples,
        "seconds": seconds,
        "samples_per_second": samples / seconds,
        "skipped": stats["skipped"],
    }


def _count(batch: Any) -> int:
    """The rows of the first column; 1 for a sample that is in no batch."""
    while isinstance(batch, tuple | Mapping) and batch:
        batch = batch[0] if isinstance(batch, tuple) else next(iter(batch.values()))
    return len(batch) if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0 else 1
