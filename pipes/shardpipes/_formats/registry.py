"""The file formats that folders, indexes and the commands know."""

from __future__ import annotations

from dataclasses import dataclass

from shardpipes._formats.rows.json_lines import JsonLinesFormat
from shardpipes._formats.rows.parquet import ParquetFormat
from shardpipes._formats.rows.text import LinesFormat
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._formats.tar.tar_format import TarFormat
from shardpipes._formats.tokens.token_format import TokenFormat

FORMATS: list[ShardFormat] = [TarFormat(), ParquetFormat(), JsonLinesFormat(), LinesFormat(), TokenFormat()]
"""The first is also that of the shards whose names suggest none."""


def format_of(url: str) -> ShardFormat:
    """The format that a shard's name suggests. A name that suggests none is a tar's."""
    return next((known for known in FORMATS if known.has_own_extension(url)), FORMATS[0])


@dataclass(frozen=True, kw_only=True)
class FormatByName(ShardFormat):
    """Stands for whichever format each shard's name suggests."""

    stage_name = "load_by_extension"
    formats: tuple[ShardFormat, ...]
    """The formats to use in place of those in `FORMATS` that are of the same class."""

    def for_shard(self, url: str) -> ShardFormat:
        named = format_of(url)
        return next((own for own in self.formats if type(own) is type(named)), named)

    def with_partitions(self, names: tuple[str, ...]) -> ShardFormat:
        return FormatByName(formats=tuple(own.with_partitions(names) for own in self.formats))

    def obstacle_to_index(self) -> str | None:
        return next(filter(None, (own.obstacle_to_index() for own in self.formats)), None)
