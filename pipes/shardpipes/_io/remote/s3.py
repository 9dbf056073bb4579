"""S3: s3fs finds the credentials and signs, and plain HTTP moves the bytes, for 40% of the CPU time."""

from __future__ import annotations

import copy
import math
import re
import time
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

from shardpipes._io.remote import filesystems
from shardpipes._io.remote.fsspec_errors import EXPIRED_CODES, NoCredentials
from shardpipes._io.remote.generic import FsspecSource
from shardpipes._io.remote.http import Address, HttpSource, Response
from shardpipes._io.remote.retries import Denied, retrying
from shardpipes._io.remote.source import Chunks, Source, Stat
from shardpipes._io.remote.stores import StoreKey, has_worked, store_key
from shardpipes._io.urls import Options

T = TypeVar("T")

_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "client_kwargs"}
_CLIENT_OPTIONS = {"endpoint_url", "region_name", "aws_access_key_id", "aws_secret_access_key"}
_SIGNATURE_SECONDS = 300  # botocore renews credentials at least ten minutes before they expire

_THROUGH_S3FS = "is read through s3fs, with two requests for every 4 MiB, since"

_regions: dict[StoreKey, str] = {}
"""The regions of buckets that are not where the user's settings say."""
_fallback_reasons: dict[StoreKey, str] = {}
"""Buckets that s3fs can read though a signed URL cannot, for example by their policy, and their answers."""


def supports_options(options: Options) -> bool:
    """Other options, such as proxies and certificates, concern the connection, which must then be s3fs's."""
    options = options or {}
    return set(options) <= _OPTIONS and set(options.get("client_kwargs") or ()) <= _CLIENT_OPTIONS


class S3fsSource(FsspecSource):
    """For options that a signed URL cannot follow."""

    def try_read(self, start: int, stop: int | None) -> Chunks:
        self.note_fallback(f"{_THROUGH_S3FS} a signed URL cannot follow its storage_options.")
        return super().try_read(start, stop)


class S3Source(HttpSource, FsspecSource):
    ca_bundle_variable = "AWS_CA_BUNDLE"
    _signed_url = ""
    _signed_until = 0.0

    def address(self) -> Address:
        if time.monotonic() >= self._signed_until:
            self._signed_url = filesystems.attempt(self.url, self._signing_options(), _sign)
            self._signed_until = time.monotonic() + _SIGNATURE_SECONDS
        return self._signed_url, {}

    def is_redirect(self, response: Response) -> bool:
        """A signature holds for one host, so a redirect to another region needs a new one."""
        return super().is_redirect(response) and "x-amz-bucket-region" not in response.headers

    def for_another_machine(self) -> Source:
        """With a signed URL, which spares the other machine credentials of its own."""
        retrying(self.url, self.options, self.address, self.cancel)
        clone = copy.copy(self)
        clone._signed_until = math.inf  # its clock may differ. A refusal makes it sign anew.
        return clone

    def try_stat(self) -> Stat:
        return self._with_fallback(lambda base: base.try_stat(self))

    def try_read(self, start: int, stop: int | None) -> Chunks:
        def begin(base: type[HttpSource | FsspecSource]) -> tuple[bytes, Chunks]:
            chunks = base.try_read(self, start, stop)
            return next(chunks, b""), chunks

        first, rest = self._with_fallback(begin)
        try:
            yield from filter(None, chain([first], rest))
        finally:
            rest.close()

    def _with_fallback(self, request: Callable[[type[HttpSource | FsspecSource]], T]) -> T:
        store = store_key(self.url, self.options)
        reason = _fallback_reasons.get(store)
        refusals, redirected = 0, False
        while reason is None:
            try:
                return request(HttpSource)
            except Denied as refusal:
                self._signed_until = 0
                if not redirected and refusal.region and self._is_another_region(refusal.region):
                    _regions[store], redirected = refusal.region, True
                    continue
                # The credentials may have expired, and a new client looks them up again.
                filesystems.forget_client(self.url, self._signing_options())
                if (refusals := refusals + 1) < 2:
                    continue
                if refusal.code in EXPIRED_CODES and has_worked(self.url, self.options):
                    raise NoCredentials(refusal.code) from None
                reason = f"it refuses signed URLs ({refusal.code or 'with no error code'})."
        result = request(FsspecSource)
        _fallback_reasons[store] = reason
        self.note_fallback(f"{_THROUGH_S3FS} {reason}")
        return result

    def _is_another_region(self, region: str) -> bool:
        """S3 may name the bucket's region in any refusal. A signed URL names the one that it is for."""
        return bool(re.fullmatch(r"[a-zA-Z0-9-]{1,63}", region)) and f"%2F{region}%2F" not in self._signed_url

    def _signing_options(self) -> Options:
        if (region := _regions.get(store_key(self.url, self.options))) is None:
            return self.options
        options = self.options or {}
        return {**options, "client_kwargs": {**(options.get("client_kwargs") or {}), "region_name": region}}


def _sign(s3: Any, path: str) -> str:
    s3.s3.meta.events.register("choose-signer.s3.GetObject", _choose_signer, unique_id="shardpipes")
    return str(s3.url(path))


def _choose_signer(signature_version: object, **details: object) -> str | None:
    """In the older regions botocore signs URLs with version 2, which newer buckets refuse.

    Its setting `signature_version` would apply to every request, and S3 Express has a scheme of its own.
    """
    return "s3v4-query" if signature_version in ("s3-query", "v4-query", "s3v4-query") else None
