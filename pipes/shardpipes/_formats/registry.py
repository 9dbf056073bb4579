"""The file formats that folders, indexes and the commands know."""

from __future__ import annotations

from shardpipes._formats.shard_format import ShardFormat
from shardpipes._formats.tar.tar_format import TarFormat

FORMATS: list[ShardFormat] = [TarFormat()]
"""A new format goes at the end. Where a folder has files of several formats, the first one counts."""


def format_of(url: str) -> ShardFormat:
    """The format that a shard's name suggests. A name that suggests none, such as a command, is a tar's."""
    return next((known for known in FORMATS if known.has_own_extension(url)), FORMATS[0])
