"""Chooses the kind of `Source` that reads a URL."""

from __future__ import annotations

import threading

from shardpipes._errors import ShardError
from shardpipes._io.remote import hosts
from shardpipes._io.remote.command import CommandSource
from shardpipes._io.remote.generic import FsspecSource
from shardpipes._io.remote.source import Source
from shardpipes._io.urls import Shard, protocol


def source_of(shard: Shard, cancel: threading.Event | None = None) -> Source:
    """Return the source that suits a remote shard's protocol and options. No request is made yet."""
    from shardpipes._io.remote import http, hub, s3

    name = protocol(shard.url)
    source_class: type[Source] = FsspecSource
    if name == "pipe":
        if not shard.trusted:
            raise ShardError("a command is run only if it was passed to list_shards.", url=shard.url)
        return CommandSource(shard.url, {"directory": shard.directory}, cancel)
    if shard.listed:  # the store has worked, though perhaps in another process, such as the trainer
        for url in filter(None, [shard.url, shard.offsets]):
            hosts.note_working(url, shard.options)
    if name in ("http", "https"):
        source_class = http.HttpSource
    elif name in ("s3", "s3a"):
        source_class = s3.S3Source if s3.supports_options(shard.options) else s3.S3fsSource
    elif name == "hf":
        source_class = hub.HubSource
    return source_class(shard.url, shard.options, cancel)
