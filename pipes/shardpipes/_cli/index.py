"""`shardpipes index`: scan shards and write their index."""

from __future__ import annotations

from typing import Annotated

import typer

from shardpipes._cli.arguments import AsJson, Shards
from shardpipes._cli.terminal import finish, tracked
from shardpipes._errors import PipeError, ShardError, plural
from shardpipes._formats.counts import write_index
from shardpipes._formats.discovery import discover_shards
from shardpipes._formats.folder_rule import EVERY_FILE
from shardpipes._io.urls import absolute


def index(
    urls: Shards,
    out: Annotated[
        str | None, typer.Option(help="Keep the index here, for list_shards(index=...), not beside the data.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Record how many samples each shard has, and where they are."""
    shards = discover_shards(urls, split=EVERY_FILE)
    errors: list[PipeError] = []
    indexed = samples = 0
    try:
        for _, count, damage in tracked(write_index(shards, out and absolute(out)), len(shards), "shards"):
            if damage is None:
                indexed += 1
                samples += count
            else:
                errors.append(damage)
    except ShardError as error:
        if out is None and (error.url or "").endswith((".offsets", "counts.json")):
            error.args = (f"{error.args[0]} If the data is read-only, name another place with --out.",)
        raise
    line = f"Indexed {plural(samples, 'sample')} in {plural(indexed, 'shard')}."
    if errors:
        line += f" {len(errors):,} damaged."
    finish({"shards": indexed, "samples": samples}, [line], errors, as_json)
