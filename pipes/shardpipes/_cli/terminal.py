"""Output that the commands share."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from shardpipes._errors import PipeError, printable

T = TypeVar("T")


def progress_bar() -> Progress:
    """Make a progress bar that shows on standard error if that is a terminal. Tasks need a `note` field."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        # Workers are forked while the bar shows, so the caller redraws it and the streams are left alone.
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )


def tracked(items: Iterable[T], total: int, unit: str) -> Iterator[T]:
    """Yield the items while showing a progress bar that counts them."""
    last_drawn = 0.0
    with progress_bar() as bar:
        task = bar.add_task(unit, total=total, note="")
        for done, item in enumerate(items, 1):
            yield item
            if time.monotonic() - last_drawn > 0.1:
                bar.update(task, completed=done, note=f"{done:,} of {total:,}", refresh=True)
                last_drawn = time.monotonic()


def _error_as_dict(error: PipeError) -> dict[str, Any]:
    return {"shard": error.url or "", "key": error.key, "field": error.field, "problem": error.args[0]}


def finish(report: dict[str, Any], lines: list[str], errors: list[PipeError], as_json: bool) -> None:
    """Print a command's result. Any errors make its exit status 1."""
    if as_json:
        typer.echo(json.dumps(report | {"problems": [_error_as_dict(error) for error in errors]}))
    else:
        for line in [*map(str, errors), *lines]:
            typer.echo(printable(line))
    if errors:
        raise typer.Exit(1)
