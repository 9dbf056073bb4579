"""Which kind of source reads a URL."""

from __future__ import annotations

import threading

from shardpipes._errors import ShardError
from shardpipes._storage.remote.command import CommandSource
from shardpipes._storage.remote.generic import FsspecSource
from shardpipes._storage.remote.source import Source
from shardpipes._storage.urls import Shard, protocol


def source_of(shard: Shard, cancel: threading.Event | None = None) -> Source:
    from shardpipes._storage.remote import http, s3  # local reading need not wait for urllib3's import

    name = protocol(shard.url)
    kind: type[Source] = FsspecSource
    if name == "pipe":
        if not shard.trusted:
            raise ShardError("a command is run only if it was passed to list_shards.", url=shard.url)
        return CommandSource(shard.url, {"directory": shard.directory}, cancel)
    if name in ("http", "https") and http.understands(shard.options):
        kind = http.HttpSource
    elif name in ("s3", "s3a") and s3.understands(shard.options):
        kind = s3.S3Source
    return kind(shard.url, shard.options, cancel)
