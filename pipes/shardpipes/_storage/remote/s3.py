"""S3: s3fs finds the credentials and signs, and plain HTTP moves the bytes, for 40% of the CPU time."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Mapping
from itertools import chain
from typing import TypeVar

from shardpipes._storage.remote import filesystems
from shardpipes._storage.remote.generic import FsspecSource
from shardpipes._storage.remote.http import HttpSource
from shardpipes._storage.remote.retrying import Denied, retried
from shardpipes._storage.remote.source import Chunks, Source, Stat
from shardpipes._storage.urls import Options

T = TypeVar("T")

_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "client_kwargs"}
_CLIENT_OPTIONS = {"endpoint_url", "region_name", "aws_access_key_id", "aws_secret_access_key"}
_SIGNATURE_SECONDS = 300  # botocore renews credentials at least ten minutes before they expire

_refusing: set[str] = set()
"""Buckets that s3fs can read though a signed URL cannot: in another region, or by their policy."""


def understands(options: Options) -> bool:
    """Other options, such as proxies and certificates, concern the connection, which must then be s3fs's."""
    options = options or {}
    return set(options) <= _OPTIONS and set(options.get("client_kwargs") or ()) <= _CLIENT_OPTIONS


class S3Source(HttpSource, FsspecSource):
    authorities_setting = "AWS_CA_BUNDLE"
    _signed, _signed_until = "", 0.0

    def address(self) -> tuple[str, Mapping[str, str]]:
        if time.monotonic() >= self._signed_until:
            self._signed = filesystems.attempt(self.url, self.options, lambda s3, path: s3.url(path))
            self._signed_until = time.monotonic() + _SIGNATURE_SECONDS
        return self._signed, {}

    def for_elsewhere(self) -> Source:
        """With a signed URL, which spares the other machine credentials of its own."""
        retried(self.url, self.address, self.cancel)
        twin = copy.copy(self)
        twin._signed_until = math.inf  # its clock may differ. A refusal makes it sign anew.
        return twin

    def try_stat(self) -> Stat:
        return self._by_any_route(lambda route: route.try_stat(self))

    def try_read(self, start: int, stop: int | None) -> Chunks:
        def begin(route: type[HttpSource | FsspecSource]) -> tuple[bytes, Chunks]:
            chunks = route.try_read(self, start, stop)
            return next(chunks, b""), chunks

        first, rest = self._by_any_route(begin)
        try:
            yield from filter(None, chain([first], rest))
        finally:
            rest.close()

    def _by_any_route(self, request: Callable[[type[HttpSource | FsspecSource]], T]) -> T:
        bucket = self.url.split("/")[2]
        for _ in range(0 if bucket in _refusing else 2):
            try:
                return request(HttpSource)
            except Denied:  # the credentials may have expired, and a new client looks them up again
                filesystems.forget_client(self.url, self.options)
                self._signed_until = 0
        result = request(FsspecSource)
        _refusing.add(bucket)
        return result
