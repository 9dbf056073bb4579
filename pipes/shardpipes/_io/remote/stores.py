"""Which URLs belong to the same store, and which stores are known to have worked."""

from __future__ import annotations

import os
from typing import TypeAlias

from shardpipes._io.urls import Options, protocol

StoreKey: TypeAlias = tuple[str, str]

_working: set[StoreKey] = set()


def store_name(url: str) -> str:
    """The protocol with the host or bucket, such as `s3://bucket`."""
    return "/".join(url.split("/", 3)[:3])


def store_key(url: str, options: Options) -> StoreKey:
    """The same bucket name means another store under other options or at another endpoint."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL")  # a notebook may correct it after a first try
    return store_name(url), repr((options, endpoint))


def note_working(url: str, options: Options) -> None:
    """Commands are left out, because an exit status cannot tell an outage from a missing object."""
    if protocol(url) != "pipe":
        _working.add(store_key(url, options))


def has_worked(url: str, options: Options) -> bool:
    return store_key(url, options) in _working
