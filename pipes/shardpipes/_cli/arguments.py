"""Arguments that several commands take."""

from __future__ import annotations

from typing import Annotated

import typer

Shards = Annotated[
    list[str], typer.Argument(help="Shards: paths, URLs, braces, globs, folders or pipe: commands.")
]
Workers = Annotated[int | None, typer.Option(min=0, help="Default: one for each usable core.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
