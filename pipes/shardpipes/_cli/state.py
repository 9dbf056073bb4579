"""`shardpipes state`: a saved loader state, for a person to read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from shardpipes._cli.arguments import BatchSize, GraphOptions, named_graph
from shardpipes._errors import StateError, plural, printable
from shardpipes._loader.resuming.comparison import Comparison
from shardpipes._loader.state import FORMAT, SavedState, restore
from shardpipes._plan.fingerprint import INPUTS

_MOST_RANKS_SHOWN = 16


def state(
    files: Annotated[
        list[Path],
        typer.Argument(
            exists=True,
            dir_okay=False,
            help="A .json file or a torch checkpoint that holds a state, or one for each rank.",
        ),
    ],
    graph: Annotated[str | None, typer.Option(help="A named graph to compare the state with.")] = None,
    urls: Annotated[list[str] | None, typer.Option("--shards", help="That graph's shards.")] = None,
    batch_size: BatchSize = None,
    option: GraphOptions = None,
) -> None:
    """Show where a saved state stands, and what differs from a given graph."""
    if (graph is None) != (urls is None) or (graph is None and (batch_size or option)):
        raise typer.BadParameter("to compare the state with a graph, pass both --graph and --shards.")
    found = states_in_files(files)
    pipe = None if graph is None or urls is None else named_graph(graph, urls, batch_size, option)
    by_loader: dict[str, list[Mapping[str, Any]]] = {}
    for one in found:
        by_loader.setdefault(str(one.get("graph")), []).append(one)
    reports, is_refused = [], False
    for states in by_loader.values():
        saved = restore(states)
        comparison = None if pipe is None else Comparison(saved.with_its_sections(pipe), pipe)
        lines = [*_description(saved), *(() if comparison is None else _differences(comparison))]
        is_refused |= comparison is not None and bool(comparison.obstacles)
        reports.append("\n".join(lines))
    typer.echo(printable("\n\n".join(reports)))
    if is_refused:
        raise typer.Exit(1)


def states_in_files(files: list[Path]) -> list[Mapping[str, Any]]:
    if not (found := [one for file in files for one in _states_in(_read(file))]):
        raise StateError(f"There is no loader state in {', '.join(map(str, files))}.")
    return found


class _Ignored:
    """This takes the place of every class and function that a checkpoint names, so that none of them runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _read(file: Path) -> Any:
    try:
        if file.suffix == ".json":
            return json.loads(file.read_bytes())
        others = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        with torch.serialization.safe_globals([(_Ignored, name) for name in others]):
            return torch.load(file, map_location="meta", weights_only=True)
    except Exception as error:
        raise StateError(
            f"{file} is damaged, or is neither a .json file nor a checkpoint that can be read without "
            f"running its code ({type(error).__name__}). Load it yourself, and save the loader's state with "
            "json.dump."
        ) from None


def _states_in(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping) and isinstance(value.get("format"), str) and value["format"] == FORMAT:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _states_in(part)


def _description(saved: SavedState) -> Iterator[str]:
    position = saved.position
    progress = "finished" if position.finished else "not begun" if position.counted is None else "under way"
    steps = plural(position.step, "step")
    yield f"Epoch {position.epoch} of seed {position.seed} is {progress}, after {steps}."
    held = len(position.rank_positions)
    lacking = (
        f" The state has the positions of only {held:,}, so name the other ranks' files too."
        if position.under_way and held < position.world_size
        else ""
    )
    yield f"It was saved on {plural(position.world_size, 'rank')}.{lacking}"
    if position.lanes:
        yield f"The run has {plural(position.lanes, 'lane')}."
    if position.resizes or position.dealt or position.ledger is not None:
        yield "The run has been changed earlier in this epoch."
    if position.exclusions.digest:
        keys = position.exclusions.keys
        yield f"It excludes {'very many keys' if keys is None else plural(len(keys), 'key')}."
    if len({at.steps for at in position.rank_positions.values()}) > 1:
        for rank, at in sorted(position.rank_positions.items())[:_MOST_RANKS_SHOWN]:
            yield f"  Rank {rank} has taken {plural(at.steps, 'step')}."
    for tables in saved.shard_tables() or ():
        for table in tables:
            counts = [count for count in table.counts if count is not None]
            samples = (
                f"with {plural(sum(counts), 'sample')}"
                if len(counts) == len(table.counts)
                else "with no index"
            )
            wanted = f", of which an epoch takes {table.wanted:,}" if table.wanted else ""
            span = " to ".join(dict.fromkeys(map(repr, table.names[:1] + table.names[-1:])))
            yield f"It reads {plural(len(table.names), 'shard')} ({span}) {samples}{wanted}."
    yield "Its stages, as far as they decide the order:"
    for name, options in saved.graph:
        options = (
            options | {INPUTS: [input_name for input_name, _ in options[INPUTS]]}
            if INPUTS in options
            else options
        )
        shown = [f"{key}={value}" for key, value in options.items() if isinstance(value, int | float | list)]
        yield f"  {name}({', '.join(shown)})"


def _differences(comparison: Comparison) -> Iterator[str]:
    if not comparison.changes:
        yield "The graph is the same as the state's."
        return
    yield "The graph differs from the state's:"
    yield from (f"  {change}" for change in comparison.changes)
    if comparison.obstacles:
        yield f"The run cannot go on with it, because {comparison.obstacles[0]}"
    else:
        yield 'To go on with it, load the state with on_change="continue".'
