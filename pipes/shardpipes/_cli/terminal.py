"""Output that the commands share."""

from __future__ import annotations

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


def printable(text: str) -> str:
    """Text from data, with nothing in it that a terminal would act on."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def progress_bar() -> Progress:
    """On standard error, and only where that is a terminal. Tasks have a `note` field."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        # Drawn by the caller, with the streams left alone: workers are forked while it shows.
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
