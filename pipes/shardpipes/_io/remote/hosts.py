"""Identifies the remote store (host or bucket) of a URL, and records which stores have worked."""

from __future__ import annotations

import os
from typing import TypeAlias

from shardpipes._io.urls import Options, protocol

StoreKey: TypeAlias = tuple[str, str]

_working: set[StoreKey] = set()


def store_name(url: str) -> str:
    """Return the protocol with the host or bucket, such as `s3://bucket`."""
    return "/".join(url.split("/", 3)[:3])


def store_key(url: str, options: Options) -> StoreKey:
    """Identify a store by its name, options and endpoint, since one bucket name can mean several stores."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL")  # a notebook may correct it after a first try
    return store_name(url), repr((options, endpoint))


def note_working(url: str, options: Options) -> None:
    """Record that a store has answered, so that its later failures are treated as an outage.

    Commands are left out, because an exit status cannot tell an outage from a missing object.
    """
    if protocol(url) != "pipe":
        _working.add(store_key(url, options))


def has_worked(url: str, options: Options) -> bool:
    return store_key(url, options) in _working
